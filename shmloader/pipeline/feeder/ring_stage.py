"""The reading half of the feeder, for a source whose files go into the read ring."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

from ... import system
from ...datasets.readers import ByteReader
from ...errors import Failure
from ...memory.ring import RingSize
from .. import sizing
from ..ipc import messages
from ..job import Job
from .read_ahead import ReadAhead
from .read_ring import SLOT_BYTES, ReadRing
from .read_stage import ReadStage
from .readers import Result, store
from .scheduler import Scheduler, Task
from .tuning import FileSizes

_COPIED_IF_SLOW = 1 << 20  # bytes
_LONGEST_QUICK_RUN = 64  # files; they are read one by one, and the decoders may wait for them all


class RingStage(ReadStage):
    """Reads each task's bytes, and finds room for them."""

    def __init__(
        self,
        job: Job,
        scheduler: Scheduler,
        reader: ByteReader,
        announce: Callable[[messages.ReadRing], None],
    ) -> None:
        """`announce` sends the ring to the decoders, and keeps its descriptor open."""
        self._ring = _open_ring(job, announce)
        self._file_sizes, self._table = FileSizes(), job.source.file_table
        self._ahead = ReadAhead(self._table) if job.options.shuffle == "blocks" else None
        whole_pieces = self._ahead and job.source.storage is not None
        self._piece = sizing.piece(job.source.mean_bytes) if whole_pieces else None
        super().__init__(job, scheduler, reader, job.n_readers)

    def request(self, message: messages.Request, unread: list[Task]) -> None:
        """Note a new batch's unread tasks. With shuffle="blocks", queue them in storage order."""
        if self._ahead:
            turns = messages.integers(message.turns)
            self._ahead.add(unread, message.epoch, turns, message.settled)

    def cancel(self) -> None:
        if self._ahead:
            self._ahead.cancel()

    def pass_on_what_is_read(self) -> None:
        """Pass finished reads to the scheduler, including held ones that are now due."""
        scheduler, ahead = self._scheduler, self._ahead
        for run in self._collect(in_pieces=bool(self._piece)):
            self._note_lengths(run.lengths)
            if not ahead:
                self._pass_on(run.tasks, run.results)
                continue
            for task, result in zip(run.tasks, run.results, strict=True):
                ahead.hold(task, result)
        while ahead and (due := scheduler.next_unread) and ahead.has(due):
            if not scheduler.take_reads(1):
                break
            self._pass_on([due], [ahead.release(due)])

    def _next_runs(self, most: int, longest: int, is_urgent: bool) -> list[list[Task]]:
        """Quick reads wait until a long run has read slots, unless `is_urgent`."""
        if self._is_slow:
            length = self._run_sizer.run_length(longest)
        else:
            # A wake-up costs more than a quick read. But a long extent becomes free late.
            length = min(2 * longest, _LONGEST_QUICK_RUN, max(longest, self.size.slots // 4))
            length = sizing.even_run(length, self._job.batch_format.rows)
        runs: list[list[Task]] = []
        while len(runs) < most and (run := self._next_run(length, longest, is_urgent)):
            runs.append(run)
        return runs

    def _next_run(self, length: int, longest: int, is_urgent: bool) -> list[Task]:
        """Return the next tasks for one reader, or an empty list if there are none."""
        scheduler = self._scheduler
        if self._ahead:
            due = scheduler.next_unread
            return self._ahead.take_reads(self._piece or length, due) if due else []
        if self._is_slow and scheduler.has_batch_ring:
            location = self._table.location if self._table else lambda index: (0, index)
            run = scheduler.take_reads(length, location)
        elif scheduler.can_fill_a_read(length):
            run = scheduler.take_reads(length)
        elif is_urgent and scheduler.can_fill_a_read(longest):
            run = scheduler.take_reads(longest)
        else:
            return []
        # A slow read has few files, whose size is hard to foresee. Small ones are cheap to copy, so
        # each gets an extent after its read. The first file does too.
        least = _COPIED_IF_SLOW if self._is_slow else 0
        if run and self.size.slot_bytes > least:
            extent = self._ring.claim(len(run) * self.size.slot_bytes, users=len(run))
            for task in run:
                task.extent = extent
        return run

    def _note_lengths(self, lengths: list[int]) -> None:
        """Follow any change in the size of the files."""
        if lengths:
            self._file_sizes.record(lengths)
            if self._file_sizes.bytes_each != self.size.slot_bytes:
                self._fit_size()

    def _fit_size(self) -> None:
        job, bytes_each = self._job, self._file_sizes.bytes_each
        if not bytes_each:  # no file has been read yet
            return
        if job.options.read_slots:
            size = RingSize(job.options.read_slots, bytes_each)
            if not self.size.slots:
                sizing.check_fits("read", size, "read_slots")
        else:
            files = sizing.held_files(job.n_decoders, job.n_readers, self.readers.count, bytes_each)
            size = RingSize(max(1, min(files, self._ring.nbytes // bytes_each)), bytes_each)
        self.size, self._scheduler.read_slots = size, size.slots
        self._ring.planned_bytes = size.nbytes

    def _pass_on(self, tasks: list[Task], results: list[Result]) -> None:
        """Report a run's results to the scheduler."""
        read = []
        for task, result in zip(tasks, results, strict=True):
            if isinstance(result, Failure):
                self._scheduler.read_failed(task, result)
                continue
            if isinstance(result, memoryview):
                self._store_alone(task, result)
            read.append(task)
        if read:
            self._scheduler.was_read(read)

    def _store_alone(self, task: Task, data: memoryview) -> None:
        """Give a file an extent of its own. If the ring is full, the decoder reads it again."""
        if task.extent:
            task.extent.leave()
        task.extent = self._ring.claim(len(data), users=1)
        store(task, data)


def _open_ring(job: Job, announce: Callable[[messages.ReadRing], None]) -> ReadRing:
    slots = max(1, sizing.read_ring_bytes(job.options, job.n_decoders) // SLOT_BYTES)
    size = RingSize(slots, SLOT_BYTES)
    fd = sizing.allocate_ring("read", size, "read_slots", reserved=0)
    announce(message := messages.ReadRing(fd, size.slots, size.slot_bytes))
    memory = job.resources.map(message._replace(fd=os.dup(fd)))
    return ReadRing(memory, functools.partial(system.reserve, fd))
