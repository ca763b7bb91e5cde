"""Runs the supervisor, feeder and decoders as threads of the training process."""

from __future__ import annotations

import functools
import pickle
import threading
from contextlib import ExitStack, closing, suppress

from ..errors import WorkerError
from .board import Board
from .channel import Channel, wait_for
from .decoder import run_decoder
from .feeder import run_feeder
from .job import Job
from .leash import Leash
from .messages import Broken, DecoderExited, KillDecoder, StartDecoder
from .workers import GRACE

_PATIENCE = 1.0  # seconds for a sample under way to end, after which its thread is left to it
_LEASH_CHECK = 0.005

_running_users_code: set[threading.Thread] = set()  # by their supervisors


def may_hold_locks() -> bool:
    """Whether a fork could inherit a lock, such as NumPy's generator's, that one of ours holds."""
    return any(thread.is_alive() for thread in _running_users_code.copy())


class Threads:
    """The training process's hold on the supervisor thread."""

    context = None

    def __init__(self, job: Job) -> None:
        self._commons = job.commons
        try:
            with ExitStack() as undo:
                self.lifeline, their_lifeline = map(undo.enter_context, Channel.pair())
                self.feeder, their_feeder = map(undo.enter_context, Channel.pair())
                run = functools.partial(_Supervisor(job, their_lifeline).run, their_feeder)
                self._thread = job.commons.start_thread("supervisor", run, "n_decoders")
                undo.pop_all()
        except OSError as error:
            raise WorkerError(f"Cannot start the workers: {error}") from error
        if not job.access.is_builtin:
            _running_users_code.add(self._thread)

    def exit_code(self) -> int | None:
        return None if self._thread.is_alive() else 0

    def stop(self) -> None:
        self.lifeline.hang_up()
        self.feeder.hang_up()
        if not self._commons.owns_this_thread:  # the collector may run in any
            self._thread.join(GRACE + 2 * _PATIENCE)
        _running_users_code.discard(self._thread)
        self.lifeline.close()
        self.feeder.close()


class _DecoderThread:
    def __init__(self, job: Job, board: Board, channel: Channel, seat: int) -> None:
        self._channel = channel
        self._leash = Leash()
        self._closing = threading.Lock()  # or `dismiss` might hang up on a reused descriptor
        self._decode = functools.partial(run_decoder, job, board, channel, seat, self._leash)

    def run(self) -> None:
        try:
            self._decode()
        finally:
            self._leash.let_go()
            with self._closing:
                self._channel.hang_up()
                self._channel.close()

    def dismiss(self) -> bool:
        """True once it can touch no slot."""
        with self._closing:
            self._channel.hang_up()
        return self._leash.cut()


class _Supervisor:
    def __init__(self, job: Job, lifeline: Channel) -> None:
        self._job = job
        self._lifeline = lifeline
        self._decoders: dict[int, _DecoderThread] = {}
        self._dismissed: set[int] = set()

    def run(self, batcher: Channel) -> None:
        commons = self._job.commons
        with closing(self._lifeline):
            with self._job.access.connections_kept():
                try:
                    self._serve(batcher)
                except Exception as error:
                    failure = WorkerError(f"The workers could not be run: {error}")
                    self._lifeline.send(Broken(pickle.dumps(failure)))
                for decoder in self._decoders.values():
                    decoder.dismiss()
                commons.join_others(GRACE)
            self._job.access.disconnect()  # which ends the requests that readers still wait for
            commons.join_others(_PATIENCE - GRACE)

    def _serve(self, batcher: Channel) -> None:
        job = self._job
        with ExitStack() as undo:
            undo.enter_context(batcher)
            board = Board(job.most_decoders)
            to_feeder, to_supervisor = map(undo.enter_context, Channel.pair())
            feed = functools.partial(run_feeder, job, board, batcher, to_supervisor)
            job.commons.start_thread("feeder", feed, "n_decoders")
            undo.pop_all()
        with to_feeder, suppress(EOFError):
            while True:
                seconds = _LEASH_CHECK if self._dismissed else None
                if self._lifeline in wait_for([self._lifeline, to_feeder], seconds):
                    return
                self._obey(to_feeder, board)
                self._report_exits(to_feeder)

    def _obey(self, to_feeder: Channel, board: Board) -> None:
        with ExitStack() as undo:
            for message in to_feeder.receive(wait=False):
                if isinstance(message, StartDecoder):
                    channel = undo.enter_context(Channel.from_fd(message.fd))
                    decoder = _DecoderThread(self._job, board, channel, message.seat)
                    self._job.commons.start_thread("decoder", decoder.run, "n_decoders")
                    self._decoders[message.seat] = decoder
                    undo.pop_all()
                elif isinstance(message, KillDecoder) and message.seat in self._decoders:
                    self._dismissed.add(message.seat)

    def _report_exits(self, to_feeder: Channel) -> None:
        for seat in list(self._dismissed):
            if self._decoders[seat].dismiss():
                self._dismissed.remove(seat)
                del self._decoders[seat]
                to_feeder.send(DecoderExited(seat, 1))  # as a process with an uncaught exception
