"""The supervisor: the consumer's only child. It forks the feeder and decoders, and reaps them.

It starts no thread and never loads a sample. So its children inherit no held lock and no file that
a dataset opened on first use, and no dataset can stop it from cleaning up.
"""

from __future__ import annotations

import functools
import gc
import multiprocessing
import os
import pickle
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from ... import system
from ...errors import ShmLoaderError, WorkerError, describe_exit
from ..decoder import run_decoder
from ..feeder.loop import run_feeder
from ..fetcher import import_hooks
from ..ipc.channel import Channel
from ..ipc.messages import DecoderExited, FatalError, KillDecoder, Setup, StartDecoder
from ..ipc.status_table import WorkerStatusTable
from ..job import Job
from . import pickling
from .worker_group import GRACE, ONE_THREAD

# A later fork of the training process holds its sockets open, so its death may bring no EOF.
_PARENT_CHECK = 0.2


_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


def _ignore_signals(signals: list[int]) -> None:
    """Ignore these signals in the workers, so that only the consumer reacts to them.

    Terminals and job schedulers signal the whole process group, but workers must live as long as
    the consumer. Its handlers may save a checkpoint, so they must not run here. An empty handler is
    used because programs that a dataset starts would inherit SIG_IGN.
    """
    signal.set_wakeup_fd(-1)
    for number in signals:
        # An ignored fault would repeat for ever.
        signal.signal(number, signal.SIG_DFL if number in _FAULTS else lambda *_: None)
        signal.siginterrupt(number, False)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignoring it would hide exit codes
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)


def _use_one_thread(job: Job) -> None:
    """Limit the thread pools of numerical libraries to one thread."""
    os.environ.update(ONE_THREAD)
    if not job.source.runs_user_code:
        return  # the built-in datasets call none of these libraries
    import threadpoolctl

    threadpoolctl.threadpool_limits(1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)


def main_in_fresh_interpreter(arguments: list[str]) -> NoReturn:
    """Run the supervisor with the pid, descriptors and signals from the command line."""
    gc.freeze()
    gc.enable()  # it was off for the imports, which make almost no garbage
    parent, control_fd, consumer_fd, *signals = map(int, arguments)
    control = Channel.from_fd(control_fd)
    main(lambda: _receive_job(control), parent, control, Channel.from_fd(consumer_fd), signals)


def main(
    get_job: Callable[[], Job], parent: int, control: Channel, consumer: Channel, signals: list[int]
) -> NoReturn:
    """Run the supervisor, and then exit. In a fork, a return would run the user's program."""
    try:
        system.unshare_read_positions()
        gc.freeze()  # collecting inherited objects would run their finalizers, and copy pages
        _ignore_signals(signals)
        _Supervisor(get_job(), parent, control).run(consumer)
    except EOFError:
        pass
    except ShmLoaderError as error:
        control.send(FatalError(pickle.dumps(error)))
    except BaseException:
        failure = WorkerError(f"The workers could not be run:\n{traceback.format_exc()}")
        control.send(FatalError(pickle.dumps(failure)))
    finally:
        os._exit(0)


def _receive_job(control: Channel) -> Job:
    while not (received := control.receive()):
        pass
    assert isinstance(received[0], Setup)
    return pickling.load_job(pickle.loads(received[0].pickled_job))


class _Supervisor:
    """Forks, kills and reaps the worker processes."""

    def __init__(self, job: Job, parent: int, control: Channel) -> None:
        self._job = job
        self._status_table = WorkerStatusTable(job.most_decoders)
        self._parent = parent
        self._control = control
        self._own_channels = [control]
        self._children: list[BaseProcess] = []
        self._decoders: dict[int, BaseProcess] = {}

    def run(self, consumer: Channel) -> None:
        """Fork the feeder and serve it. All children have ended when this returns."""
        _use_one_thread(self._job)
        if self._job.source.runs_user_code:
            system.keep_freed_memory()
        multiprocessing.current_process().daemon = False  # a daemon may have no children
        system.adopt_orphans()
        import_hooks(self._job.source, self._job.options, self._job.cache)
        gc.freeze()
        try:
            to_feeder, to_supervisor = Channel.pair()
            self._own_channels.append(to_feeder)
            self._serve(self._fork("feeder", run_feeder, consumer, to_supervisor), to_feeder)
        finally:
            self._stop_children()

    def _serve(self, feeder: BaseProcess, to_feeder: Channel) -> None:
        """Serve the feeder until it dies, or until the consumer stops the workers or dies."""
        while os.getppid() == self._parent:
            fds = [channel.fileno() for channel in self._own_channels]
            ready = _wait(fds + [child.sentinel for child in self._children], _PARENT_CHECK)
            if self._control.fileno() in ready:
                return
            if to_feeder.fileno() in ready:
                try:
                    self._handle_requests(to_feeder)
                except EOFError:
                    feeder.join(GRACE)
            if feeder.exitcode is not None:
                error = WorkerError(
                    f"The feeder process, which runs the dataset's read(), "
                    f"{describe_exit(feeder.exitcode)}."
                )
                self._control.send(FatalError(pickle.dumps(error)))
                return
            self._report_exits(to_feeder)

    def _handle_requests(self, to_feeder: Channel) -> None:
        """Start and kill decoders as the feeder asks."""
        for message in to_feeder.receive():
            if isinstance(message, StartDecoder):
                channel = Channel.from_fd(message.fd)
                target = functools.partial(run_decoder, worker_id=message.worker_id)
                self._decoders[message.worker_id] = self._fork("decoder", target, channel)
            elif isinstance(message, KillDecoder) and message.worker_id in self._decoders:
                self._decoders[message.worker_id].kill()

    def _report_exits(self, to_feeder: Channel) -> None:
        """Tell the feeder which decoders have ended."""
        for worker_id, decoder in list(self._decoders.items()):
            if decoder.exitcode is not None:
                to_feeder.send(DecoderExited(worker_id, decoder.exitcode))
                self._children.remove(self._decoders.pop(worker_id))
                decoder.close()

    def _fork(self, name: str, target: Callable[..., None], *channels: Channel) -> BaseProcess:
        """Start a child that runs `target`, and close this process's copies of `channels`."""
        # The hooks of multiprocessing keep a dataset's Manager proxies and Queues safe in a fork.
        child = multiprocessing.get_context("fork").Process(
            target=self._in_child, args=(os.getpid(), target, channels), name=f"shmloader-{name}"
        )
        child.start()
        self._children.append(child)
        for channel in channels:
            channel.close()
        return child

    def _in_child(self, parent: int, target: Callable[..., None], channels: Any) -> None:
        """Prepare a new child, and run `target` unless the supervisor has died already."""
        system.die_with_parent()
        system.unshare_read_positions()
        for channel in self._own_channels:
            channel.close()
        if os.getppid() == parent:
            target(self._job, self._status_table, *channels)

    def _stop_children(self) -> None:
        """Give the children GRACE seconds to exit, and then kill and reap them all."""
        for channel in self._own_channels[1:]:
            channel.hang_up()
            channel.close()
        deadline = time.monotonic() + GRACE
        for child in self._children:
            # join(timeout) would block for ever on a child that has closed its sentinel.
            _wait([child.sentinel], max(0.0, deadline - time.monotonic()))
        for child in self._children:
            child.kill()
        for child in self._children:
            child.join()
        _kill_orphans()


def _wait(fds: list[int], seconds: float) -> list[int]:
    """Like multiprocessing.connection.wait, which is slow to import."""
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return [fd for fd, _ in poll.poll(seconds * 1000)]


def _kill_orphans() -> None:
    """Kill and reap the programs that a dataset started in a worker that is now gone."""
    with suppress(ChildProcessError):  # there are no more
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                import psutil

                for orphan in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        orphan.kill()
                os.wait()
