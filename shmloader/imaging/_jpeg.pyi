from typing import Any

from numpy.typing import NDArray

from .plan import Box

EXTRA_COLUMNS: int
LIBJPEG_TURBO_VERSION_NUMBER: int

def header(data: bytes | bytearray | memoryview, /) -> tuple[int, int, bool] | None:
    """Return (width, height, has an EXIF or XMP segment), or None if Pillow must decode it.

    That includes a file whose image data has no end marker. Any bytes may follow the marker.
    """

def cannot_fail(data: bytes | bytearray | memoryview, /) -> bool:
    """Return whether Pillow is sure to decode this file without an error."""

def decode(
    data: bytes | bytearray | memoryview, box: Box, out: NDArray[Any], avx2: bool, /
) -> int | None:
    """Decode a box into `out`, and return the image column that `out` starts at.

    The rows of `out` must be EXTRA_COLUMNS wider than the box. Returns None if Pillow must decode
    the file.
    """
