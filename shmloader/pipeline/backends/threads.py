"""Runs the supervisor, feeder and decoders as threads of the training process."""

from __future__ import annotations

import functools
import threading
from contextlib import ExitStack, closing, suppress

from ... import system
from ...errors import WorkerError
from ..decoder import CancellationToken, run_decoder
from ..feeder.loop import run_feeder
from ..ipc.channel import Channel, wait_for
from ..ipc.messages import DecoderExited, FatalError, KillDecoder, StartDecoder
from ..ipc.status_table import WorkerStatusTable
from ..job import Job
from .worker_group import GRACE, WorkerGroup

_REQUEST_GRACE = 0.3  # seconds for our own network requests, which are safe to break off
_CANCEL_CHECK = 0.005

_supervisors_of_user_code: set[threading.Thread] = set()


def may_hold_locks() -> bool:
    """Return whether a worker thread may hold a lock that a fork would inherit.

    The user's code takes such locks, for example in NumPy's random generator.
    """
    return any(thread.is_alive() for thread in _supervisors_of_user_code.copy())


class ThreadWorkers(WorkerGroup):
    """A WorkerGroup of threads. The consumer uses it to control the supervisor thread."""

    def __init__(self, job: Job) -> None:
        self._resources = job.resources
        try:
            with ExitStack() as undo:
                self.control, their_control = map(undo.enter_context, Channel.pair())
                self.feeder, their_feeder = map(undo.enter_context, Channel.pair())
                run = functools.partial(_Supervisor(job, their_control).run, their_feeder)
                self._thread = job.resources.start_thread("supervisor", run, "n_decoders")
                undo.pop_all()
        except OSError as error:
            raise WorkerError(f"Cannot start the workers: {error}") from error
        if job.source.traits.runs_user_code:
            _supervisors_of_user_code.add(self._thread)

    def exit_code(self) -> int | None:
        return None if self._thread.is_alive() else 0

    def stop(self) -> None:
        self.control.hang_up()
        self.feeder.hang_up()
        if not self._resources.owns_this_thread:  # garbage collection can call this in a worker
            self._thread.join(GRACE + 1.0)
        _supervisors_of_user_code.discard(self._thread)
        self.control.close()
        self.feeder.discard_unread()
        self.feeder.close()


class _DecoderThread:
    """A decoder that runs in a thread, with the means to cancel it."""

    def __init__(
        self, job: Job, status_table: WorkerStatusTable, channel: Channel, worker_id: int
    ) -> None:
        self._channel = channel
        self._token = CancellationToken()
        self._closing = threading.Lock()  # or `cancel` might hang up on a reused descriptor
        self._decode = functools.partial(
            run_decoder, job, status_table, channel, worker_id, self._token
        )

    def run(self) -> None:
        try:
            self._decode()
        finally:
            self._token.release()
            with self._closing:
                self._channel.hang_up()
                self._channel.close()

    def cancel(self) -> bool:
        """Request cancellation. Returns True once the decoder can no longer write to a slot."""
        with self._closing:
            self._channel.hang_up()
        return self._token.cancel()


class _Supervisor:
    """Starts the feeder thread, and starts and cancels decoder threads for it."""

    def __init__(self, job: Job, control: Channel) -> None:
        self._job = job
        self._control = control
        self._decoders: dict[int, _DecoderThread] = {}
        self._cancelled: set[int] = set()

    def run(self, consumer: Channel) -> None:
        """Serve the feeder, and then cancel the decoders and wait for all threads.

        One that has not finished its sample after GRACE seconds is abandoned.
        """
        resources = self._job.resources
        system.use_cpus(self._job.cpus)
        with closing(self._control):
            with self._job.source.connections_kept():
                try:
                    self._serve(consumer)
                except Exception as error:
                    self._control.send(FatalError.of(f"The workers could not be run: {error}"))
                for decoder in self._decoders.values():
                    decoder.cancel()
                resources.join_others(_REQUEST_GRACE)
            self._job.source.disconnect()  # this ends the requests that readers still wait for
            resources.join_others(GRACE - _REQUEST_GRACE)

    def _serve(self, consumer: Channel) -> None:
        """Start the feeder, and serve it until it ends or the consumer stops the workers."""
        job = self._job
        with ExitStack() as undo:
            undo.enter_context(consumer)
            status_table = WorkerStatusTable(job.most_decoders)
            to_feeder, to_supervisor = map(undo.enter_context, Channel.pair())
            feed = functools.partial(run_feeder, job, status_table, consumer, to_supervisor)
            job.resources.start_thread("feeder", feed, "n_decoders")
            undo.pop_all()
        with to_feeder, suppress(EOFError):
            while True:
                seconds = _CANCEL_CHECK if self._cancelled else None
                if self._control in wait_for([self._control, to_feeder], seconds):
                    return
                self._handle_requests(to_feeder, status_table)
                self._report_exits(to_feeder)

    def _handle_requests(self, to_feeder: Channel, status_table: WorkerStatusTable) -> None:
        """Start decoders, and mark them for cancellation, as the feeder asks."""
        with ExitStack() as undo:
            for message in to_feeder.receive(wait=False):
                if isinstance(message, StartDecoder):
                    channel = undo.enter_context(Channel.from_fd(message.fd))
                    decoder = _DecoderThread(self._job, status_table, channel, message.worker_id)
                    self._job.resources.start_thread("decoder", decoder.run, "n_decoders")
                    self._decoders[message.worker_id] = decoder
                    undo.pop_all()
                elif isinstance(message, KillDecoder) and message.worker_id in self._decoders:
                    self._cancelled.add(message.worker_id)

    def _report_exits(self, to_feeder: Channel) -> None:
        """Cancel the marked decoders, and tell the feeder which have stopped writing."""
        for worker_id in list(self._cancelled):
            if self._decoders[worker_id].cancel():
                self._cancelled.remove(worker_id)
                del self._decoders[worker_id]
                # A process with an uncaught exception also has exit code 1.
                to_feeder.send(DecoderExited(worker_id, 1))
