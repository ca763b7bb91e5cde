"""What both kinds of reading share: the readers, their number, and the measure of their speed."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod

from ...datasets.readers import ByteReader, Reader
from ...diagnostics.usage import SlowReads
from ...errors import ShmLoaderError
from ...memory.ring import RingSize
from .. import sizing
from ..ipc import messages
from ..job import Job
from .readers import Readers, ReadRun
from .scheduler import Scheduler, Task
from .tuning import ConcurrencyTuner, RunSizer, WaitMeter

_SLOW = 0.0005  # seconds; a quicker read has not waited long for storage


class ReadStage(ABC):
    """The reading half of the feeder. It is a `RingStage` or a `PrefetchStage`."""

    def __init__(self, job: Job, scheduler: Scheduler, reader: Reader, n_readers: int) -> None:
        """`n_readers` is the number to start with."""
        self.size = RingSize(0, 0)  # the files that may be held, and the bytes that each needs
        self.bytes_read = 0
        self._job, self._scheduler = job, scheduler
        self._added_bytes = reader.added_bytes if isinstance(reader, ByteReader) else 0
        self._run_sizer, self._waits = RunSizer(0.002), WaitMeter()
        most = sizing.most_readers(
            job.options, n_readers, loads_batches=job.source.traits.loads_batches
        )
        self._tuner = ConcurrencyTuner(n_readers, most, time.monotonic())
        self.readers = Readers(job, reader)

    def request(self, message: messages.Request, unread: list[Task]) -> None:  # noqa: B027
        """Note a new batch's unread tasks."""

    def add_paths(self, message: messages.Paths) -> None:  # noqa: B027
        """Note the files that a batch will probably open."""

    def cancel(self) -> None:  # noqa: B027
        """Note that all batches have been cancelled."""

    @abstractmethod
    def pass_on_what_is_read(self) -> None:
        """Pass finished reads to the scheduler."""

    def hand_out(self, longest: int, *, is_urgent: bool) -> None:
        """Give each idle reader a run. `longest` is the length of a decoder's run.

        `is_urgent` says that a decoder could take more work.
        """
        if runs := self._next_runs(self.readers.idle, longest, is_urgent):
            self.readers.submit(runs)

    def adapt(self, *, decoders_starve: bool) -> SlowReads | None:
        """Add readers while the decoders wait for slow reads, and reduce them when idle.

        Returns the figures of any period that has just ended, if they mostly waited in it.
        """
        if not self.readers.count:
            return None
        busy, now = self.readers.busy, time.monotonic()
        wanted = decoders_starve and busy > 0 and self._is_slow
        count = self._tuner.observe(now, wanted=wanted and self._has_work_for_more, needed=2 * busy)
        if count != self.readers.count:
            self._resize(count)
        return self._waits.observe(now, is_waiting=wanted)

    @property
    def _is_slow(self) -> bool:
        return self._run_sizer.seconds_each > _SLOW

    @property
    def _has_work_for_more(self) -> bool:
        """Whether an added reader would get a read. It does if the read slots grow with it."""
        return True

    @abstractmethod
    def _next_runs(self, most: int, longest: int, is_urgent: bool) -> list[list[Task]]:
        """Return up to `most` runs. The other arguments are those of `hand_out`."""

    @abstractmethod
    def _fit_size(self) -> None:
        """Choose `size` for the present number of readers."""

    def _resize(self, count: int) -> None:
        try:
            self.readers.resize(count)
        except ShmLoaderError:  # out of threads, so keep the current readers
            self._tuner.most = self.readers.count
        self._fit_size()

    def _collect(self, *, in_pieces: bool = False) -> list[ReadRun]:
        """Count and return the finished runs. A piece of an archive is one request."""
        runs = self.readers.collect()
        for run in runs:
            self._run_sizer.record(len(run.tasks), run.seconds)
            requests = 1 if in_pieces else len(run.tasks)
            self._tuner.record(run.submitted, requests, run.ended - run.submitted)
            lengths = run.lengths
            length = sum(lengths) - len(lengths) * self._added_bytes
            self.bytes_read += length
            self._waits.record(len(lengths), length)
        return runs
