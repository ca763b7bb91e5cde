"""The reading half of the feeder."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable
from contextlib import suppress

from ... import system
from ...datasets.caching.lookup import caching_for
from ...errors import Failure, ShmLoaderError
from ...memory.ring import Ring, RingSize
from .. import sizing
from ..ipc.messages import ReadRing, Request
from ..job import Job
from .read_ahead import ReadAhead
from .readers import Readers, Result
from .scheduler import Scheduler, Task
from .tuner import ConcurrencyTuner

_SLOW = 0.0005  # seconds; a quicker read has not waited on storage
# A file that is too large for its slot goes to the decoder through the socket, up to the size of
# this many slots. The decoder reads a larger file again itself.
_SPILL = 8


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
        self._first_slots = 0
        self._slot_sizer = sizing.SlotSizer()
        self._mapped: list[Ring] = []
        self._retired: list[Ring] = []

    def request(self, message: Request, unread: list[Task]) -> None:
        """With shuffle="blocks", queue a new batch's unread tasks in storage order."""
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
            for task, result in zip(run.tasks, run.results, strict=True):
                if not isinstance(result, Failure):
                    length = result if isinstance(result, int) else len(result)
                    self.bytes_read += length - self.caching.added_bytes
                if self._ahead:
                    self._ahead.hold(task, result)
                else:
                    self._pass_on(task, result)

    def pass_on_what_is_read(self) -> None:
        """Pass finished reads to the scheduler, including held ones that are now due."""
        self._collect()
        scheduler, ahead = self._scheduler, self._ahead
        while ahead and scheduler.readable and (due := scheduler.next_unread) and ahead.has(due):
            scheduler.take_reads(1)
            self._pass_on(due, ahead.release(due))
        while self._retired and not scheduler.retired_in_use:
            mapping = self._retired.pop().block.mapping
            system.release_pages(mapping, 0, len(mapping))

    def hand_out(self, longest: int, *, decoders_have_room: bool) -> None:
        """Give each idle reader a run of at most `longest` tasks."""
        runs = (self._next_run(longest) for _ in range(self.readers.idle))
        self.readers.submit(list(itertools.takewhile(bool, runs)))
        # Otherwise a decoder's next report wakes the feeder soon enough.
        if decoders_have_room or not self.readers.idle:
            self.readers.request_wakeup()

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

    def _next_run(self, longest: int) -> list[Task]:
        """Return the next tasks for one reader, or an empty list if there are none."""
        length = self._run_sizer.run_length(longest)
        if not self._ahead:
            slow = self._is_slow and self._scheduler.has_batch_ring
            location = self._table.location if self._table else lambda index: (0, index)
            return self._scheduler.take_reads(length, location if slow else None)
        due = self._scheduler.next_unread
        return self._ahead.take_reads(self._piece or length, due) if due else []

    def _pass_on(self, task: Task, result: Result) -> None:
        """Put a result into the task's slot if it fits, and report it to the scheduler."""
        if not self._job.source.reads_separately:
            self._was_prefetched(task, result)
            return
        if isinstance(result, memoryview) and not self.ring.slots:
            self._make_ring(sizing.first_read_slot(len(result)))
        result = self.readers.store(task, result)
        if isinstance(result, Failure):
            self._scheduler.read_failed(task, result)
            return
        length = result if isinstance(result, int) else len(result)
        room = len(self.readers.slots[task.read_slot])
        if length <= room:
            self._scheduler.was_read(task, length)
        elif isinstance(result, memoryview) and length <= _SPILL * room:
            task.spill = result
            self._scheduler.was_read(task, 0)  # it keeps its empty slot, which limits such tasks
        else:
            self._scheduler.was_read(task, None)
        if larger := self._slot_sizer.larger_slot(length, self.ring.slot_bytes):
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
        self._scheduler.was_read(task, None)

    def _make_ring(self, slot_bytes: int) -> None:
        """Make the read ring, or replace it. Slots of no bytes only limit the look-ahead."""
        job, is_first = self._job, not self.ring.slots
        size = sizing.read_ring(job.options, job.n_decoders, job.n_readers, slot_bytes)
        mapped = self._allocate(size, share=1 if is_first else 4)
        if not is_first:
            self._scheduler.retire_read_slots()
        self._retired, self._mapped = self._retired + self._mapped, mapped
        self.ring, self._first_slots = size, size.slots
        self._scheduler.set_read_slots(size.slots)
        self._extend_ring(self.readers.count)

    def _extend_ring(self, readers: int) -> None:
        """Grow the ring for this many readers, unless the user has set `read_slots`."""
        if self._job.options.read_slots or not self.ring.slots:
            return
        more = readers - self._job.n_readers
        wanted = self._first_slots + sizing.extra_read_slots(more, self.ring.slot_bytes)
        if wanted > self.ring.slots:
            self._mapped += self._allocate(self.ring._replace(slots=wanted - self.ring.slots), 4)
            self.ring = self.ring._replace(slots=wanted)
            self._scheduler.set_read_slots(wanted)

    def _allocate(self, size: RingSize, share: int) -> list[Ring]:
        """Give slots to the readers and decoders, from at most 1/`share` of the free memory."""
        if not size.slot_bytes:
            return []
        fd = sizing.allocate_ring("read", size, system.available_memory() // share, "read_slots")
        self._announce(message := ReadRing(fd, *size, len(self.readers.slots)))
        ring = self._job.resources.map(message._replace(fd=os.dup(fd)))
        self.readers.slots += ring.all_slots()
        return [ring]
