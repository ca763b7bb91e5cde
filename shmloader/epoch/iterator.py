"""The consumer's loop: the code that runs in the training process for each batch.

All three loaders iterate with `EpochIterator`. For each batch, it submits the sampler's next
requests to a pipeline, waits for the oldest one, applies the policy for failed samples, and records
the progress.
"""

from __future__ import annotations

import functools
import itertools
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .. import interrupts
from ..batch.formats import BatchFormat
from ..batch.records import BatchRequest, LoadedBatch
from ..cache.owner import CacheOwner
from ..datasets.source import SampleSource
from ..diagnostics.counters import EpochCounters
from ..errors import DatasetError, ShmLoaderError, WorkerError, WorkersInterrupted
from ..options import Options
from ..pipeline.job import Job, Launch
from ..pipeline.pipeline import Pipeline
from ..prefetch.planner import Planner, Subject
from ..rng.seeds import WeightedChoice
from .failures import FailureLog
from .sampler import BatchSampler, Progress

if TYPE_CHECKING:
    from ..pipeline.inline import InlinePipeline

CLOSED = "The loader was closed before this epoch ended."
_LAYOUT_TRIES = 32  # samples
_STATE_LOST = (
    "The workers have stopped, and new ones could not continue where they were. "
    "Call iter() to start a new epoch."
)


class EpochConfig(NamedTuple):
    """All that a loader chooses for an epoch."""

    sampler: BatchSampler
    source: SampleSource
    batch_format: BatchFormat
    options: Options
    progress: Progress  # where it starts; the iterator keeps it up to date
    inline: bool = False  # load in the calling thread, with no workers
    timeout: float = 0  # seconds to wait for a batch; 0 means no limit
    on_startup: Callable[[float], None] | None = None  # is told how long the workers took to start
    launch: Launch | None = None  # if the decoders are to start as PyTorch's workers do
    weights: WeightedChoice | None = (
        None  # by which the samples are drawn, and so their substitutes
    )


class EpochIterator(Iterator[Any]):
    """Yields the batches of one epoch. After a batch's error, it can go on with the next batch."""

    def __init__(
        self, config: EpochConfig, prefetcher: Prefetcher, counters: EpochCounters
    ) -> None:
        self.counters = counters
        self.failures = FailureLog(config.options, config.progress.epoch)
        self.prefetcher = prefetcher
        self._config, self._sampler, self._progress = config, config.sampler, config.progress
        self._epoch = config.progress.epoch
        self._first = self._load_position = config.progress.position  # of the next batch to load
        self._loaded: deque[tuple[LoadedBatch, int]] = deque()  # each with the position after it
        self._aborted = self._finished = self._timed_out = False
        reserved = 0 if config.options.cache_dir else int(config.options.cache or 0)
        source = config.source
        subject = Subject(source.dataset, source.local_paths, config.sampler.keys_used, reserved)
        self._planner = Planner(subject, counters)
        self._last_error: Exception | None = None  # to be raised after the last batch
        # Stateful workers start before the sampler is read, which might change the dataset.
        self._has_stateful_workers = config.source.traits.is_stateful and not config.inline
        if self._has_stateful_workers or (
            not config.inline and self._sampler.next_position(self._first)
        ):
            self._start_workers()

    def __len__(self) -> int:
        return self._sampler.batches_left(self._first)

    @property
    def position(self) -> int | None:
        """The position after the batch that was yielded last, or None once the epoch has ended."""
        return None if self._finished else self._progress.position

    def __next__(self) -> Any:
        with self.prefetcher.lock():
            try:
                batch = self._next_batch()
            except BaseException as error:
                if not self._keeps_workers():
                    self.prefetcher.close()  # it may have been interrupted at any point
                if isinstance(error, Exception):
                    self._raise_if_aborted()  # then close() is the real cause
                raise
            if batch is None:
                raise StopIteration
            if batch.error is None:
                return batch.data
            if not self._has_stateful_workers:
                self._release()  # a traceback keeps this iterator alive, but must not keep workers
        try:
            raise batch.error
        finally:
            del batch  # or the error and its traceback would refer to each other

    def abort(self) -> None:
        """End the epoch early. Another thread or a signal handler may call this."""
        self._aborted = True
        self._release()
        self.failures.warn_once()

    def _keeps_workers(self) -> bool:
        """Return whether workers that cannot be replaced are only being waited for."""
        pipeline, timed_out, self._timed_out = self.prefetcher.pipeline, self._timed_out, False
        if not (self._has_stateful_workers and isinstance(pipeline, Pipeline)):
            return False
        was_waiting, pipeline.is_waiting = pipeline.is_waiting, False
        return timed_out or was_waiting

    def _next_batch(self) -> LoadedBatch | None:
        while not self._finished:
            while self._must_load() and (end := self._sampler.next_position(self._load_position)):
                batch, self._load_position = self._load(), end
                if batch.error is not None:
                    if not self._loaded:
                        self._progress.position = end
                    return batch
                self._loaded.append((batch, end))
            taken = self._take()
            if not self._loaded and self._sampler.is_known_to_end(self._load_position):
                self._finish()
            if taken is not None:
                return taken
        error, self._last_error = self._last_error, None
        return LoadedBatch(error=error) if error else None

    def _must_load(self) -> bool:
        """Return whether another batch must be loaded before one can be yielded.

        With several ranks, a batch whose samples all failed is yielded with no rows. Its shapes
        come from the layout, so it waits in `_loaded` until some later sample has loaded.
        """
        if not self._loaded:
            return True
        return self._sampler.world_size > 1 and not self._config.batch_format.layout

    def _load(self) -> LoadedBatch:
        self._raise_if_aborted()
        if self._has_stateful_workers and not self.prefetcher.pipeline:
            raise WorkerError(_STATE_LOST)
        asked, config = time.perf_counter(), self._config
        pipeline = self._seek(config, self._epoch, self._load_position)
        try:
            batch = self._sampler.note_result(self._wait_for_batch(pipeline))
        except WorkersInterrupted:
            self.prefetcher.close()
            return self._load()
        self.prefetcher.submit()
        # Persistent workers have the format of an earlier epoch, and new ones will get this one.
        config.batch_format.layout = pipeline.batch_format.layout or config.batch_format.layout
        if batch.failed:
            if not self.failures.errors:  # a `break` must not hide the failures
                interrupts.Finalizer(self, self.failures.warn_once, at_exit=True)
            if error := self.failures.record(batch.failed, config.source, self._sampler.samples):
                batch = LoadedBatch(error=error)
        self.counters.add_batch(asked, batch.samples)
        if config.on_startup:
            config.on_startup(pipeline.startup_seconds)
        self._raise_if_aborted()  # close() may have emptied the slot
        return batch

    def _seek(self, config: EpochConfig, epoch: int, position: int) -> Pipeline | InlinePipeline:
        pipeline = self.prefetcher.seek(config, epoch, position)
        pipeline.report_to(self.counters, self._planner)
        return pipeline

    def _wait_for_batch(self, pipeline: Pipeline | InlinePipeline) -> LoadedBatch:
        timeout, since, has_swept = self._config.timeout, time.monotonic(), False
        while (seconds := since + (timeout or math.inf) - time.monotonic()) > 0:
            self.prefetcher.submit(at_least=1)
            if (batch := pipeline.get(seconds)) is not None:
                return batch
            if not has_swept and self._planner.may_sweep and isinstance(pipeline, Pipeline):
                check = functools.partial(self._check_while_sweeping, pipeline)
                if has_swept := self._planner.sweep(pipeline.paused, check):
                    since = time.monotonic()
            if self._has_stateful_workers:  # in PyTorch, any worker's batch restarts the clock
                since = max(since, pipeline.last_arrival)
        self._timed_out = True
        raise WorkerError(f"DataLoader timed out after {timeout} seconds")

    def _check_while_sweeping(self, pipeline: Pipeline) -> None:
        self._raise_if_aborted()
        pipeline.poll()

    def _take(self) -> LoadedBatch | None:
        """Return the oldest loaded batch, or None if there is none or it is to be left out."""
        if not self._loaded:
            return None
        batch, end = self._loaded[0]
        if not batch.samples and self._sampler.world_size > 1:
            if not self._config.batch_format.layout:
                self._find_layout()
            batch = self._config.batch_format.assemble([], {}, copy=False)
        self._loaded.popleft()
        self._progress.position = end
        if not batch.samples and self._sampler.world_size == 1:
            return None
        options = self._config.options
        return _with_indices(batch, options) if options.with_indices else batch

    def _find_layout(self) -> None:
        """Load other ranks' samples until one shows the layout. Those ranks report any failures."""
        errors = list(self.failures.errors)
        if sampler := self._sampler.for_layout():
            config = self._config._replace(sampler=sampler)
            for request in itertools.islice(sampler.requests(self._epoch), _LAYOUT_TRIES):
                self._raise_if_aborted()
                pipeline = self._seek(config, request.epoch, request.position)
                failed = self._wait_for_batch(pipeline).failed
                if layout := pipeline.batch_format.layout:
                    config.batch_format.layout = layout
                    return
                errors += [
                    f.failure.as_error(f.sample, config.source.path(f.sample)) for f in failed
                ]
        raise DatasetError(f"No sample of this rank could be loaded. {errors[0]}")

    def _start_workers(self) -> None:
        asked = time.perf_counter()
        with self.prefetcher.lock():
            were_running = self.prefetcher.is_running()
            try:
                self._seek(self._config, self._epoch, self._load_position)
                error = self._sampler.note_start()
                self.prefetcher.submit()
            except BaseException:
                self.prefetcher.close()
                raise
            if error and not were_running:  # persistent ones outlive it, as in PyTorch
                self.prefetcher.close()
        if error:
            try:
                raise error
            finally:
                del error  # or it and its traceback would refer to each other
        self.counters.add_batch(asked, samples=0)

    def _finish(self) -> None:
        self._finished = True
        self._progress.epoch, self._progress.position = self._epoch + 1, 0
        if self.failures.errors:
            self._last_error = self.failures.check_total(self._sampler.samples)
        self._release()
        self.failures.warn_once()

    def _release(self) -> None:
        if not self._config.options.persistent_workers:
            self.prefetcher.close()

    def _raise_if_aborted(self) -> None:
        if self._aborted:
            raise ShmLoaderError(CLOSED) from None


def _with_indices(batch: LoadedBatch, options: Options) -> LoadedBatch:
    indices = np.full(options.batch_size if options.pad_last else batch.samples, -1, np.int64)
    indices[: batch.samples] = batch.indices
    return batch._replace(data=(indices, batch.data))


class Prefetcher:
    """Owns a pipeline, and keeps it supplied with the sampler's next requests.

    It starts a pipeline when one is needed. With persistent workers, all iterators of a loader
    share one Prefetcher, and take turns.
    """

    def __init__(self, cache: CacheOwner) -> None:
        self.pipeline: Pipeline | InlinePipeline | None = None
        self._cache = cache
        self._sampler: BatchSampler | None = None
        self._upcoming: Iterator[BatchRequest] = iter(())
        self._pid, self._lock = os.getpid(), threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Prefetcher, (self._cache,)  # a copy of a loader gets workers of its own

    def lock(self) -> threading.RLock:
        if self._pid != os.getpid():  # a fork gets workers of its own too
            self.pipeline, self._pid, self._lock = None, os.getpid(), threading.RLock()
        return self._lock

    def is_running(self) -> bool:
        """Return whether there are workers. Those that have stopped by themselves are closed."""
        with self.lock():
            if isinstance(self.pipeline, Pipeline) and self.pipeline.has_ended:
                self.close()
            return self.pipeline is not None

    def seek(self, config: EpochConfig, epoch: int, position: int) -> Pipeline | InlinePipeline:
        """Return a pipeline whose next batch is the one at `position` in `epoch`.

        This starts the workers if there are none, or if the running ones do not fit `config`.
        """
        sampler, source, options = config.sampler, config.source, config.options
        pipeline = self.pipeline
        if not pipeline or not pipeline.can_serve(source, options):
            self.close()
            cache = self._cache.cache_for(source, options)
            weights = config.weights if options.on_error == "replace" else None
            if config.inline:
                from ..pipeline.inline import InlinePipeline  # it imports the code that decodes

                job = Job(source, config.batch_format, options, cache, weights, source.size)
                pipeline = self.pipeline = InlinePipeline(job)
            else:
                job = Job.of(source, config.batch_format, options, cache, config.launch, weights)
                with interrupts.postponed():
                    pipeline = self.pipeline = Pipeline(job, config.launch)
                pipeline.start_decoders()
        oldest = pipeline.pending[0] if pipeline.pending else None
        is_there = oldest is not None and (oldest.epoch, oldest.position) == (epoch, position)
        if sampler != self._sampler or not (is_there or config.inline):
            pipeline.cancel()
            # A user's code may depend on a shared value that the loop sets between two epochs,
            # and a cache promises to notice a file that changes then.
            looks_ahead = options.persistent_workers and not (
                source.traits.runs_user_code or options.has_cache
            )
            later = sampler.requests_after(epoch) if looks_ahead else ()
            self._sampler = sampler
            self._upcoming = itertools.chain(sampler.requests(epoch, position), later)
        return pipeline

    def submit(self, at_least: int = 0) -> None:
        """Submit requests until the pipeline has as many as it can use."""
        if (pipeline := self.pipeline) and (sampler := self._sampler):
            if (depth := sampler.depth) is None:
                depth = pipeline.prefetch_depth(sampler.lookahead)
            missing = max(at_least, depth) - len(pipeline.pending)
            pipeline.submit(*itertools.islice(self._upcoming, max(0, missing)))

    def close(self) -> None:
        with interrupts.postponed():
            pipeline, self.pipeline, self._sampler = self.pipeline, None, None
            if pipeline:
                pipeline.close()
