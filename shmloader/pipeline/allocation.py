"""Takes the memory for a ring, or says which option to lower."""

from __future__ import annotations

from ..errors import WorkerError
from ..memory import block
from . import sizing


def allocate_ring(name: str, size: sizing.RingSize, available: int, options: str) -> int:
    sizing.check_fits(name, size, available, options)
    try:
        return block.allocate(size.nbytes)
    except OSError as error:
        raise WorkerError(
            f"Cannot allocate {size.nbytes:,} bytes for the {name} ring ({error.strerror}). "
            f"Lower {options}."
        ) from None
