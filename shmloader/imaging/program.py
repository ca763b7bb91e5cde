"""Programs, which say what a transform does to every RGB image, before any image is loaded.

A step that can join a plan is described by one `Operation`. `transforms/operations.py` and
`csrc/steps.c` run operations. The native run, `explain()` and a batch's shape all read the program.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from PIL.Image import Resampling

from .plan import Box, Conversion, Filter

# The limits of the C code.
LARGEST_SIDE = 1 << 20
_MOST_OPERATIONS = 32


class Kind(enum.IntEnum):
    """The operations in csrc/steps.c."""

    RESIZE = 0
    RESIZE_SHORTER = 1  # `width` is the shorter side, and `height` limits the longer one, or is 0
    CENTER_CROP = 2
    RANDOM_CROP = 3
    RANDOM_RESIZED_CROP = 4
    FLIP_X = 5
    FLIP_Y = 6


FLIPS = Kind.FLIP_X, Kind.FLIP_Y


class Padding(NamedTuple):
    """A border that is added before an operation."""

    border: Box = (0, 0, 0, 0)
    fill: tuple[float, ...] = (0,)
    mode: str = "constant"
    if_needed: bool = False  # whether an image that is smaller than the crop gets more


class Operation(NamedTuple):
    """All that one step does: padding, then a crop, a resize or a flip, and then a conversion."""

    kind: Kind | None = None  # None if it only pads or converts
    width: int = 1
    height: int = 1
    resample: Filter = Resampling.NEAREST
    p: float = 0.0
    scale: tuple[float, float] = (0.0, 0.0)
    ratio: tuple[float, float] = (0.0, 0.0)
    # The C code is given only the fields above.
    antialias: bool = True
    padding: Padding = Padding()
    conversion: Conversion | None = None  # of the result, if that is an array

    @property
    def is_random(self) -> bool:
        return self.kind in (Kind.RANDOM_CROP, Kind.RANDOM_RESIZED_CROP, *FLIPS)

    def for_c(self) -> tuple[object, ...]:
        return self.kind, self.width, self.height, self.resample, self.p, self.scale, self.ratio

    def size_after(self, size: tuple[int, ...] | None) -> tuple[int, ...] | None:
        """Return the result's height and width from those of the input. None means any."""
        if self.kind is not None and self.kind not in FLIPS:
            return None if self.kind == Kind.RESIZE_SHORTER else (self.height, self.width)
        left, top, right, bottom = self.padding.border
        return size and (top + size[0] + bottom, left + size[1] + right)


class Stage(enum.IntEnum):
    """What a step is given."""

    PLANNED = 0  # an image, or an array that is not computed yet
    COMPUTED = 1  # an array
    UNKNOWN = 2  # whatever a user's code has returned


class Line(NamedTuple):
    """What `explain()` says of one step."""

    name: str
    how: str = ""  # it is empty for a step that holds others
    is_native: bool = False
    calls_pillow: bool = False  # whether it is native only on lazy images


class Program(NamedTuple):
    """What is known of some steps. It is immutable, and the default has no steps."""

    operations: tuple[Operation, ...] | None = ()  # for the C code; None if a step needs Python
    conversion: Conversion | None = None  # None while the result is an image, or is not known
    size: tuple[int, ...] | None = None  # each view's height and width, if all samples share them
    stage: Stage = Stage.PLANNED
    lines: tuple[Line, ...] = ()

    def then(self, operation: Operation) -> Program:
        operations = self.operations
        if any(operation.padding.border) or max(operation.width, operation.height) > LARGEST_SIDE:
            operations = None
        if operations is not None and operation.kind is not None:
            operations = (*operations, operation) if len(operations) < _MOST_OPERATIONS else None
        conversion, size = operation.conversion or self.conversion, operation.size_after(self.size)
        return Program(operations, conversion, size, self.stage, self.lines)

    def in_python(self) -> Program:
        """Return the program after a step that computes the pixels, and keeps their form."""
        stage = Stage.COMPUTED if self.conversion else Stage.PLANNED
        return self._replace(operations=None, stage=max(self.stage, stage))

    def unknown(self) -> Program:
        """Return the program after a step that may return anything."""
        return Program(None, None, None, Stage.UNKNOWN, self.lines)

    def noted(self, *lines: Line) -> Program:
        return self._replace(lines=(*self.lines, *lines))
