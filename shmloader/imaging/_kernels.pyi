from typing import Any

from numpy.typing import NDArray

from .plan import Axis

def has_avx2() -> bool:
    """Return whether this CPU can run the AVX2 kernels."""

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
    avx2: bool,
    /,
) -> None:
    """Crop, flip, resize and convert into `out`. `pixels` starts at (left, top) of the source."""

def look_up(pixels: Any, channels: int, table: Any, out: Any, planes: bool, /) -> None:
    """Write each level's entry in `table`, which has 256 entries for each channel, to `out`."""

def unfilter(
    scanlines: bytearray,
    width: int,
    channels: int,
    rows: int,
    columns: int,
    keep_alpha: bool,
    avx2: bool,
    /,
) -> bool:
    """Undo the PNG filters in place. Returns False if that fails."""
