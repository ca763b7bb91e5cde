"""The training process's only child. It forks the feeder and the decoders, and reaps them.

It starts no thread and never loads a sample. So a fork of it inherits no held lock and no file
that a dataset opened on first use, and no dataset can keep it from cleaning up.
"""

from __future__ import annotations

import functools
import gc
import multiprocessing
import os
import pickle
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from .. import system
from ..errors import ShmLoaderError, WorkerError, describe_exit
from . import parcel, process_setup
from .board import Board
from .channel import Channel
from .decoder import run_decoder
from .feeder import run_feeder
from .job import Job
from .messages import Broken, DecoderExited, KillDecoder, Setup, StartDecoder
from .workers import GRACE

# A later fork of the training process holds its sockets open, so its death may bring no EOF.
_PARENT_CHECK = 0.2


def main_in_fresh_interpreter(arguments: list[str]) -> NoReturn:
    parent, lifeline_fd, batcher_fd, *signals = map(int, arguments)
    lifeline = Channel.from_fd(lifeline_fd)
    main(lambda: _receive_job(lifeline), parent, lifeline, Channel.from_fd(batcher_fd), signals)


def main(
    get_job: Callable[[], Job], parent: int, lifeline: Channel, batcher: Channel, signals: list[int]
) -> NoReturn:
    """Never returns: in a fork, what lies further up the stack is the user's program."""
    try:
        system.unshare_read_positions()
        gc.freeze()  # collecting inherited objects would run their finalizers, and copy pages
        process_setup.leave_signals_to_trainer(signals)
        _Supervisor(get_job(), parent, lifeline).run(batcher)
    except EOFError:
        pass
    except ShmLoaderError as error:
        lifeline.send(Broken(pickle.dumps(error)))
    except BaseException:
        failure = WorkerError(f"The workers could not be run:\n{traceback.format_exc()}")
        lifeline.send(Broken(pickle.dumps(failure)))
    finally:
        os._exit(0)


def _receive_job(lifeline: Channel) -> Job:
    while not (received := lifeline.receive()):
        pass
    assert isinstance(received[0], Setup)
    return parcel.unpack(pickle.loads(received[0].parcel))


class _Supervisor:
    def __init__(self, job: Job, parent: int, lifeline: Channel) -> None:
        self._job = job
        self._board = Board(job.most_decoders)
        self._parent = parent
        self._lifeline = lifeline
        self._own_channels = [lifeline]
        self._children: list[BaseProcess] = []
        self._decoders: dict[int, BaseProcess] = {}

    def run(self, batcher: Channel) -> None:
        process_setup.use_one_thread(self._job)
        multiprocessing.current_process().daemon = False  # a daemon may have no children
        system.adopt_orphans()
        gc.freeze()
        try:
            to_feeder, to_supervisor = Channel.pair()
            self._own_channels.append(to_feeder)
            self._serve(self._fork("feeder", run_feeder, batcher, to_supervisor), to_feeder)
        finally:
            self._stop_children()

    def _serve(self, feeder: BaseProcess, to_feeder: Channel) -> None:
        while os.getppid() == self._parent:
            fds = [channel.fileno() for channel in self._own_channels]
            ready = wait(fds + [child.sentinel for child in self._children], _PARENT_CHECK)
            if self._lifeline.fileno() in ready:
                return
            if to_feeder.fileno() in ready:
                try:
                    self._obey(to_feeder)
                except EOFError:
                    feeder.join(GRACE)
            if feeder.exitcode is not None:
                error = WorkerError(
                    f"The feeder process, which runs the dataset's read(), "
                    f"{describe_exit(feeder.exitcode)}."
                )
                self._lifeline.send(Broken(pickle.dumps(error)))
                return
            self._report_exits(to_feeder)

    def _obey(self, to_feeder: Channel) -> None:
        for message in to_feeder.receive():
            if isinstance(message, StartDecoder):
                channel = Channel.from_fd(message.fd)
                target = functools.partial(run_decoder, seat=message.seat)
                self._decoders[message.seat] = self._fork("decoder", target, channel)
            elif isinstance(message, KillDecoder) and message.seat in self._decoders:
                self._decoders[message.seat].kill()

    def _report_exits(self, to_feeder: Channel) -> None:
        for seat, decoder in list(self._decoders.items()):
            if decoder.exitcode is not None:
                to_feeder.send(DecoderExited(seat, decoder.exitcode))
                self._children.remove(self._decoders.pop(seat))
                decoder.close()

    def _fork(self, name: str, target: Callable[..., None], *channels: Channel) -> BaseProcess:
        # Through multiprocessing, whose hooks make a dataset's Manager proxies and Queues safe.
        child = multiprocessing.get_context("fork").Process(
            target=self._in_child, args=(os.getpid(), target, channels), name=f"shmloader-{name}"
        )
        child.start()
        self._children.append(child)
        for channel in channels:
            channel.close()
        return child

    def _in_child(self, parent: int, target: Callable[..., None], channels: Any) -> None:
        system.die_with_parent()
        system.unshare_read_positions()
        for channel in self._own_channels:
            channel.close()
        if os.getppid() == parent:
            target(self._job, self._board, *channels)

    def _stop_children(self) -> None:
        for channel in self._own_channels[1:]:
            channel.hang_up()
            channel.close()
        deadline = time.monotonic() + GRACE
        for child in self._children:
            # Not join(timeout), which blocks for good on a child that has closed its sentinel.
            wait([child.sentinel], max(0.0, deadline - time.monotonic()))
        for child in self._children:
            child.kill()
        for child in self._children:
            child.join()
        _end_orphans()


def _end_orphans() -> None:
    """Programs that a dataset started, and whose worker is gone."""
    with suppress(ChildProcessError):  # there are no more
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                import psutil

                for orphan in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        orphan.kill()
                os.wait()
