"""The reading half of the feeder."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable

from ... import system
from ...datasets.readers import ByteReader
from ...errors import Failure, ShmLoaderError
from ...memory.ring import RingSize
from .. import sizing
from ..fetcher import reader_for
from ..ipc import messages
from ..job import Job
from .read_ahead import ReadAhead
from .read_ring import SLOT_BYTES, ReadRing
from .readers import Readers, Result, store
from .scheduler import Scheduler, Task
from .tuning import ConcurrencyTuner, FileSizes, RunSizer

_SLOW = 0.0005  # seconds; a quicker read has not waited long for storage
_COPIED_IF_SLOW = 1 << 20  # bytes
_LONGEST_QUICK_RUN = 64  # files; they are read one by one, and the decoders may wait for them all


class ReadStage:
    """Gives reads to the readers, tunes their number, and finds room for the files."""

    def __init__(
        self,
        job: Job,
        scheduler: Scheduler,
        announce: Callable[[messages.ReadRing], None],
        warn: Callable[[str], None],
    ) -> None:
        """`announce` sends the ring to the decoders, and keeps its descriptor open."""
        self.size = RingSize(0, 0)  # the files that may be held, and the bytes that each needs
        self.bytes_read = 0
        self._job = job
        self._scheduler = scheduler
        self._warn: Callable[[str], None] | None = warn  # it is used once
        self._ring: ReadRing | None = None  # files that are only prefetched need none
        self._added_bytes = 0
        reader = reader_for(job)
        if isinstance(reader, ByteReader):
            self._ring, self._added_bytes = _open_ring(job, announce), reader.added_bytes
        self._file_sizes, self._run_sizer = FileSizes(), RunSizer(0.002)
        self._table = job.source.file_table
        self._ahead = ReadAhead(self._table) if job.options.shuffle == "blocks" else None
        whole_pieces = self._ahead and job.source.storage is not None
        self._piece = sizing.piece(job.source.mean_bytes) if whole_pieces else None
        most = sizing.most_readers(job.options, job.n_readers)
        self._tuner = ConcurrencyTuner(job.n_readers, most, time.monotonic())
        self.readers = Readers(job, reader)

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
        for run in self.readers.collect():
            self._run_sizer.record(len(run.tasks), run.seconds)
            # A piece of an archive is one request, however many samples it holds.
            requests = 1 if self._piece else len(run.tasks)
            self._tuner.record(run.submitted, requests, run.ended - run.submitted)
            self._note_lengths(run.results)
            if not ahead:
                self._pass_on(run.tasks, run.results)
                continue
            for task, result in zip(run.tasks, run.results, strict=True):
                ahead.hold(task, result)
        while ahead and (due := scheduler.next_unread) and ahead.has(due):
            if not scheduler.take_reads(1):
                break
            self._pass_on([due], [ahead.release(due)])

    def hand_out(self, longest: int, *, is_urgent: bool) -> None:
        """Give each idle reader a run of tasks. `longest` is the length of a decoder's run.

        Quick reads wait until a long run has read slots. If `is_urgent`, a decoder's run will do.
        """
        if self._is_slow:
            length = self._run_sizer.run_length(longest)
        else:
            # A wake-up costs more than a quick read. But a long extent becomes free late.
            length = min(2 * longest, _LONGEST_QUICK_RUN, max(longest, self.size.slots // 4))
            length = sizing.even_run(length, self._job.batch_format.rows)
        idle = self.readers.idle
        runs: list[list[Task]] = []
        while len(runs) < idle and (run := self._next_run(length, longest, is_urgent)):
            runs.append(run)
        if runs:
            self.readers.submit(runs)

    def adapt(self, *, decoders_starve: bool) -> None:
        """Add readers while the decoders wait for slow reads, and reduce them when idle."""
        busy, tuner = self.readers.busy, self._tuner
        wanted = decoders_starve and busy > 0 and self._is_slow
        count = tuner.observe(time.monotonic(), wanted=wanted, needed=2 * busy)
        if count != self.readers.count:
            try:
                self.readers.resize(count)
            except ShmLoaderError:  # out of threads, so keep the current readers
                tuner.most = self.readers.count
            if self.size.slots:
                self._limit_files(self.size.slot_bytes)

    @property
    def _is_slow(self) -> bool:
        return self._run_sizer.seconds_each > _SLOW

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
        if run and self._ring and self.size.slot_bytes > least:
            extent = self._ring.claim(len(run) * self.size.slot_bytes, users=len(run))
            for task in run:
                task.extent = extent
        return run

    def _note_lengths(self, results: list[Result]) -> None:
        """Count the bytes of a finished run, and follow any change in the size of the files."""
        read = (result for result in results if not isinstance(result, Failure))
        lengths = [result if isinstance(result, int) else len(result) for result in read]
        self.bytes_read += sum(lengths) - len(lengths) * self._added_bytes
        if not self._ring:
            if not self.size.slots:
                self._limit_files(0)
        elif lengths:
            self._file_sizes.record(lengths)
            if self._file_sizes.bytes_each != self.size.slot_bytes:
                self._limit_files(self._file_sizes.bytes_each)

    def _limit_files(self, bytes_each: int) -> None:
        job = self._job
        if job.options.read_slots:
            size = RingSize(job.options.read_slots, bytes_each)
            if not self.size.slots:
                sizing.check_fits("read", size, "read_slots")
        else:
            files = sizing.held_files(job.n_decoders, job.n_readers, self.readers.count, bytes_each)
            if self._ring:
                files = max(1, min(files, self._ring.nbytes // bytes_each))
            size = RingSize(files, bytes_each)
        self.size, self._scheduler.read_slots = size, size.slots
        if self._ring:
            self._ring.planned_bytes = size.nbytes

    def _pass_on(self, tasks: list[Task], results: list[Result]) -> None:
        """Report a run's results to the scheduler."""
        read = []
        for task, result in zip(tasks, results, strict=True):
            if isinstance(result, memoryview):
                self._store_alone(task, result)
            elif isinstance(result, Failure):
                if self._ring:
                    self._scheduler.read_failed(task, result)
                    continue
                if self._warn:  # the dataset reads a prefetched file itself, and may succeed
                    self._warn(
                        f"Cannot prefetch the file from path_of({task.index}): {result.reason}"
                    )
                    self._warn = None
            read.append(task)
        if read:
            self._scheduler.was_read(read)

    def _store_alone(self, task: Task, data: memoryview) -> None:
        """Give a file an extent of its own. If the ring is full, the decoder reads it again."""
        assert self._ring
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
