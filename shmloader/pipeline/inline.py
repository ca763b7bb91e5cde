"""A pipeline with no workers, for SequentialLoader and for the drop-in's `num_workers=0`."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator

from .. import system
from ..batch.formats import BatchFormat
from ..batch.layout import Columns, Layout
from ..batch.records import BatchRequest, FailedSample, LoadedBatch
from ..datasets.source import SampleSource
from ..diagnostics import decodes
from ..diagnostics.counters import EpochCounters
from ..diagnostics.usage import Usage
from ..errors import Failure, is_quit
from ..memory.cache import Cache
from ..options import Options
from ..rng.seeds import substitutes
from .fetcher import Fetcher


class InlinePipeline:
    """Has the methods of `Pipeline`, but `get` loads the batch in the calling thread."""

    startup_seconds = last_arrival = 0.0

    def __init__(
        self, source: SampleSource, batch_format: BatchFormat, options: Options, cache: Cache | None
    ) -> None:
        self.batch_format = batch_format
        self.pending: deque[BatchRequest] = deque()
        self._source, self._options, self._cache = source, options, cache
        self._fetcher = Fetcher(source, batch_format, options, cache)
        self._reading = self._bytes_read = 0

    def submit(self, *requests: BatchRequest) -> None:
        self.pending += requests

    def get(self, seconds: float) -> LoadedBatch:
        request = self.pending.popleft()
        batch: LoadedBatch
        self._reading = self._bytes_read = self._fetcher.cache_hits = 0
        started, from_disk = time.monotonic_ns(), system.disk_bytes()
        decodes.take()
        with (
            self._source.connections_kept(),
            self._fetcher.hooks(),
            self._fetcher.generators_restored(),
        ):
            if self.batch_format.collates:
                first = int(request.indices[0])
                with self._fetcher.timer.task(request.epoch):
                    batch = self._fetcher.fetch(request.epoch, request.start, first, request.keys)
            else:
                batch = self._load_rows(request)
        decoding = time.monotonic_ns() - started - self._reading
        usage = Usage(reading=self._reading, decoding=decoding, bytes_read=self._bytes_read)
        self._counters.add(usage._replace(disk_bytes=system.disk_bytes() - from_disk))
        self._counters.add_decodes(decodes.take())
        self._counters.add_timings(self._fetcher.timer.take())
        self._counters.cache_hits += self._fetcher.cache_hits
        self._counters.cache_bytes = self._cache.used if self._cache else 0
        return batch

    def close(self) -> None:
        self._source.disconnect()

    def cancel(self) -> None:
        self.pending.clear()

    def prefetch_depth(self, lookahead: int) -> int:
        return 0  # a sampler may want to see each training step before it gives the next batch

    def can_serve(self, source: SampleSource, options: Options) -> bool:
        return True

    def report_to(self, counters: EpochCounters) -> None:
        self._counters = counters

    def _load_rows(self, request: BatchRequest) -> LoadedBatch:
        form, columns, objects, failed = self.batch_format, Columns(), {}, []
        indices = []
        for row, first in enumerate(request.indices.tolist()):
            place = request.start + row if request.places is None else int(request.places[row])
            failure = None
            for index in self._candidates(request, place, first):
                try:
                    data = self._read(index)
                    with self._fetcher.timer.task(request.epoch):
                        sample = self._fetcher.fetch(request.epoch, place, index, data)
                        form.layout = form.layout or Layout.of(sample, self._source.name(index))
                        columns = columns or form.layout.allocate(form.rows)
                        objects[row] = form.write(sample, columns, row)
                    indices.append(index)
                    break
                except Exception as error:
                    if is_quit(error):
                        raise
                    failure = failure or Failure.of(error)
            if failure:
                failed.append(FailedSample(first, failure, replaced=row in objects))
        return form.assemble(columns, objects, copy=False)._replace(failed=failed, indices=indices)

    def _candidates(self, request: BatchRequest, place: int, first: int) -> Iterator[int]:
        """Yield the sample for a row, and then those that may replace it."""
        yield first
        if self._options.on_error == "replace":
            among = request.spares or self._source.replacements or self._source.size
            yield from substitutes(self._options.seed, request.epoch, place, first, among)

    def _read(self, index: int) -> memoryview | None:
        if not self._source.reads_separately:
            return None
        started = time.monotonic_ns()
        try:
            data = self._fetcher.read(index)
        finally:
            self._reading += time.monotonic_ns() - started
        self._bytes_read += len(data or b"")
        return data
