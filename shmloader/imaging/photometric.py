"""Colour adjustments and blur in the kernels, on contiguous pixels."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from . import context, engines
from .sources import Pixels

LARGEST_FACTOR = 1e5
TO_GREY, TO_HSV, FROM_HSV = range(3)


def _pillow_rounds_each_step() -> bool:
    """Return False if Pillow was compiled to fuse multiplications with additions, as for ARM.

    The compiler then chooses its roundings, and the kernels that use floats cannot follow them.
    """
    white, black = (Image.core.fill("L", (1, 1), level) for level in (255, 0))  # type: ignore[attr-defined]
    return bool(Image.core.blend(white, black, 0.8).getpixel((0, 0)) == 51)  # type: ignore[attr-defined]


FLOATS_MATCH = _pillow_rounds_each_step()


# The four adjustments of ColorJitter take RGB pixels. Each gives the result of a series of Pillow
# calls, which would reach the same kernels one by one. On the small views of a multi-crop recipe,
# those calls take longer than the pixels do.


def brightness(pixels: Pixels, factor: float) -> Pixels:
    return _blended(np.zeros(pixels.shape, np.uint8), pixels, factor)


def contrast(pixels: Pixels, factor: float) -> Pixels:
    grey = _converted(pixels, TO_GREY)
    total = grey.sum(dtype=np.uint32 if grey.size < 1 << 24 else np.uint64)
    return _blended(
        np.full(pixels.shape, int(int(total) / grey.size + 0.5), np.uint8), pixels, factor
    )


def saturation(pixels: Pixels, factor: float) -> Pixels:
    grey, start = _converted(pixels, TO_GREY), np.empty_like(pixels)
    engines.kernels.merge(start, grey, grey, grey, engines.simd)
    return _blended(start, pixels, factor)


def hue(pixels: Pixels, turns: float) -> Pixels:
    hsv = _converted(pixels, TO_HSV)
    hsv.reshape(-1)[::3] += np.uint8(int(turns * 255) % 256)
    return _converted(hsv, FROM_HSV)


def _converted(pixels: Pixels, conversion: int) -> Pixels:
    out = np.empty((*pixels.shape[:2], 1 if conversion == TO_GREY else 3), np.uint8)
    engines.kernels.convert(out, pixels, conversion, engines.simd)
    return out


def _blended(start: Pixels, pixels: Pixels, factor: float) -> Pixels:
    out = np.empty_like(pixels)
    engines.kernels.blend(out, start, pixels, factor, engines.simd)
    return out


_NEGLIGIBLE = 1e-4  # of the weights' sum; such a tail changes no level by more than 0.06


def gaussian(pixels: Pixels, kernel_size: Sequence[int], sigma: Sequence[float]) -> Pixels:
    """Blur an (H, W, C) array, mirrored at its edges. Both pairs are (x, y), and the sizes are odd.

    Pillow has no such blur. This one is within one level of torchvision's, and gives the same
    bytes with either engine.
    """
    across, down = map(_half_kernel, kernel_size, sigma)
    pixels = np.ascontiguousarray(pixels)
    out, fits = np.empty_like(pixels), context.current().is_native and pixels.shape[2] in (1, 3)
    if fits and engines.kernels.convolve(out, pixels, across, down, None, 0, engines.simd):
        return out
    sums = _convolved(_convolved(pixels.astype(np.float32), down).swapaxes(0, 1), across)
    out[...] = (sums.swapaxes(0, 1) + np.float32(0.5)).clip(0, 255)
    return out


def _half_kernel(size: int, sigma: float) -> NDArray[np.float32]:
    """Return the weights from the centre outwards."""
    weights = [math.exp(-0.5 * (tap / sigma) * (tap / sigma)) for tap in range(size // 2 + 1)]
    total, dropped = 2 * sum(weights) - 1, 0.0
    while (dropped := dropped + 2 * weights[-1]) < _NEGLIGIBLE * total:
        weights.pop()
    return np.array([weight / total for weight in weights], np.float32)


def _convolved(rows: NDArray[np.float32], weights: NDArray[np.float32]) -> NDArray[np.float32]:
    """Convolve along the first axis, with the same roundings as the native kernel."""
    radius, count = len(weights) - 1, len(rows)
    padded = np.pad(rows, [(radius, radius), (0, 0), (0, 0)], "reflect")
    sums: NDArray[np.float32] = weights[0] * rows
    for tap in range(1, radius + 1):
        sums += weights[tap] * (padded[radius - tap :][:count] + padded[radius + tap :][:count])
    return sums


_HALF_ULP = 2.0**-17  # the most that float32 rounds a sum below 256 by
_SMALLEST_WEIGHT = 3e-7  # a smaller one takes longer to apply than the ties that it saves
_MOST_TIES = 1 / 8  # of the pixels; with more, torch is quicker


def convolve_as_torch(pixels: Pixels, weights: NDArray[np.float32]) -> Pixels | None:
    """Return the bytes of a float32 sum over a 2-D Gaussian, or None if that would gain nothing.

    The sum has one fused multiply-add for each weight, row by row. A separable blur comes so close
    to it that the two can round differently only near a tie. Only those pixels get the whole sum.
    """
    wide = weights.astype(np.float64)
    if not (wide.min() >= 0 and 0.999 < wide.sum() < 1.001):  # or a sum could reach 256
        return None
    across, down = _symmetric(wide.sum(0)), _symmetric(wide.sum(1))
    half_x, half_y = _from_centre(across), _from_centre(down)
    # The margin is the sum of three bounds. A term changes the error of the whole sum by at most
    # half an ulp, and by at most the term itself. The separable blur has slightly other weights.
    # And it rounds once for each tap, and by at most 8 half ulps in all of its other steps.
    margin = np.minimum(255 * wide, _HALF_ULP).sum()
    margin += 255 * np.abs(wide - down[:, None] * across).sum()
    margin += (len(half_x) + len(half_y) + 8) * _HALF_ULP
    if 2 * margin > _MOST_TIES:
        return None
    out, ties = np.empty_like(pixels), np.empty(pixels.shape, bool)
    if not engines.kernels.convolve(out, pixels, half_x, half_y, ties, margin, engines.simd):
        return None
    if np.count_nonzero(ties) > _MOST_TIES * ties.size:
        return None
    return out if engines.kernels.convolve_ties(out, pixels, weights, ties, engines.simd) else None


def _symmetric(weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the weights that the separable blur will use: symmetric, float32, with no tails."""
    nearest = np.maximum(weights, weights[::-1]).astype(np.float32).astype(np.float64)
    return nearest * (nearest > _SMALLEST_WEIGHT)


def _from_centre(weights: NDArray[np.float64]) -> NDArray[np.float32]:
    return weights[len(weights) // 2 : weights.nonzero()[0][-1] + 1].astype(np.float32)
