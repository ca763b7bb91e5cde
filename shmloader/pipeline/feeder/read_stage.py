"""The reading half of the feeder."""

from __future__ import annotations

import operator
import os
import time
from collections.abc import Callable
from contextlib import suppress

from ... import system
from ...datasets.caching.lookup import caching_for
from ...errors import Failure, ShmLoaderError
from ...memory.ring import Ring, RingSize, closed_on_error
from .. import sizing
from ..ipc.messages import NO_SLOT, ReadRing, Request
from ..job import Job
from .read_ahead import ReadAhead
from .readers import Readers, ReadRun, Result
from .scheduler import NOT_STORED, Scheduler, Task
from .tuner import ConcurrencyTuner

_SLOW = 0.0005  # seconds; a quicker read has not waited long for storage
_CACHED = 0.00015  # seconds; a quicker read is little more than a copy from the page cache
# The files of a run are read one by one, and the decoders may wait for all of them.
_LONGEST_QUICK_RUN, _LONGEST_CACHED_RUN = 32, 64
# A file that finds no room in the ring goes to the decoder through the socket, up to the size of
# this many slots as they were before any fitting. The decoder reads a larger file again itself.
_SPILL = 8
_LENGTH = operator.attrgetter("length")


class ReadStage:
    """Gives reads to the readers, tunes their number, and allocates and grows the read ring."""

    def __init__(
        self,
        job: Job,
        scheduler: Scheduler,
        announce: Callable[[ReadRing], None],
        warn: Callable[[str], None],
    ) -> None:
        options = job.options
        self.caching = caching_for(job.source, job.cache)
        self.readers = Readers(job, self.caching)
        self.ring = RingSize(0, 0)
        self.is_fitted = False  # whether its slots have the size for long runs, and not for a file
        self.bytes_read = 0
        self._job = job
        self._scheduler = scheduler
        self._announce = announce
        self._warn: Callable[[str], None] | None = warn
        self._run_sizer = sizing.RunSizer(0.002)
        self._table = table = job.source.file_table
        self._ahead = ReadAhead(table) if options.shuffle == "blocks" else None
        whole_pieces = self._ahead and job.source.storage is not None
        self._piece = sizing.piece(job.source.mean_bytes) if whole_pieces else None
        most = sizing.most_readers(options, job.n_readers)
        self._tuner = ConcurrencyTuner(job.n_readers, most, time.monotonic())
        self._least_slots = 0  # that the ring is to have, without those for added readers
        self._largest_slot = self._reads_in_batch = 0
        self._slot_sizer = sizing.SlotSizer()
        self._mapped: list[Ring] = []
        self._retired: list[Ring] = []

    def request(self, message: Request, unread: list[Task]) -> None:
        """Note a new batch's unread tasks. With shuffle="blocks", queue them in storage order."""
        self._reads_in_batch = len(unread)
        if self._ahead:
            turns = memoryview(message.unpack()[2]).cast("q")
            self._ahead.add(unread, message.epoch, turns, message.settled)

    def cancel(self) -> None:
        if self._ahead:
            self._ahead.cancel()

    def _collect(self) -> None:
        """Take the finished reads. Pass each on, or hold it if it was read ahead."""
        for run in self.readers.collect():
            self._run_sizer.record(len(run.tasks), run.seconds)
            # A piece of an archive is one request, however many samples it holds.
            requests = 1 if self._piece else len(run.tasks)
            self._tuner.record(run.submitted, requests, run.ended - run.submitted)
            for task, result in self._pass_on_stored(run):
                if not isinstance(result, Failure):
                    length = result if isinstance(result, int) else len(result)
                    self.bytes_read += length - self.caching.added_bytes
                if self._ahead:
                    self._ahead.hold(task, result)
                else:
                    self._pass_on(task, result)

    def _pass_on_stored(self, run: ReadRun) -> list[tuple[Task, Result]]:
        """Report the tasks whose files are in the ring as one run, and return the others."""
        tasks, others = run.tasks, []
        if run.stored < len(tasks):
            pairs = zip(tasks, run.results, strict=True)
            others = [(task, result) for task, result in pairs if task.offset == NOT_STORED]
            tasks = [task for task in tasks if task.offset != NOT_STORED]
        if tasks:
            length = sum(map(_LENGTH, tasks))
            self.bytes_read += length - len(tasks) * self.caching.added_bytes
            self._slot_sizer.record(len(tasks), length)
            self._scheduler.was_read(tasks)
        return others

    def pass_on_what_is_read(self) -> None:
        """Pass finished reads to the scheduler, including held ones that are now due."""
        self._collect()
        scheduler, ahead = self._scheduler, self._ahead
        while ahead and (due := scheduler.next_unread) and ahead.has(due):
            if not scheduler.take_reads(1):
                break
            self._pass_on(due, ahead.release(due))
        while self._retired and not scheduler.read_slots.retired_in_use:
            mapping = self._retired.pop().block.mapping
            system.release_pages(mapping, 0, len(mapping))

    def hand_out(self, longest: int, *, decoders_have_room: bool) -> None:
        """Give each idle reader a run of tasks. `longest` is the length of a decoder's run."""
        if self._is_slow:
            length = self._run_sizer.run_length(longest)
        else:
            length = sizing.even_run(self._quick_run(longest), self._job.batch_format.rows)
        idle = self.readers.idle
        runs: list[list[Task]] = []
        while len(runs) < idle and (run := self._next_run(length, decoders_have_room)):
            runs.append(run)
        if runs:
            self.readers.submit(runs)
        # Otherwise a decoder's next report, or a free batch slot, wakes the feeder soon enough.
        is_awaited = not self.is_fitted or self._scheduler.a_batch_slot_awaits_reads
        if len(runs) == idle or (decoders_have_room and (is_awaited or self._is_slow)):
            self.readers.request_wakeup()

    def resize_ring(self, longest: int) -> None:
        """Fit or complete the ring after a batch. `longest` is the run that the batch ring allows.

        While files are read in long runs, the slots are kept a little larger than the mean file.
        """
        job = self._job
        run = min(self._quick_run(longest), self._reads_in_batch)
        may_fit = not (self._is_slow or self._ahead or job.options.read_slots)
        slot_bytes = self.ring.slot_bytes
        try:
            if may_fit and (fitted := self._slot_sizer.fitted_slot(slot_bytes, run, job.samples)):
                size = sizing.fitted_read_ring(self._least_slots, job.n_decoders, fitted)
                self._use_ring(size, is_fitted=True)
            elif self.ring.slots < self._least_slots:
                self._extend_ring(self.readers.count)
        except ShmLoaderError:  # out of memory, so keep the present ring
            self._least_slots = min(self._least_slots, self.ring.slots)

    def adapt(self, *, decoders_starve: bool) -> None:
        """Add readers while the decoders wait for slow reads, and reduce them when idle."""
        busy, tuner = self.readers.busy, self._tuner
        wanted = decoders_starve and busy > 0 and self._is_slow
        count = tuner.observe(time.monotonic(), wanted=wanted, needed=2 * busy)
        if count != self.readers.count:
            try:
                self._extend_ring(count)
                self.readers.resize(count)
            except ShmLoaderError:  # out of threads or memory, so keep the current readers
                tuner.most = self.readers.count

    @property
    def _is_slow(self) -> bool:
        return self._run_sizer.seconds_each > _SLOW

    def _quick_run(self, longest: int) -> int:
        """Return how many quick reads make a run, given the length of a decoder's run."""
        is_cached = self._run_sizer.seconds_each < _CACHED
        most = _LONGEST_CACHED_RUN if is_cached else _LONGEST_QUICK_RUN
        return min(2 * longest, most)  # a wake-up costs more than a quick read

    def _next_run(self, length: int, is_urgent: bool) -> list[Task]:
        """Return the next tasks for one reader, or an empty list if there are none."""
        scheduler = self._scheduler
        if self._ahead:
            due = scheduler.next_unread
            return self._ahead.take_reads(self._piece or length, due) if due else []
        if self._is_slow and scheduler.has_batch_ring:
            location = self._table.location if self._table else lambda index: (0, index)
            return scheduler.take_reads(length, location)
        if not (due := scheduler.next_unread):
            return scheduler.take_reads(length)
        if self.is_fitted:  # a short run may not fit its slots
            is_urgent = is_urgent and due.batch.slot != NO_SLOT
        is_due = is_urgent or scheduler.can_fill_a_read(length)
        return scheduler.take_reads(length) if is_due else []

    def _pass_on(self, task: Task, result: Result) -> None:
        """Put a result into the task's extent if it fits, and report it to the scheduler."""
        if not self._job.source.reads_separately:
            self._was_prefetched(task, result)
            return
        if isinstance(result, memoryview) and not self.ring.slots:
            self._make_ring(sizing.first_read_slot(len(result)))
        if isinstance(result, memoryview):
            result = self.readers.store(task, result)
        if isinstance(result, Failure):
            self._scheduler.read_failed(task, result)
            return
        length = result if isinstance(result, int) else len(result)
        self._slot_sizer.record(1, length)
        if task.offset != NOT_STORED:
            self._scheduler.was_read([task])
            return
        if isinstance(result, memoryview) and length <= _SPILL * self._largest_slot:
            task.spill = result  # it keeps its slot, which limits such tasks
        self._scheduler.was_read([task], keeps_slots=task.spill is not None)
        if larger := self._slot_sizer.larger_slot(length, self.ring.slot_bytes, self.is_fitted):
            with suppress(ShmLoaderError):  # out of memory, so keep the present ring
                self._make_ring(larger)

    def _was_prefetched(self, task: Task, result: Result) -> None:
        """Report a file that was prefetched with `path_of`.

        A failure is only a warning, because the dataset reads the file itself and may succeed.
        """
        if isinstance(result, Failure) and self._warn:
            self._warn(f"Cannot prefetch the file from path_of({task.index}): {result.reason}")
            self._warn = None
        if not self.ring.slots:
            self._make_ring(0)
        self._scheduler.was_read([task], keeps_slots=False)

    def _make_ring(self, slot_bytes: int) -> None:
        """Make the read ring, or replace it. Slots of no bytes only limit the look-ahead."""
        job = self._job
        size = sizing.read_ring(job.options, job.n_decoders, job.n_readers, job.samples, slot_bytes)
        self._use_ring(size, is_fitted=False)

    def _use_ring(self, size: RingSize, *, is_fitted: bool) -> None:
        job, is_first, least = self._job, not self.ring.slots, size.slots
        if is_first and size.slot_bytes and not job.options.read_slots:
            size = sizing.first_read_block(size, job.n_decoders, job.n_readers)
        mapped = self._allocate(size, share=1 if is_first else 4)
        if not is_first:
            self._scheduler.retire_read_slots()
        self._retired, self._mapped = self._retired + self._mapped, mapped
        self.ring, self._least_slots, self.is_fitted = size, least, is_fitted
        self._largest_slot = max(self._largest_slot, size.slot_bytes)
        self._scheduler.read_slots.add_block(size.slots)
        if self.readers.count > job.n_readers:
            self._extend_ring(self.readers.count)

    def _extend_ring(self, readers: int) -> None:
        """Grow the ring for this many readers, unless the user has set `read_slots`."""
        if self._job.options.read_slots or not self.ring.slots:
            return
        more = readers - self._job.n_readers
        wanted = self._least_slots + sizing.extra_read_slots(more, self.ring.slot_bytes)
        if (added := wanted - self.ring.slots) > 0:
            self._mapped += self._allocate(self.ring._replace(slots=added), 4)
            self.ring = self.ring._replace(slots=wanted)
            self._scheduler.read_slots.add_block(added)

    def _allocate(self, size: RingSize, share: int) -> list[Ring]:
        """Give slots to the readers and decoders, from at most 1/`share` of the free memory."""
        if not size.slot_bytes:
            return []
        fd = sizing.allocate_ring("read", size, system.available_memory() // share, "read_slots")
        message = ReadRing(fd, *size, len(self.readers.blocks))
        # Map it first, so that no decoder learns of a block whose number is then used again.
        with closed_on_error(fd):
            ring = self._job.resources.map(message._replace(fd=os.dup(fd)))
        self._announce(message)
        self.readers.blocks.append(ring)
        return [ring]
