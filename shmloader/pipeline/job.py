"""All that the workers are told when they start."""

from __future__ import annotations

from dataclasses import dataclass

from ..datasets.access import Access
from ..options import Options
from .layout import Layout


@dataclass(frozen=True)
class Job:
    access: Access
    options: Options
    size: int  # of the dataset
    n_readers: int
    n_decoders: int
    layout: Layout | None = None  # given when workers take over in the middle of an epoch

    @property
    def rows(self) -> int:
        """Rows in a batch slot."""
        return min(self.options.batch_size, self.size)
