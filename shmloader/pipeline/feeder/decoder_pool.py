"""The feeder's side of the decoders: it sends them runs, and replaces those that die."""

from __future__ import annotations

import functools
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from ... import system
from ...errors import Failure, WorkerError, describe_exit
from ..ipc import messages
from ..ipc.channel import Channel, ChannelPoller
from ..ipc.status_table import STARTING, WorkerStatusTable
from ..job import Job
from ..reports import Report
from .scheduler import Scheduler, Task
from .tuning import ConcurrencyTuner, RunSizer

RUNS_PER_DECODER = 2  # one in progress and one queued, so a decoder never waits for the feeder

# A decoder may be killed twice on one sample by chance. After five times, the sample is the cause.
_MOST_CRASHES = 5
# Something may be killing decoders at random. Each recent kill that no sample caused adds a try.
_MOST_EXTERNAL_KILLS, _RECENT = 45, 60.0
_MOST_IDLE_DEATHS = 100  # deaths between tasks, counted since the last finished run


@dataclass
class _Decoder:
    """The feeder's record of one decoder and its unfinished runs, oldest first."""

    worker_id: int
    channel: Channel
    runs: deque[list[Task]] = field(default_factory=deque)
    has_started: bool = False
    kill_reason: tuple[Task, Failure] | None = None  # why this decoder is being killed

    def task(self, task_id: int) -> Task | None:
        """Return the task with this id, or None if it is in none of the runs."""
        return next((task for run in self.runs for task in run if task.task_id == task_id), None)


class DecoderPool:
    """Sends runs to the decoders, and has the supervisor start, kill and replace them."""

    def __init__(
        self,
        job: Job,
        scheduler: Scheduler,
        status_table: WorkerStatusTable,
        poller: ChannelPoller,
        supervisor: Channel,
        on_layout: Callable[[messages.FoundLayout], None],
        to_consumer: Callable[[messages.Message], None],
    ) -> None:
        self._scheduler = scheduler
        self._status_table = status_table
        self._poller = poller
        self._supervisor = supervisor
        self._on_layout, self._to_consumer = on_layout, to_consumer
        self._take_turns = job.source.traits.is_stateful
        self._job_has_reader = job.source.reader is not None
        self._has_own_processes = not job.options.in_threads
        self._run_sizer = RunSizer(0.05)
        self._rings: list[messages.ReadRing | messages.BatchRing] = []
        self._told: dict[type, messages.Message] = {}
        self._idle_deaths = self._restarts = 0
        self._external_kills: deque[float] = deque(maxlen=_MOST_EXTERNAL_KILLS)  # their times
        self.count = self._cpus = job.n_decoders  # only the first `count` decoders get work
        self.disk_bytes = self.blocked = 0
        self._tuner = ConcurrencyTuner(job.n_decoders, job.most_decoders, time.monotonic())
        self._is_tuned = job.most_decoders != job.n_decoders
        self._recent_cpu, self._recent_blocked = 1.0, 0.0
        poller.watch(supervisor, self._receive_from_supervisor)
        self._decoders: list[_Decoder] = []
        self._depths: list[int] = []  # each decoder's number of runs, as a list is quick to search

    def start(self) -> None:
        """Start decoders until there are at least `count`."""
        for worker_id in range(len(self._decoders), self.count):
            self._decoders.append(self._start(worker_id))
            self._depths.append(0)

    def close(self) -> None:
        self._status_table.stop()
        for decoder in self._decoders:
            decoder.channel.hang_up()
            decoder.channel.close()
        for ring in self._rings:
            os.close(ring.fd)

    @property
    def idle(self) -> int:
        """The number of decoders that may get work and have none."""
        return self._depths[: self.count].count(0)

    @property
    def has_room(self) -> bool:
        """Whether any decoder can take another run."""
        return min(self._depths[: self.count]) < RUNS_PER_DECODER

    @property
    def are_ahead_of_readers(self) -> bool:
        """Whether a decoder lacks work until a read ends, or has begun a batch before its files."""
        if self._job_has_reader:
            return bool(self.idle) and self._scheduler.a_batch_slot_awaits_reads
        return any(each.runs and each.runs[0][0].batch.unfetched for each in self._decoders)

    def take_restarts(self) -> int:
        """Return how many decoders were replaced since the last call."""
        restarts, self._restarts = self._restarts, 0
        return restarts

    def announce(self, ring: messages.ReadRing | messages.BatchRing) -> None:
        """Send a ring to all decoders. The pool will close its descriptor."""
        self._rings.append(ring)
        self.tell_all(ring)

    def tell_all(self, message: messages.Message) -> None:
        """Send a message to all present decoders. Future ones get the latest of each kind."""
        self._told[type(message)] = message
        for decoder in self._decoders:
            self._poller.post(decoder.channel, message)

    def hand_out(self, longest: int) -> None:
        """Send runs of at most `longest` tasks to the decoders, to the idle ones first."""
        if self._take_turns:
            while task := self._scheduler.take_in_turn():
                self._send_run(self._decoders[task.batch.places[0] % self.count], [task])
            return
        scheduler, depths = self._scheduler, self._depths
        while scheduler.decodable and (depth := min(depths[: self.count])) < RUNS_PER_DECODER:
            # Idle decoders share what is ready. Runs also shorten as the requested work runs out.
            if depth:
                share = scheduler.unfinished // ((RUNS_PER_DECODER + 1) * self.count)
            else:
                share = -(-scheduler.decodable // self.idle)
            if not (run := scheduler.take_run(self._run_sizer.run_length(min(longest, share)))):
                return
            self._send_run(self._decoders[depths.index(depth)], run)

    def adapt(self) -> None:
        """Add decoders while they wait for storage, until there are enough to use the CPUs."""
        if not self._is_tuned:
            return
        # Waiting for the GIL looks like waiting for storage, so threads with a GIL count one CPU.
        cpus = self._cpus if self._has_own_processes or not system.has_gil() else 1
        needed = 0.8 * cpus * (1 + self._recent_blocked / self._recent_cpu)
        wanted = needed > self.count and not self.idle
        self.count = self._tuner.observe(time.monotonic(), wanted=wanted, needed=needed)
        self.start()

    def _send_run(self, decoder: _Decoder, run: list[Task]) -> None:
        decoder.runs.append(run)
        self._depths[decoder.worker_id] += 1
        batch = run[0].batch
        tasks = [
            messages.TASK.pack(t.task_id, batch.places[t.row], t.index, t.row, t.offset, t.length)
            for t in run
        ]
        self._poller.post(
            decoder.channel, messages.Run(batch.epoch, batch.slot, b"".join(tasks), batch.keys)
        )

    def in_progress(self) -> Iterator[tuple[Task, float]]:
        """Yield each task that is being decoded, with its start time."""
        for decoder in self._decoders:
            if not decoder.kill_reason and (current := self._current(decoder)):
                yield current

    def starting(self) -> Iterator[float]:
        """Yield the start time of each decoder that has not finished starting."""
        entries = (self._status_table.current(decoder.worker_id) for decoder in self._decoders)
        return (entry[1] for entry in entries if entry and entry[0] == STARTING)

    def give_up(self, task: Task, failure: Failure) -> None:
        """Have the task's decoder killed.

        The task fails only when the decoder is dead, because until then it could write its row.
        """
        decoder = next(decoder for decoder in self._decoders if decoder.task(task.task_id))
        decoder.kill_reason = task, failure
        self._poller.post(self._supervisor, messages.KillDecoder(decoder.worker_id))

    def _current(self, decoder: _Decoder) -> tuple[Task, float] | None:
        """Return the decoder's current task and its start time, or None between tasks."""
        noted = self._status_table.current(decoder.worker_id)
        return (task, noted[1]) if noted and (task := decoder.task(noted[0])) else None

    def _start(self, worker_id: int) -> _Decoder:
        ours, theirs = Channel.pair()
        self._status_table.clear(worker_id)
        self._poller.post(self._supervisor, messages.StartDecoder(theirs.fileno(), worker_id))
        theirs.close()
        decoder = _Decoder(worker_id, ours)
        self._poller.watch(ours, functools.partial(self._receive_from_decoder, decoder))
        for message in self._told.values():
            self._poller.post(ours, message)
        return decoder

    def _receive_from_decoder(self, decoder: _Decoder) -> None:
        try:
            received = decoder.channel.receive(wait=False)
        except EOFError:  # the supervisor makes sure that it is dead, and sends the exit code
            self._poller.forget(decoder.channel)
            self._poller.post(self._supervisor, messages.KillDecoder(decoder.worker_id))
            return
        for message in received:
            self._handle(decoder, message)

    def _handle(self, decoder: _Decoder, message: messages.Message) -> None:
        if isinstance(message, messages.RunDone):
            run = decoder.runs.popleft()
            self._depths[decoder.worker_id] -= 1
            self._idle_deaths = 0
            # A retried task is alone in its run. It finished, so it did not cause its crashes.
            if run[0].crashes:
                self._external_kills += [time.monotonic()] * run[0].crashes
            self._record_run(run, message)
            self._scheduler.was_decoded(run, Report.loads(message.report))
        elif isinstance(message, messages.Started):
            decoder.has_started = True
        elif isinstance(message, messages.FoundLayout):
            self._on_layout(message)
        elif isinstance(message, messages.Notice | messages.OpenedFiles):
            self._to_consumer(message)
        elif isinstance(message, messages.FatalError):
            raise message.error()

    def _record_run(self, run: list[Task], done: messages.RunDone) -> None:
        """Add a finished run to the statistics and to the estimates used for tuning."""
        if self._has_own_processes:  # threads are included in the feeder's own disk count
            self.disk_bytes += done.disk_bytes
        self.blocked += done.blocked
        # Waiting for a CPU does not count. On a busy machine, short runs would only add work.
        self._run_sizer.record(len(run), (done.cpu + done.blocked) / 1e9)
        if self._is_tuned:
            seconds = done.nanoseconds / 1e9
            self._tuner.record(time.monotonic() - seconds, len(run), seconds)
            self._recent_cpu = 0.9 * self._recent_cpu + done.cpu + 1
            self._recent_blocked = 0.9 * self._recent_blocked + done.blocked

    def _receive_from_supervisor(self) -> None:
        for message in self._supervisor.receive(wait=False):
            if isinstance(message, messages.DecoderExited):
                self._replace(self._decoders[message.worker_id], message.exit_code)

    def _replace(self, decoder: _Decoder, exit_code: int) -> None:
        """Return a dead decoder's tasks to the scheduler, and start a new decoder."""
        self._poller.forget(decoder.channel)
        with suppress(EOFError):  # it may have finished a run just before it died
            for message in decoder.channel.drain():
                self._handle(decoder, message)
        decoder.channel.close()
        if exit_code > 0 and not decoder.has_started:  # a new one would fail in the same way
            raise WorkerError(
                f"DataLoader worker {decoder.worker_id} {describe_exit(exit_code)} before it could "
                "start. It has printed the cause to standard error."
            )
        if self._take_turns:
            raise WorkerError(_lost_worker(decoder, exit_code))
        failed_task, failure = decoder.kill_reason or self._record_death(decoder, exit_code)
        for run in decoder.runs:
            for task in run:
                self._scheduler.was_lost(task, failure if task is failed_task else None)
        self._restarts += 1
        self._depths[decoder.worker_id] = 0
        self._decoders[decoder.worker_id] = self._start(decoder.worker_id)

    def _record_death(
        self, decoder: _Decoder, exit_code: int
    ) -> tuple[Task | None, Failure | None]:
        """Count an unexpected death. Returns the task that now fails and why, or two Nones.

        Raises WorkerError if decoders keep dying between tasks.
        """
        if current := self._current(decoder):
            task, _ = current
            task.crashes += 1
            if task.crashes >= self._allowed_crashes(exit_code):
                fate = describe_exit(exit_code)
                return task, Failure(
                    f"in each of {task.crashes} tries, its decoder died. It {fate}"
                )
            return None, None
        if exit_code == -signal.SIGKILL:
            self._external_kills.append(time.monotonic())
        if decoder.runs or exit_code != -signal.SIGKILL:
            self._idle_deaths += 1
            if self._idle_deaths > _MOST_IDLE_DEATHS + len(self._decoders):
                raise WorkerError(
                    f"Decoders keep dying before they load a sample. The last one "
                    f"{describe_exit(exit_code)}."
                )
        return None, None

    def _allowed_crashes(self, exit_code: int) -> int:
        """Return the number of crashes at which a task fails."""
        if exit_code != -signal.SIGKILL:
            return _MOST_CRASHES
        return _MOST_CRASHES + sum(time.monotonic() < at + _RECENT for at in self._external_kills)


def _lost_worker(decoder: _Decoder, exit_code: int) -> str:
    fate = describe_exit(exit_code)
    if decoder.kill_reason:
        fate = f"was stopped at a batch, because {decoder.kill_reason[1].reason}"
    return (
        f"DataLoader worker {decoder.worker_id} {fate}. A new worker could not continue where it "
        "was, because the dataset is an IterableDataset or the loader has exact=True."
    )
