"""torchvision's Gaussian blur, which has a kernel size and mirrors the image at its edges.

Pillow has no such blur. This one is within one level of torchvision's, and gives the same bytes
with either engine.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from . import engines
from .encoded import Pixels

_NEGLIGIBLE = 1e-4  # of the weights' sum; such a tail changes no level by more than 0.06


def gaussian(pixels: Pixels, kernel_size: Sequence[int], sigma: Sequence[float]) -> Pixels:
    """Blur an (H, W, C) array. Both pairs are (x, y), and the sizes are odd."""
    across, down = map(_half_kernel, kernel_size, sigma)
    pixels = np.ascontiguousarray(pixels)
    out, fits = np.empty_like(pixels), engines.native.get() and pixels.shape[2] in (1, 3)
    if fits and engines.kernels.convolve(out, pixels, across, down, engines.simd):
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
