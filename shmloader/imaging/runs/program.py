"""Programs, which describe built-in steps to the native engine. It makes each sample's plan."""

from __future__ import annotations

import enum
from typing import NamedTuple

from ..plan import Conversion

# The limits of the C code.
LARGEST_SIDE = 1 << 20
MOST_OPERATIONS = 32


class Kind(enum.IntEnum):
    """The operations in csrc/steps.c."""

    RESIZE = 0
    RESIZE_SHORTER = 1  # `width` is the shorter side, and `height` limits the longer one, or is 0
    CENTER_CROP = 2
    RANDOM_CROP = 3
    RANDOM_RESIZED_CROP = 4
    FLIP_X = 5
    FLIP_Y = 6


class Operation(NamedTuple):
    """One crop, resize or flip, with the arguments of its step."""

    kind: Kind
    width: int = 1
    height: int = 1
    resample: int = 0
    p: float = 0.0
    scale: tuple[float, float] = (0.0, 0.0)
    ratio: tuple[float, float] = (0.0, 0.0)


class Program(NamedTuple):
    """What a transform does to every RGB image. It is immutable."""

    operations: tuple[Operation, ...] = ()
    conversion: Conversion | None = None  # None while the result is still an image
    names: tuple[str, ...] = ()  # of the steps, for the statistics

    def then(self, operation: Operation) -> Program | None:
        """Add an operation, or return None if it cannot join the plan. An array can only flip."""
        if self.conversion and operation.kind not in (Kind.FLIP_X, Kind.FLIP_Y):
            return None
        if max(operation[1:3]) > LARGEST_SIDE or len(self.operations) == MOST_OPERATIONS:
            return None
        return Program((*self.operations, operation), self.conversion, self.names)

    def converted(self, conversion: Conversion | None) -> Program:
        return Program(self.operations, conversion, self.names)
