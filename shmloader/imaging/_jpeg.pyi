from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from .plan import Axis, Box
from .runs import Sample

EXTRA_COLUMNS: int
LIBJPEG_TURBO_VERSION_NUMBER: int

def header(data: bytes | bytearray | memoryview, /) -> tuple[int, int, bool] | None:
    """Return (width, height, may have an orientation), or None if Pillow must decode it.

    That includes a file whose image data has no end marker. Any bytes may follow the marker.
    """

def cannot_fail(data: bytes | bytearray | memoryview, /) -> bool:
    """Return whether Pillow is sure to decode this file without an error."""

def decode(
    data: bytes | bytearray | memoryview,
    box: Box,
    out: NDArray[Any],
    simd: int,
    entry_points: bytes = b"",
    store: Callable[[bytes], None] | None = None,
    /,
) -> int | None:
    """Decode a box into `out`, and return the image column that `out` starts at.

    The rows of `out` must be EXTRA_COLUMNS wider than the box. Returns None if Pillow must decode
    the file. Unless `entry_points` is this file's record, `store` is called with a new one, if the
    file can have one.
    """

def plain_header(data: bytes | bytearray | memoryview, /) -> tuple[int, int, int, int] | None:
    """Return (width, height, channels, the bytes before the scan), or None unless it is plain.

    A plain file has one scan, is grey, 4:4:4, 4:2:2 or 4:2:0, and has its markers in order.
    """

def decode_whole(
    data: bytes | bytearray | memoryview,
    width: int,
    height: int,
    out: Any,
    channels: int,
    is_bgr: bool,
    simd: int,
    /,
) -> bool:
    """Decode a file into dense rows of 1 or 3 channels. Returns False if libjpeg might warn."""

def pack(
    data: bytes | bytearray | memoryview,
    x: Axis,
    y: Axis,
    resample: int,
    vertical_first: bool,
    span: int,
    out: NDArray[Any],
    /,
) -> int:
    """Write a JPEG's packet, and return its length. Returns 0 if the CPU must decode the file."""

def load_run(
    samples: tuple[Sample, ...],
    operations: tuple[tuple[object, ...], ...],
    size: tuple[int, int],
    form: int,
    mean: tuple[float, float, float],
    std: tuple[float, float, float],
    table: NDArray[Any] | None,
    pass_order: int,
    most_pixels: float,
    exif_transpose: bool,
    simd: int,
    status: memoryview,
    is_timed: bool,
    writes_packets: bool = False,
    span: int = 0,
    /,
) -> tuple[list[int], tuple[int, int], tuple[int, int]]:
    """Plan, decode and render each sample. Returns each file's pixels, or 0 if it was not loaded.

    With `is_timed`, the CPU and wall nanoseconds of decoding and of rendering follow.
    """
