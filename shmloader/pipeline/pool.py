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

from .. import system
from ..errors import Failure, WorkerError, describe_exit
from . import messages, sizing
from .board import Board
from .channel import Channel
from .climber import Climber
from .job import Job
from .messages import (
    TASK,
    BatchRing,
    Broken,
    DecoderExited,
    Done,
    FoundLayout,
    KillDecoder,
    Message,
    ReadRing,
    Run,
    Spill,
    StartDecoder,
)
from .scheduler import Scheduler, Task
from .switchboard import Switchboard

RUNS_PER_DECODER = 2  # one in hand and one queued, so that it never waits for the feeder

# The out-of-memory killer may strike twice by chance. Five times on one sample is that sample.
_MOST_CRASHES = 5
# Unless something is killing decoders at random: each recent proof of that earns another try.
_MOST_STRAY_KILLS, _RECENT = 45, 60.0
_MOST_IDLE_DEATHS = 100


@dataclass
class _Seat:
    number: int
    channel: Channel
    runs: deque[list[Task]] = field(default_factory=deque)
    verdict: tuple[Task, Failure] | None = None  # why this decoder is being killed

    def task(self, ticket: int) -> Task | None:
        return next((task for run in self.runs for task in run if task.ticket == ticket), None)


class DecoderPool:
    def __init__(
        self,
        job: Job,
        scheduler: Scheduler,
        board: Board,
        switchboard: Switchboard,
        supervisor: Channel,
        on_layout: Callable[[FoundLayout], None],
    ) -> None:
        self._scheduler = scheduler
        self._board = board
        self._switchboard = switchboard
        self._supervisor = supervisor
        self._on_layout = on_layout
        self._has_own_processes = not job.options.in_threads
        self._pace = sizing.Pace(0.015)
        self._rings: list[ReadRing | BatchRing] = []
        self._idle_deaths = self._restarts = 0
        self._stray_kills: deque[float] = deque(maxlen=_MOST_STRAY_KILLS)  # when each was proven
        self.count = self._cpus = job.n_decoders  # of the seats, those that get work
        self.disk_bytes = self.blocked = self.cpu_time = 0
        self._climber = Climber(job.n_decoders, job.most_decoders, time.monotonic())
        self._recent_cpu, self._recent_blocked = 1.0, 0.0
        switchboard.watch(supervisor, self._hear_supervisor)
        self._seats: list[_Seat] = []

    def start(self) -> None:
        """Fill the seats that are to get work."""
        for number in range(len(self._seats), self.count):
            self._seats.append(self._start(number))

    def close(self) -> None:
        for seat in self._seats:
            seat.channel.hang_up()
            seat.channel.close()
        for ring in self._rings:
            os.close(ring.fd)

    @property
    def idle(self) -> int:
        return [bool(seat.runs) for seat in self._seats[: self.count]].count(False)

    @property
    def has_room(self) -> bool:
        return any(len(seat.runs) < RUNS_PER_DECODER for seat in self._seats[: self.count])

    def take_restarts(self) -> int:
        restarts, self._restarts = self._restarts, 0
        return restarts

    def announce(self, ring: ReadRing | BatchRing) -> None:
        """Takes over its descriptor."""
        self._rings.append(ring)
        for seat in self._seats:
            self._switchboard.post(seat.channel, ring)

    def hand_out(self, longest: int) -> None:
        fair_share = -(-self._scheduler.ready // self.count)
        length = self._pace.run_length(min(longest, fair_share))
        for depth in range(RUNS_PER_DECODER):
            for seat in self._seats[: self.count]:
                if len(seat.runs) == depth:
                    if not (run := self._scheduler.take_run(length)):
                        return
                    self._give(seat, run)

    def adapt(self) -> None:
        """Add decoders while they wait on storage, until they would keep the CPUs busy."""
        if self._climber.most == self._cpus:
            return
        # A wait for the GIL looks like one for storage, so under it only one CPU can be counted on.
        cpus = self._cpus if self._has_own_processes or not system.has_gil() else 1
        needed = 0.8 * cpus * (1 + self._recent_blocked / self._recent_cpu)
        wanted = needed > self.count and not self.idle
        self.count = self._climber.observe(time.monotonic(), wanted=wanted, needed=needed)
        self.start()

    def _give(self, seat: _Seat, run: list[Task]) -> None:
        seat.runs.append(run)
        for task in run:
            if data := task.spill or task.keys:
                self._switchboard.post(seat.channel, Spill(task.ticket, bytes(data)))
        self._switchboard.post(seat.channel, Run(b"".join(map(_pack, run))))

    def in_progress(self) -> Iterator[tuple[Task, float]]:
        """The tasks that are being decoded, and when each began."""
        for seat in self._seats:
            if not seat.verdict and (current := self._current(seat)):
                yield current

    def give_up(self, task: Task, failure: Failure) -> None:
        """The task fails once its decoder is dead: until then it could still write its row."""
        seat = next(seat for seat in self._seats if seat.task(task.ticket))
        seat.verdict = task, failure
        self._switchboard.post(self._supervisor, KillDecoder(seat.number))

    def _current(self, seat: _Seat) -> tuple[Task, float] | None:
        noted = self._board.current(seat.number)
        return (task, noted[1]) if noted and (task := seat.task(noted[0])) else None

    def _start(self, number: int) -> _Seat:
        ours, theirs = Channel.pair()
        self._board.clear(number)
        self._switchboard.post(self._supervisor, StartDecoder(theirs.fileno(), number))
        theirs.close()
        seat = _Seat(number, ours)
        self._switchboard.watch(ours, functools.partial(self._hear_decoder, seat))
        for ring in self._rings:
            self._switchboard.post(ours, ring)
        return seat

    def _hear_decoder(self, seat: _Seat) -> None:
        try:
            received = seat.channel.receive(wait=False)
        except EOFError:  # dead, or as good as: the supervisor makes sure and says why
            self._switchboard.forget(seat.channel)
            self._switchboard.post(self._supervisor, KillDecoder(seat.number))
            return
        for message in received:
            self._handle(seat, message)

    def _handle(self, seat: _Seat, message: Message) -> None:
        if isinstance(message, Done):
            run = seat.runs.popleft()
            self._idle_deaths = 0
            self._stray_kills += [time.monotonic()] * run[0].crashes  # a struck task runs alone
            self._account(run, message)
            self._scheduler.was_decoded(run, messages.unpack_notes(message.notes))
        elif isinstance(message, FoundLayout):
            self._on_layout(message)
        elif isinstance(message, Broken):
            raise pickle.loads(message.error)

    def _account(self, run: list[Task], done: Done) -> None:
        run[0].batch.fallbacks += done.fallbacks
        run[0].batch.cache_hits += done.cache_hits
        if self._has_own_processes:  # a thread's figure is its process's, which the feeder takes
            self.disk_bytes += done.disk_bytes
        self.blocked += done.blocked
        self.cpu_time += done.cpu
        seconds = done.nanoseconds / 1e9
        self._pace.record(len(run), seconds)
        self._climber.record(time.monotonic() - seconds, len(run), seconds)
        self._recent_cpu = 0.9 * self._recent_cpu + done.cpu + 1
        self._recent_blocked = 0.9 * self._recent_blocked + done.blocked

    def _hear_supervisor(self) -> None:
        for message in self._supervisor.receive(wait=False):
            if isinstance(message, DecoderExited):
                self._replace(self._seats[message.seat], message.exit_code)

    def _replace(self, seat: _Seat, exit_code: int) -> None:
        self._switchboard.forget(seat.channel)
        with suppress(EOFError):  # it may have finished a run just before it died
            for message in seat.channel.drain():
                self._handle(seat, message)
        seat.channel.close()
        culprit, failure = seat.verdict or self._blame(seat, exit_code)
        for run in seat.runs:
            for task in run:
                self._scheduler.was_lost(task, failure if task is culprit else None)
        self._restarts += 1
        self._seats[seat.number] = self._start(seat.number)

    def _blame(self, seat: _Seat, exit_code: int) -> tuple[Task | None, Failure | None]:
        if current := self._current(seat):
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
        if seat.runs or exit_code != -signal.SIGKILL:
            self._idle_deaths += 1
            if self._idle_deaths > _MOST_IDLE_DEATHS + len(self._seats):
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
        task.ticket,
        batch.epoch,
        batch.start + row,
        task.index,
        task.read_slot,
        task.length,
        batch.slot,
        row,
    )
