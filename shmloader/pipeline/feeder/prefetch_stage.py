"""The reading half of the feeder, for a dataset that opens its files itself."""

from __future__ import annotations

import os
import pickle
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from ...datasets.readers import PrefetchReader
from ...errors import Failure
from ...memory.ring import RingSize
from .. import sizing
from ..ipc import messages
from ..job import Job
from .read_stage import ReadStage
from .readers import Prefetch
from .scheduler import Batch, Scheduler, Task

_LONGEST_RUN = 16  # samples


class PrefetchStage(ReadStage):
    """Has the readers bring files into the page cache. All readers share a batch's files.

    With `path_of`, a task goes to a decoder only after its files. Paths that the training process
    has learnt may be wrong, so no decoder waits for those. Until any come, there is no reader.
    """

    def __init__(self, job: Job, scheduler: Scheduler, warn: Callable[[str], None]) -> None:
        first = job.n_readers or sizing.prefetching_readers(job.options, job.n_decoders)
        # A learnt path is its own key.
        super().__init__(job, scheduler, job.source.reader or PrefetchReader(os.fspath), first)
        self._warn: Callable[[str], None] | None = warn if job.source.reader else None  # only once
        self._queue: deque[Prefetch] = deque()
        self._missing: dict[Task, int] = {}  # how many reads each task still waits for
        self._fit_size()

    def add_paths(self, message: messages.Paths) -> None:
        if batch := self._scheduler.batch(message.batch_id):
            self._enqueue(batch, None, message.joined.split(b"\0"))
            if not self.readers.count:
                self._resize(self._tuner.count)

    def pass_on_what_is_read(self) -> None:
        for run in self._collect():
            for read, result in zip(run.tasks, run.results, strict=True):
                assert isinstance(read, Prefetch)
                if isinstance(result, Failure) and self._warn:  # the dataset itself may succeed
                    self._warn(
                        f"Cannot prefetch the file from path_of({read.key}): {result.reason}"
                    )
                    self._warn = None
                self._finish(read)

    def _next_runs(self, most: int, longest: int, is_urgent: bool) -> list[list[Task]]:
        length, queue = self._run_sizer.run_length(_LONGEST_RUN), self._queue
        runs: list[list[Task]] = []
        while len(runs) < most and (queue or self._take_tasks(length)):
            run: list[Task] = []
            while queue and len(run) < length:
                read = queue.popleft()
                if read.batch.cancelled or not read.batch.unfinished:
                    self._finish(read)
                else:
                    run.append(read)
            runs += [run] if run else []
        return runs

    @property
    def _has_work_for_more(self) -> bool:
        return not self.readers.idle

    def _take_tasks(self, most: int) -> bool:
        """Queue the reads of the next tasks, and return whether there were any tasks."""
        tasks = self._scheduler.take_reads(most)
        for task in tasks:
            keys = list(pickle.loads(task.batch.keys)[0]) if task.batch.keys else [task.index]
            self._missing[task] = len(keys)
            self._enqueue(task.batch, task, keys)
            if not keys:
                self._pass_on(task)
        return bool(tasks)

    def _enqueue(self, batch: Batch, task: Task | None, keys: Iterable[Any]) -> None:
        index = task.index if task else batch.first_index
        reads = [Prefetch(-1, batch, 0, index, key=key, task=task) for key in keys]
        batch.unfetched += 0 if task else len(reads)
        self._queue += reads

    def _finish(self, read: Prefetch) -> None:
        if not read.task:
            read.batch.unfetched -= 1
            return
        self._missing[read.task] -= 1
        if not self._missing[read.task]:
            self._pass_on(read.task)

    def _pass_on(self, task: Task) -> None:
        del self._missing[task]
        self._scheduler.was_read([task])

    def _fit_size(self) -> None:
        """The size decides how far the sampler is read ahead, so learnt paths leave it at 0."""
        if self._job.source.reader:
            slots = self._job.options.read_slots or sizing.prefetched_files(self._tuner.count)
            self.size, self._scheduler.read_slots = RingSize(slots, 0), slots
