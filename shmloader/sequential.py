"""The loader with no thread or process: the baseline for speed, and the oracle for bytes."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from typing import Any

from . import fallbacks, system
from .base_loader import Loader
from .datasets.access import Access
from .epochs import Brief, Epoch
from .errors import Failure
from .options import Options
from .order import Step, substitute
from .pipeline.layout import Columns, Layout, keep_rows
from .pipeline.messages import Notes, Usage
from .pipeline.samples import SampleMaker


class SequentialLoader(Loader):
    """Gives DataLoader's batches, loading each in the calling thread when it is asked for."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool | str = False,
        *,
        drop_last: bool = False,
        seed: int = 0,
        on_error: str = "raise",
        max_errors: float = 0.05,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        options = Options(
            batch_size,
            shuffle,
            drop_last,
            seed,
            on_error,
            max_errors,
            rank=rank,
            world_size=world_size,
        )
        super().__init__(dataset, options)

    def _access(self) -> Access:
        return Access(self._dataset, loop=self._loop)

    def _parameters(self, access: Access) -> dict[str, Any]:
        everything = super()._parameters(access)
        names = ("batch_size", "shuffle", "drop_last", "seed", "on_error", "max_errors", "engine")
        return {name: everything[name] for name in (*names, "rank", "world_size")}

    def _start(self, brief: Brief) -> Epoch:
        return SequentialEpoch(brief)


class SequentialEpoch(Epoch):
    def __init__(self, brief: Brief) -> None:
        super().__init__(brief)
        self._maker = SampleMaker(brief.access, self._options.seed)
        self._steps: Iterator[Step] = brief.course.steps(self._epoch, self._position)
        self._step: Step | None = None
        self._columns: Columns = []
        self._reading = self._bytes_read = 0

    def _fetch(self) -> Any:
        while self._step is None or self._step.begin < self._position:
            self._step = next(self._steps)
        with self._access.connections_kept():
            return self._load(self._step)

    def _load(self, step: Step) -> Any:
        notes = Notes.empty()
        self._columns = []
        self._reading = self._bytes_read = 0
        started, from_disk = time.monotonic_ns(), system.disk_bytes()
        fallbacks.take()
        with self._maker.leaving_generators_alone():
            loaded = [self._fill(step, row, notes) for row in range(len(step.indices))]
        decoding = time.monotonic_ns() - started - self._reading
        usage = Usage(reading=self._reading, decoding=decoding, bytes_read=self._bytes_read)
        self.tally.add(usage._replace(disk_bytes=system.disk_bytes() - from_disk))
        self._judge(step, notes)
        others = {row: objects for row, objects in enumerate(loaded) if objects is not None}
        if not others:
            return None
        assert self._layout
        self.tally.images += len(others)
        self.tally.pillow_fallbacks += fallbacks.take()
        columns = keep_rows(self._columns, list(others))
        return self._layout.assemble(columns, list(others.values()), copy=False)

    def _fill(self, step: Step, row: int, notes: Notes) -> list[object] | None:
        """Write one row, and return its other objects; None if it stays empty."""
        for index in self._candidates(step, row):
            try:
                sample = self._maker.make(step.epoch, step.start + row, index, self._read(index))
                self._layout = self._layout or Layout.of(sample, self._access.name(index))
                self._columns = self._columns or self._layout.allocate(len(step.indices))
                objects = self._layout.write(sample, self._columns, row)
            except Exception as error:
                notes.failures.setdefault(row, Failure.of(error))
                continue
            if row in notes.failures:
                notes.replaced.add(row)
            return objects
        return None

    def _read(self, index: int) -> memoryview | None:
        if not self._access.splits:
            return None
        started = time.monotonic_ns()
        try:
            data = self._access.read(index)
        finally:
            self._reading += time.monotonic_ns() - started
        self._bytes_read += len(data)
        return data

    def release(self, *, broken: bool = False) -> None:
        self._access.disconnect()

    def _candidates(self, step: Step, row: int) -> Iterator[int]:
        yield (first := int(step.indices[row]))
        if self._options.on_error == "replace":
            size, seed = self._course.size, self._options.seed
            for attempt in itertools.count():
                index = substitute(size, seed, step.epoch, step.start + row, first, attempt)
                if index is None:
                    return
                yield index
