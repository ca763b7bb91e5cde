"""The four adjustments of ColorJitter, straight in the kernels, on contiguous RGB pixels.

Each gives the pixels of a series of Pillow calls, which would reach the same kernels one by one.
On the small views of a multi-crop recipe, those calls take longer than the pixels do.
"""

from __future__ import annotations

import numpy as np

from . import engines
from .encoded import Pixels

LARGEST_FACTOR = 1e5
TO_GREY, TO_HSV, FROM_HSV = range(3)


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
