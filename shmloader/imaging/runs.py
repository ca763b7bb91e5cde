"""Runs a program on several JPEG files, and writes each result to its own array."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray
from PIL import Image

from ..diagnostics import timing
from . import engines, native, pillow
from .jpeg import EntryPoints
from .plan import INTERLEAVED
from .program import LARGEST_SIDE, Program

# The file, its seed, its task id, its output and its entry points.
Sample = tuple[pillow.Data, int, int, NDArray[Any], EntryPoints]


def size_of(program: Program, rows: NDArray[Any]) -> tuple[int, int] | None:
    """Return the width and height of the images that `program` can write to these rows, if any."""
    conversion, shape = program.conversion or INTERLEAVED, rows.shape[1:]
    if len(shape) != 3 or rows.dtype != conversion.result_dtype or max(shape) > LARGEST_SIDE:
        return None
    height, width = shape[:2] if conversion.is_interleaved else shape[1:]
    return (width, height) if math.prod(shape) == 3 * width * height > 0 else None


def load(
    samples: Iterable[Sample],
    program: Program,
    size: tuple[int, int],
    status: memoryview,
    exif_transpose: bool,
    span: int | None = None,
) -> list[int]:
    """Load the samples. Returns the number of pixels in each file, or 0 if it was not loaded.

    A sample is left out if it is no upright JPEG for the native engine, if it needs more than one
    plan, or if its result has another size. `status` is an entry of a WorkerStatusTable.

    Unless `span` is None, each output gets a packet, as from `packets.write`.
    """
    conversion = program.conversion if program.conversion and span is None else INTERLEAVED
    limit = Image.MAX_IMAGE_PIXELS
    most_pixels = math.inf if limit is None else limit
    form, table = native.kernel_form(conversion)
    stopwatch = timing.current.stopwatch
    pixels, decoding, rendering = engines.jpeg.load_run(
        tuple(samples),
        tuple(operation.for_c() for operation in program.operations or ()),
        size,
        form,
        conversion.mean,
        conversion.std,
        table,
        native.pass_order(),
        most_pixels if pillow.allows_native("JPEG", 0, 0) else 0,
        exif_transpose,
        engines.simd,
        status,
        stopwatch is not None,
        span is not None,
        span or 0,
    )
    if stopwatch:
        stopwatch.files += [("JPEG", count) for count in pixels if count]
        stopwatch.move(timing.DECODING, *decoding)
        for line in program.lines:  # planning takes too little time to measure
            stopwatch.move(line.name, 0, 0)
        stopwatch.move(timing.PLAN, *rendering)
    return pixels
