"""All that the workers are told when they start."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..datasets.access import Access
from ..memory.cache import Cache
from ..options import Options
from . import sizing
from .commons import Commons
from .layout import Layout


@dataclass(frozen=True)
class Job:
    access: Access
    options: Options
    size: int  # of the dataset
    rows: int  # in a batch slot
    n_readers: int
    n_decoders: int
    layout: Layout | None = None  # given when workers take over in the middle of an epoch
    cache: Cache | None = None
    commons: Commons = field(default_factory=Commons)  # empty when it is forked or pickled

    @property
    def most_decoders(self) -> int:
        """Only `__getitem__` waits on storage in a decoder."""
        if self.access.splits or self.options.n_decoders:
            return self.n_decoders
        return sizing.most_decoders(self.n_decoders, self.size)
