"""Calls the kernels directly, with arguments that fit and with ones that do not."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from shmloader.imaging import engines, photometric
from shmloader.imaging.plan import Axis, Form
from shmloader.imaging.sources import Pixels

# Those near a kernel's limit are the largest that it accepts, and the next above.
_EXTREMES = [math.nan, math.inf, 1e300, 1e-40, 0, 32, 32.001, 31_000, 99_999, 999_999, 2**31]
_WRONG = [None, "1", b"abc", (), [1.0], 10**400]


def check_kernels(rng: random.Random) -> None:
    """Run each kernel. It may refuse, but its vector and plain versions must do the same."""
    for name, arguments in _calls(rng).items():
        if rng.random() < 0.3:
            at = rng.randrange(len(arguments))
            arguments[at] = _spoiled(arguments[at], rng)
        vector, plain = (_outcome(name, arguments, simd) for simd in (True, False))
        assert vector == plain, f"the two versions of {name} differ"


def check_blur(rng: random.Random) -> None:
    """The blur that sums only its ties in full must equal the one that sums every pixel so."""
    levels = _pixels(rng, _side(rng), _side(rng), rng.choice([1, 3]))
    pixels = levels | np.uint8(rng.choice([0, 0xFE]))  # two high levels have many ties

    def gaussian(side: int) -> Any:
        radius = rng.randrange(side)
        weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / 10 ** rng.uniform(-1, 1)) ** 2)
        return (weights / weights.sum()).astype(np.float32)

    weights = np.outer(*map(gaussian, pixels.shape[:2]))
    expected = np.empty_like(pixels)
    assert engines.kernels.convolve_ties(expected, pixels, weights, np.ones_like(pixels), True)
    ours = photometric.convolve_as_torch(pixels, weights)
    assert ours is None or np.array_equal(ours, expected), "a blur has missed a tie"


def check_render_with_table(rng: random.Random) -> None:
    """Render through a table. It must give the table's entries, or refuse what does not fit."""
    pixels = _pixels(rng, _side(rng), _side(rng), rng.choice([1, 3]))
    (height, width, channels), form = pixels.shape, rng.choice(list(Form))
    entry_bytes = rng.choice([0, 1, 2, 2, 3, 4, 8, 16])
    table = _pixels(rng, channels, 256, entry_bytes)
    expected = table[np.arange(channels), pixels]
    out = np.empty(max(0, expected.size + rng.choice([0, 0, 0, 0, -1, entry_bytes])), np.uint8)
    fits = entry_bytes in (1, 2, 4, 8) and out.size == expected.size
    fits &= form == Form.HWC or (form == Form.CHW and channels == 3)
    plan = Axis.whole(width), Axis.whole(height), 0, False
    try:
        engines.kernels.render(pixels, 0, 0, *plan, out, form, (0, 0, 0), (1, 1, 1), True, table)
    except ValueError:
        assert not fits, "a table that fits was refused"
        return
    expected = np.moveaxis(expected, 2, 0) if form == Form.CHW else expected
    assert fits and out.tobytes() == expected.tobytes(), "a render through a table differs"


def _calls(rng: random.Random) -> dict[str, list[Any]]:
    height, width, channels = _side(rng), _side(rng), rng.choice([1, 3])

    def image(channels: int = channels) -> Pixels:
        return _pixels(rng, height, width, channels)

    def numbers(count: int, low: float, high: float) -> list[float]:
        return [_number(rng, low, high) for _ in range(count)]

    conversion, other_size = rng.randrange(3), _pixels(rng, _side(rng), _side(rng), channels)
    halves = _weights(rng, width), _weights(rng, height)
    with np.errstate(all="ignore"):
        weights = np.outer(_weights(rng, 2 * height), _weights(rng, 2 * width))
    return {
        "convert": [image(3 if conversion else 1), image(3), conversion],
        "blend": [image(), image(), image(), *numbers(1, -2, 3)],
        "split": [_pixels(rng, 3 * height, width, 1), image(3)],
        "merge": [image(3), image(1), image(1), image(1)],
        "histogram": [image()],
        "filter_3x3": [image(), image(), *numbers(2, -20, 20), numbers(9, -3, 3)],
        "box_blurs": [image(), image(), *numbers(2, 0, rng.choice([2, 33]))],
        "convolve": [image(), image(), *halves, rng.choice([None, image()]), *numbers(1, 0, 1)],
        "convolve_ties": [image(), image(), weights, image() % 3],
        "affine": [other_size, image(), numbers(6, -2, 2), rng.choice([0, 2, 3])],
    }


def _outcome(name: str, arguments: list[Any], simd: int) -> object:
    kernel: Callable[..., object] = getattr(engines.kernels, name)
    first, *others = arguments
    if isinstance(first, np.ndarray) and first.flags.carray:
        first = first.copy()  # the kernel writes to it
    try:
        result = kernel(first) if name == "histogram" else kernel(first, *others, simd)
    except (TypeError, ValueError, OverflowError, BufferError) as error:
        return type(error)
    return result, first.tobytes()


def _side(rng: random.Random) -> int:
    return rng.randint(1, rng.choice([2, 5, 40]))


def _pixels(rng: random.Random, *shape: int) -> Pixels:
    """The array owns its buffer, so the sanitizer sees any access past either end."""
    return np.frombuffer(rng.randbytes(math.prod(shape)), np.uint8).reshape(shape).copy()


def _number(rng: random.Random, low: float, high: float) -> float:
    if rng.random() < 0.05:
        return rng.choice(_EXTREMES) * rng.choice([1, -1])
    return round(rng.uniform(low, high), rng.choice([0, 1, 9]))


def _weights(rng: random.Random, side: int) -> Any:
    count = rng.randint(1, side + 1)
    weights = [_number(rng, -1, 1) / count for _ in range(count)]
    with np.errstate(over="ignore"):
        return np.array(weights).astype(np.float32)


def _spoiled(value: Any, rng: random.Random) -> Any:
    if not isinstance(value, np.ndarray):
        return rng.choice([*_WRONG, -1, 1, 4, 2**31])
    shifted = np.frombuffer(bytearray(b"\0" + value.tobytes()), value.dtype, offset=1)
    arrays = [value[:0], value[1:].copy(), value[::-1], value.T, value.ravel(), value[None]]
    arrays += [value[..., :2].copy(), value.astype(np.float64), shifted.reshape(value.shape)]
    arrays += [np.broadcast_to(value, value.shape), _pixels(rng, _side(rng), _side(rng), 3)]
    return rng.choice(arrays if rng.random() < 0.9 else _WRONG)
