from typing import Any

from numpy.typing import NDArray

from .plan import Axis

def best_simd() -> int:
    """Return the best kernels for this CPU: 0 is plain C, and 1 is AVX2 or NEON."""

def render(
    pixels: NDArray[Any],
    left: int,
    top: int,
    x: Axis,
    y: Axis,
    resample: int,
    vertical_first: bool,
    out: NDArray[Any],
    form: int,
    mean: tuple[float, float, float],
    std: tuple[float, float, float],
    simd: int,
    table: NDArray[Any] | None = None,
    /,
) -> None:
    """Crop, flip, resize and convert into `out`. `pixels` starts at (left, top) of the source.

    With a `table`, as for `look_up`, the forms HWC and CHW write its entries in place of levels.
    """

def look_up(pixels: Any, channels: int, table: Any, out: Any, planes: bool, /) -> None:
    """Write each level's entry in `table`, which has 256 entries for each channel, to `out`."""

def decode_png(
    chunks: tuple[bytes | memoryview, ...],
    width: int,
    height: int,
    channels: int,
    columns: int,
    rows: int,
    keep_alpha: bool,
    simd: int,
    out: Any = ...,
    out_channels: int = 0,
    is_bgr: bool = False,
    /,
) -> bytearray | None:
    """Decode the bodies of the IDAT chunks. Returns None if they are damaged.

    Each row of the result starts with its filter byte, and spare bytes follow the last row. Only
    the first `columns` pixels of the first `rows` rows are valid. With `out`, the whole image
    is written there, with `out_channels` in each pixel.
    """

# The kernels below take contiguous uint8 arrays of shape (H, W, 1) or (H, W, 3), and fill `out`.
# They return False, with nothing done, if the shapes do not fit or a number is out of their range.

def convert(out: Any, pixels: Any, conversion: int, simd: int, /) -> bool:
    """Convert RGB to grey (0), RGB to HSV (1), or HSV to RGB (2)."""

def blend(out: Any, first: Any, second: Any, alpha: float, simd: int, /) -> bool: ...
def split(out: Any, pixels: Any, simd: int, /) -> bool:
    """Write the three channels one below the other."""

def merge(out: Any, first: Any, second: Any, third: Any, simd: int, /) -> bool: ...
def histogram(pixels: Any, /) -> bytes:
    """Return 256 counts for each channel, as uint64."""

def filter_3x3(
    out: Any, pixels: Any, divisor: float, offset: float, weights: Any, simd: int, /
) -> bool: ...
def box_blurs(out: Any, pixels: Any, sigma_x: float, sigma_y: float, simd: int, /) -> bool:
    """Apply Pillow's GaussianBlur."""

def convolve(
    out: Any, pixels: Any, weights_x: Any, weights_y: Any, ties: Any, margin: float, simd: int, /
) -> bool:
    """Apply a symmetric kernel along each axis. The float32 weights go from the centre outwards.

    Unless `ties` is None, it gets 1 where a sum was within `margin` of a rounding tie, or else 0.
    """

def convolve_ties(out: Any, pixels: Any, weights: Any, ties: Any, simd: int, /) -> bool:
    """Apply a 2-D float32 kernel with torch's roundings, but only where `ties` is 1."""

def affine(out: Any, pixels: Any, matrix: Any, resample: int, simd: int, /) -> bool:
    """Apply Pillow's affine transform. Where it gives no pixel, `out` stays as it is."""
