from typing import Any

from numpy.typing import NDArray

from .plan import Box

EXTRA_COLUMNS: int
LIBJPEG_TURBO_VERSION_NUMBER: int

def header(data: bytes | bytearray | memoryview, /) -> tuple[int, int, bool] | None:
    """Width, height, and whether there is an EXIF or XMP segment."""

def decode(
    data: bytes | bytearray | memoryview, box: Box, out: NDArray[Any], avx2: bool, /
) -> int | None:
    """The image column that `out` starts at. Its rows need EXTRA_COLUMNS beyond the box."""
