"""Checks that a lazy image of a damaged file raises where Pillow raises, or has its pixels."""

from __future__ import annotations

import io
import random
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageFile, ImageFilter, ImageOps

from shmloader.hooks import cores, registry
from shmloader.hooks.pending import Pending
from shmloader.imaging import engines
from shmloader.imaging.plan import SUPPORT


def check_lazy(data: bytes, rng: random.Random) -> bool:
    """Raise AssertionError at a difference. Returns whether decoding was postponed."""
    seed, postponed = rng.random(), list[bool]()
    cores.LEAST_PIXELS = 0
    ImageFile.LOAD_TRUNCATED_IMAGES = rng.random() < 0.3
    try:
        expected = _use(data, random.Random(seed), postponed.append)
        with (hooks := registry.Hooks()).installed():
            ours = hooks.call(_use, data, random.Random(seed), postponed.append)
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = False
    assert ours == expected, f"a lazy image differs: {ours!r:.300} is not {expected!r:.300}"
    if engines.HAS_JPEG:  # an array's buffer ends where the file does
        engines.jpeg.cannot_fail(np.frombuffer(data, np.uint8).copy().data)
    return any(postponed)


def _use(data: bytes, rng: random.Random, note_postponed: Callable[[bool], None]) -> list[object]:
    """Return the result of each call, up to the first that raises."""
    results: list[object] = []
    try:
        image = Image.open(io.BytesIO(data))
        results.append((image.mode, image.size))
        image.load()
        results.append(repr(image.info))
        pending = Pending.of(image)
        note_postponed(bool(pending and getattr(pending.planned.source, "held", True) is None))
        for _ in range(rng.randint(1, 2)):
            results.append(_augmented(_part(image, rng), rng).tobytes())
        results.append((image.tobytes(), image.getpalette()))
    except Exception as error:
        results.append((type(error), str(error).partition(" at 0x")[0]))
    return results


def _part(image: Image.Image, rng: random.Random) -> Image.Image:
    left, right = sorted(rng.sample(range(image.width + 1), 2))
    top, bottom = sorted(rng.sample(range(image.height + 1), 2))
    part = image.crop((left, top, right, bottom)).transpose(Image.Transpose(rng.choice([0, 1, 3])))
    if rng.random() < 0.7:
        part = part.resize((rng.randint(1, 50), rng.randint(1, 50)), rng.choice(list(SUPPORT)))
    return part.convert("RGB") if rng.random() < 0.3 else part


def _augmented(image: Image.Image, rng: random.Random) -> Image.Image:
    amount, resample = rng.uniform(0, 2), Image.Resampling(rng.choice([0, 2, 3]))
    steps: list[Callable[[], Image.Image]] = [
        lambda: ImageEnhance.Contrast(image).enhance(amount),
        lambda: ImageEnhance.Sharpness(image).enhance(amount),
        lambda: ImageOps.equalize(image),
        lambda: Image.merge("HSV", image.convert("HSV").split()[::-1]).convert("RGB"),
        lambda: image.filter(ImageFilter.GaussianBlur(amount**5)),
        lambda: image.rotate(180 * amount, resample),
    ]
    return rng.choice(steps)() if image.mode in ("RGB", "L") and rng.random() < 0.5 else image


def check_look_up(rng: random.Random) -> None:
    """Check the kernel that makes tensors. It is called directly, so that torch is not needed."""
    channels, area, planes = rng.choice([1, 3]), rng.randint(1, 200), rng.random() < 0.5
    dtype = np.dtype(f"u{rng.choice([1, 2, 4, 8])}")
    pixels = np.frombuffer(rng.randbytes(area * channels), np.uint8).reshape(area, -1).copy()
    table = np.frombuffer(rng.randbytes(256 * channels * dtype.itemsize), dtype).copy()
    expected = table[256 * np.arange(channels) + pixels]
    out = np.empty(area * channels, dtype)
    engines.kernels.look_up(pixels, channels, table, out, planes)
    assert np.array_equal(out, (expected.T if planes else expected).ravel()), "a look-up differs"
