"""The drop-in's own options. They are kept apart, since subclasses use names such as `device`."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..datasets.access import PathOf


class Extras(NamedTuple):
    native: bool
    device: Any
    n_readers: int | None
    read_slots: int | None
    batch_slots: int | None
    on_error: str
    max_errors: float
    sample_timeout: float | None
    cache: int | str | None
    path_of: PathOf | None
