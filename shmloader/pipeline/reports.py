"""What is known of a run or a batch beside its slot, and how its failed rows are refilled."""

from __future__ import annotations

import json
import pickle
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..batch.formats import WrittenRows
from ..batch.records import FailedSample, LoadedBatch
from ..diagnostics.timing import Timing
from ..diagnostics.usage import Tally
from ..errors import Failure

# Takes a row and the index of its sample, which has failed. Yields the samples to try instead.
Substitutes = Callable[[int, int], Iterator[int]]

_COUNTS = struct.Struct("=3q")


@dataclass(slots=True)
class Report:
    """The results of a run or a batch that are not stored in its slot, by row."""

    tally: Tally = field(default_factory=Tally)
    failures: dict[int, Failure] = field(default_factory=dict)
    replaced: dict[int, int] = field(default_factory=dict)  # failed rows that hold another sample
    # A sample's strings, and all else that is not an array. A decoder pickles them.
    objects: dict[int, Any] = field(default_factory=dict)

    def dumps(self) -> bytes:
        """Return bytes for `loads`. An ordinary batch needs no pickle, and its timings are JSON."""
        tally = self.tally
        counts = _COUNTS.pack(tally.native, tally.pillow, tally.cache_hits)
        if self.failures or self.objects or tally.full_decodes:
            return counts + pickle.dumps(self)
        return counts + json.dumps(tally.timings).encode() if tally.timings else counts

    @classmethod
    def loads(cls, packed: bytes) -> Report:
        rest = packed[_COUNTS.size :]
        if rest and not rest.startswith(b"["):
            return pickle.loads(rest)  # type: ignore[no-any-return]
        native, pillow, cache_hits = _COUNTS.unpack_from(packed)
        timings = list(map(Timing._make, json.loads(rest))) if rest else []
        return cls(Tally(native, pillow, cache_hits, timings=timings))

    def written_rows(self, rows: int) -> WrittenRows:
        """Return those of a batch's rows that hold a sample, each with its objects."""
        lost = self.failures.keys() - self.replaced.keys()
        return {row: self.objects.get(row, []) for row in range(rows) if row not in lost}

    def annotate(self, batch: LoadedBatch, asked: list[int], *, fatal: bool) -> LoadedBatch:
        """Add its failures and its indices to a batch whose tasks had the indices `asked`."""
        if not self.failures:
            return batch._replace(indices=asked)
        failed = [
            FailedSample(asked[row], failure, row in self.replaced, fatal)
            for row, failure in sorted(self.failures.items())
        ]
        indices = [self.replaced.get(row, asked[row]) for row in self.written_rows(len(asked))]
        return batch._replace(failed=failed, indices=indices)


class BatchOutcome:
    """Collects the reports of one batch's runs, and chooses what replaces a failed sample."""

    def __init__(self, substitutes: Substitutes = lambda row, failed: iter(())) -> None:
        self.report = Report()
        self._substitutes = substitutes
        self._untried: dict[int, Iterator[int]] = {}  # by row

    def add(self, run: Report) -> None:
        """Add all of a run's report but its failures, which go to `replace`."""
        self.report.tally.add(run.tally)
        self.report.objects.update(run.objects)

    def replace(self, row: int, index: int, failure: Failure) -> int | None:
        """Record that a row's sample has failed. Returns the next one to try, if there is any."""
        if row not in self._untried:  # a bad substitute is reported when its own turn comes
            self.report.failures[row] = failure
            self._untried[row] = self._substitutes(row, index)
        substitute = next(self._untried[row], None)
        if substitute is None:
            self.report.replaced.pop(row, None)
        else:
            self.report.replaced[row] = substitute
        return substitute
