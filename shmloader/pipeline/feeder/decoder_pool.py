"""The decoders as the feeder sees them: their runs, and what happens when one dies."""

from __future__ import annotations

import functools
import os
import pickle
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from ... import system
from ...errors import Failure, WorkerError, describe_exit
from .. import sizing
from ..ipc import messages
from ..ipc.channel import Channel
from ..ipc.messages import (
    TASK,
    BatchRing,
    DecoderExited,
    FatalError,
    FoundLayout,
    KillDecoder,
    Message,
    ReadRing,
    Run,
    RunDone,
    StartDecoder,
    TaskData,
)
from ..ipc.poller import ChannelPoller
from ..ipc.status_table import WorkerStatusTable
from ..job import Job
from .scheduler import Scheduler, Task
from .tuner import ConcurrencyTuner

RUNS_PER_DECODER = 2  # one in hand and one queued, so that it never waits for the feeder

# The out-of-memory killer may strike twice by chance. Five times on one sample is that sample.
_MOST_CRASHES = 5
# Unless something is killing decoders at random: each recent proof of that earns another try.
_MOST_STRAY_KILLS, _RECENT = 45, 60.0
_MOST_IDLE_DEATHS = 100


@dataclass
class _Decoder:
    worker_id: int
    channel: Channel
    runs: deque[list[Task]] = field(default_factory=deque)
    kill_reason: tuple[Task, Failure] | None = None  # why this decoder is being killed

    def task(self, task_id: int) -> Task | None:
        return next((task for run in self.runs for task in run if task.task_id == task_id), None)


class DecoderPool:
    def __init__(
        self,
        job: Job,
        scheduler: Scheduler,
        status_table: WorkerStatusTable,
        poller: ChannelPoller,
        supervisor: Channel,
        on_layout: Callable[[FoundLayout], None],
    ) -> None:
        self._scheduler = scheduler
        self._status_table = status_table
        self._poller = poller
        self._supervisor = supervisor
        self._on_layout = on_layout
        self._has_own_processes = not job.options.in_threads
        self._run_sizer = sizing.RunSizer(0.015)
        self._rings: list[ReadRing | BatchRing] = []
        self._idle_deaths = self._restarts = 0
        self._stray_kills: deque[float] = deque(maxlen=_MOST_STRAY_KILLS)  # when each was proven
        self.count = self._cpus = job.n_decoders  # of the workers, those that get work
        self.disk_bytes = self.blocked = 0
        self._tuner = ConcurrencyTuner(job.n_decoders, job.most_decoders, time.monotonic())
        self._recent_cpu, self._recent_blocked = 1.0, 0.0
        poller.watch(supervisor, self._hear_supervisor)
        self._decoders: list[_Decoder] = []

    def start(self) -> None:
        """Fill the workers that are to get work."""
        for worker_id in range(len(self._decoders), self.count):
            self._decoders.append(self._start(worker_id))

    def close(self) -> None:
        for decoder in self._decoders:
            decoder.channel.hang_up()
            decoder.channel.close()
        for ring in self._rings:
            os.close(ring.fd)

    @property
    def idle(self) -> int:
        return [bool(decoder.runs) for decoder in self._decoders[: self.count]].count(False)

    @property
    def has_room(self) -> bool:
        return any(len(decoder.runs) < RUNS_PER_DECODER for decoder in self._decoders[: self.count])

    def take_restarts(self) -> int:
        restarts, self._restarts = self._restarts, 0
        return restarts

    def announce(self, ring: ReadRing | BatchRing) -> None:
        """Takes over its descriptor."""
        self._rings.append(ring)
        for decoder in self._decoders:
            self._poller.post(decoder.channel, ring)

    def hand_out(self, longest: int) -> None:
        fair_share = -(-self._scheduler.ready // self.count)
        length = self._run_sizer.run_length(min(longest, fair_share))
        for depth in range(RUNS_PER_DECODER):
            for decoder in self._decoders[: self.count]:
                if len(decoder.runs) == depth:
                    if not (run := self._scheduler.take_run(length)):
                        return
                    self._give(decoder, run)

    def adapt(self) -> None:
        """Add decoders while they wait on storage, until they would keep the CPUs busy."""
        if self._tuner.most == self._cpus:
            return
        # A wait for the GIL looks like one for storage, so under it only one CPU can be counted on.
        cpus = self._cpus if self._has_own_processes or not system.has_gil() else 1
        needed = 0.8 * cpus * (1 + self._recent_blocked / self._recent_cpu)
        wanted = needed > self.count and not self.idle
        self.count = self._tuner.observe(time.monotonic(), wanted=wanted, needed=needed)
        self.start()

    def _give(self, decoder: _Decoder, run: list[Task]) -> None:
        decoder.runs.append(run)
        for task in run:
            if data := task.spill or task.keys:
                self._poller.post(decoder.channel, TaskData(task.task_id, bytes(data)))
        self._poller.post(decoder.channel, Run(b"".join(map(_pack, run))))

    def in_progress(self) -> Iterator[tuple[Task, float]]:
        """The tasks that are being decoded, and when each began."""
        for decoder in self._decoders:
            if not decoder.kill_reason and (current := self._current(decoder)):
                yield current

    def give_up(self, task: Task, failure: Failure) -> None:
        """The task fails once its decoder is dead: until then it could still write its row."""
        decoder = next(decoder for decoder in self._decoders if decoder.task(task.task_id))
        decoder.kill_reason = task, failure
        self._poller.post(self._supervisor, KillDecoder(decoder.worker_id))

    def _current(self, decoder: _Decoder) -> tuple[Task, float] | None:
        noted = self._status_table.current(decoder.worker_id)
        return (task, noted[1]) if noted and (task := decoder.task(noted[0])) else None

    def _start(self, worker_id: int) -> _Decoder:
        ours, theirs = Channel.pair()
        self._status_table.clear(worker_id)
        self._poller.post(self._supervisor, StartDecoder(theirs.fileno(), worker_id))
        theirs.close()
        decoder = _Decoder(worker_id, ours)
        self._poller.watch(ours, functools.partial(self._hear_decoder, decoder))
        for ring in self._rings:
            self._poller.post(ours, ring)
        return decoder

    def _hear_decoder(self, decoder: _Decoder) -> None:
        try:
            received = decoder.channel.receive(wait=False)
        except EOFError:  # dead, or as good as: the supervisor makes sure and says why
            self._poller.forget(decoder.channel)
            self._poller.post(self._supervisor, KillDecoder(decoder.worker_id))
            return
        for message in received:
            self._handle(decoder, message)

    def _handle(self, decoder: _Decoder, message: Message) -> None:
        if isinstance(message, RunDone):
            run = decoder.runs.popleft()
            self._idle_deaths = 0
            self._stray_kills += [time.monotonic()] * run[0].crashes  # a struck task runs alone
            self._account(run, message)
            self._scheduler.was_decoded(run, messages.load_report(message.report))
        elif isinstance(message, FoundLayout):
            self._on_layout(message)
        elif isinstance(message, FatalError):
            raise pickle.loads(message.error)

    def _account(self, run: list[Task], done: RunDone) -> None:
        run[0].batch.fallbacks += done.fallbacks
        run[0].batch.cache_hits += done.cache_hits
        if self._has_own_processes:  # a thread's figure is its process's, which the feeder takes
            self.disk_bytes += done.disk_bytes
        self.blocked += done.blocked
        seconds = done.nanoseconds / 1e9
        self._run_sizer.record(len(run), seconds)
        self._tuner.record(time.monotonic() - seconds, len(run), seconds)
        self._recent_cpu = 0.9 * self._recent_cpu + done.cpu + 1
        self._recent_blocked = 0.9 * self._recent_blocked + done.blocked

    def _hear_supervisor(self) -> None:
        for message in self._supervisor.receive(wait=False):
            if isinstance(message, DecoderExited):
                self._replace(self._decoders[message.worker_id], message.exit_code)

    def _replace(self, decoder: _Decoder, exit_code: int) -> None:
        self._poller.forget(decoder.channel)
        with suppress(EOFError):  # it may have finished a run just before it died
            for message in decoder.channel.drain():
                self._handle(decoder, message)
        decoder.channel.close()
        culprit, failure = decoder.kill_reason or self._blame(decoder, exit_code)
        for run in decoder.runs:
            for task in run:
                self._scheduler.was_lost(task, failure if task is culprit else None)
        self._restarts += 1
        self._decoders[decoder.worker_id] = self._start(decoder.worker_id)

    def _blame(self, decoder: _Decoder, exit_code: int) -> tuple[Task | None, Failure | None]:
        if current := self._current(decoder):
            task, _ = current
            task.crashes += 1
            if task.crashes >= self._tries(exit_code):
                fate = describe_exit(exit_code)
                return task, Failure(
                    f"in each of {task.crashes} tries, its decoder died. It {fate}"
                )
            return None, None
        if exit_code == -signal.SIGKILL:
            self._stray_kills.append(time.monotonic())
        if decoder.runs or exit_code != -signal.SIGKILL:
            self._idle_deaths += 1
            if self._idle_deaths > _MOST_IDLE_DEATHS + len(self._decoders):
                raise WorkerError(
                    f"Decoders keep dying before they load a sample. The last one "
                    f"{describe_exit(exit_code)}."
                )
        return None, None

    def _tries(self, exit_code: int) -> int:
        if exit_code != -signal.SIGKILL:
            return _MOST_CRASHES
        return _MOST_CRASHES + sum(time.monotonic() < at + _RECENT for at in self._stray_kills)


def _pack(task: Task) -> bytes:
    batch, row = task.batch, task.row
    return TASK.pack(
        task.task_id,
        batch.epoch,
        batch.start + row,
        task.index,
        task.read_slot,
        task.length,
        batch.slot,
        row,
    )
