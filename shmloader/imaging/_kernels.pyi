from typing import Any

from numpy.typing import NDArray

from .plan import Axis

def has_avx2() -> bool: ...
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
) -> None: ...
def unfilter(
    scanlines: bytearray, width: int, channels: int, rows: int, columns: int, avx2: bool, /
) -> bool: ...
