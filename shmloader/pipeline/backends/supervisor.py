"""The supervisor: a child of the consumer. It forks the feeder and decoders, and reaps them.

It has no thread and never loads a sample. So its children inherit no held lock and no file that a
dataset opened on first use, and no dataset can stop it from cleaning up.

The drop-in's decoders are started by the consumer instead, and the supervisor adopts them. It then
forks nothing, so it can run the feeder in a thread, which starts and ends sooner than a process.
"""

from __future__ import annotations

import functools
import gc
import math
import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable, Container
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, NoReturn

from ... import system
from ...errors import ShmLoaderError, WorkersInterrupted, describe_exit
from ..decoder import run_decoder
from ..feeder.loop import run_feeder
from ..fetcher import import_hooks
from ..ipc.channel import Channel, wait_for
from ..ipc.messages import (
    DecoderExited,
    DecoderWaiting,
    DecoderWanted,
    FatalError,
    KillDecoder,
    Message,
    Setup,
    StartDecoder,
    StatusTable,
)
from ..ipc.status_table import WorkerStatusTable
from ..job import Job
from . import pickling, worker_group
from .worker_group import EXIT_CHECK, GRACE, ONE_THREAD

_EXIT_DELAY = 0.0005  # seconds; a process closes its sentinel a moment before it can be reaped

_interrupts: list[int] = []  # an entry for each SIGINT that this process has had


def main_in_fresh_interpreter(arguments: list[str]) -> NoReturn:
    """Run the supervisor with the pid, descriptors and signals from the command line."""
    gc.freeze()
    gc.enable()  # it was off for the imports, which make almost no garbage
    parent, control_fd, consumer_fd, *signals = map(int, arguments)
    control = Channel.from_fd(control_fd)
    main(lambda: _receive_job(control), parent, control, Channel.from_fd(consumer_fd), signals)


def main(
    get_job: Callable[[], tuple[Job, list[Message]]],
    parent: int,
    control: Channel,
    consumer: Channel,
    signals: list[int],
) -> NoReturn:
    """Run the supervisor, and then exit. In a fork, a return would run the user's program.

    `get_job` also returns any messages that arrived together with the job.
    """
    try:
        system.unshare_read_positions()
        gc.freeze()  # collecting inherited objects would run their finalizers, and copy pages
        worker_group.ignore_signals(signals)
        signal.signal(signal.SIGINT, lambda number, _: _interrupts.append(number))
        signal.siginterrupt(signal.SIGINT, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
        job, received = get_job()
        _Supervisor(job, parent, control).run(consumer, received)
    except EOFError:
        pass
    except ShmLoaderError as error:
        control.send(FatalError.of(error))
    except BaseException:
        control.send(FatalError.of(f"The workers could not be run:\n{traceback.format_exc()}"))
    finally:
        os._exit(0)


def _receive_job(control: Channel) -> tuple[Job, list[Message]]:
    while not (received := control.receive()):
        pass
    assert isinstance(received[0], Setup)
    return pickling.load_job(pickle.loads(received[0].pickled_job)), received[1:]


class _Supervisor:
    """Forks, kills and reaps the worker processes."""

    def __init__(self, job: Job, parent: int, control: Channel) -> None:
        self._job = job
        table_fd = -1
        if job.adopts_decoders:
            table_fd = system.nameless_memory(WorkerStatusTable.nbytes(job.most_decoders))
        self._status_table = WorkerStatusTable(job.most_decoders, table_fd)
        self._parent = parent
        self._control = control
        self._own_channels = [control]
        self._children: list[BaseProcess] = []
        self._feeder: BaseProcess | None = None
        self._feeder_thread: threading.Thread | None = None
        self._decoders: dict[int, BaseProcess] = {}
        self._adopted = AdoptedDecoders(control, table_fd)

    def run(self, consumer: Channel, received: list[Message]) -> None:
        """Start the feeder and serve it. All workers have ended when this returns."""
        self._prepare()
        try:
            to_feeder, to_supervisor = Channel.pair()
            self._own_channels.append(to_feeder)
            if self._job.adopts_decoders:
                arguments = self._job, self._status_table, consumer, to_supervisor
                feed = functools.partial(run_feeder, *arguments)
                self._feeder_thread = self._job.resources.start_thread("feeder", feed, "n_readers")
            else:
                self._feeder = self._fork("feeder", run_feeder, consumer, to_supervisor)
            self._handle_consumer(received, to_feeder)
            self._serve(to_feeder)
        finally:
            self._stop_workers()

    def _prepare(self) -> None:
        """Do here what all forks need, so that it is done only once."""
        job = self._job
        system.use_cpus(job.cpus)
        os.environ.update(ONE_THREAD)
        multiprocessing.current_process().daemon = False  # a daemon may have no children
        system.adopt_orphans()
        if not job.adopts_decoders:
            if job.source.traits.runs_user_code:  # the built-in datasets call no numerical library
                worker_group.use_one_thread()
            system.keep_freed_memory()
            import_hooks(job)
        gc.freeze()

    def _serve(self, to_feeder: Channel) -> None:
        """Serve the feeder until it dies, or until the consumer stops the workers or dies."""
        while os.getppid() == self._parent:
            sentinels = [child.sentinel for child in self._children]
            ready = wait_for([*self._own_channels, *self._adopted.links, *sentinels], EXIT_CHECK)
            self._adopted.forget_ended(ready)
            if self._control in ready:
                self._handle_consumer(self._control.receive(), to_feeder)
            if self._is_interrupted():
                error = WorkersInterrupted("Ctrl-C has stopped the workers.")
                return self._control.send(FatalError.of(error))
            if to_feeder in ready:
                try:
                    self._handle_feeder(to_feeder)
                except EOFError:
                    if not self._feeder:  # the thread ends only when the consumer has hung up
                        return
                    wait_for([self._control, self._feeder.sentinel], EXIT_CHECK)
            if self._feeder and self._feeder.exitcode is not None:
                fate = describe_exit(self._feeder.exitcode)
                text = f"The feeder process, which runs the dataset's read(), {fate}."
                return self._control.send(FatalError.of(text))
            self._report_exits(to_feeder)

    def _is_interrupted(self) -> bool:
        """Return whether Ctrl-C has ended the loop, whose traceback may still hold the iterator.

        Decoders that cannot be replaced take the signal themselves, and a script may ignore it.
        """
        if self._job.source.traits.is_stateful:
            return bool(_interrupts) and not self._adopted.links
        return bool(_interrupts) and self._job.stops_at_ctrl_c

    def _handle_consumer(self, received: list[Message], to_feeder: Channel) -> None:
        """Learn which decoders the consumer has started, and which of them have ended."""
        for message in received:
            if isinstance(message, DecoderWaiting):
                self._adopted.add(message)
            elif isinstance(message, DecoderExited):
                to_feeder.send(message)

    def _handle_feeder(self, to_feeder: Channel) -> None:
        """Start and kill decoders as the feeder asks."""
        for message in to_feeder.receive():
            if isinstance(message, StartDecoder) and self._job.adopts_decoders:
                self._adopted.request(message)
            elif isinstance(message, StartDecoder):
                channel = Channel.from_fd(message.fd)
                target = functools.partial(run_decoder, worker_id=message.worker_id)
                self._decoders[message.worker_id] = self._fork("decoder", target, channel)
            elif isinstance(message, KillDecoder):
                self._adopted.kill(message.worker_id)
                if decoder := self._decoders.get(message.worker_id):
                    decoder.kill()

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

    def _stop_workers(self) -> None:
        """Give the children GRACE seconds to exit, and then kill and reap them all."""
        self._status_table.stop()
        self._adopted.stop_waiting()
        for channel in self._own_channels[1:]:
            channel.hang_up()
            channel.close()
        deadline = time.monotonic() + GRACE
        while running := [child.sentinel for child in self._children if child.exitcode is None]:
            if time.monotonic() > deadline:
                break
            if wait_for(running, EXIT_CHECK):
                time.sleep(_EXIT_DELAY)
        for child in self._children:
            child.kill()
        for child in self._children:
            child.join()
        if self._feeder_thread:
            self._feeder_thread.join(GRACE)
        _kill_orphans()
        self._outlast_adopted()

    def _outlast_adopted(self) -> None:
        """Wait for the adopted decoders. It is the consumer that ends them, unless it has gone."""
        deadline = math.inf
        while self._adopted.links and time.monotonic() < deadline:
            self._adopted.forget_ended(wait_for(self._adopted.links, EXIT_CHECK))
            if os.getppid() != self._parent or self._is_interrupted():
                deadline = min(deadline, time.monotonic() + GRACE)
        self._adopted.kill_all()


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


class _Adopted(NamedTuple):
    link: Channel  # it gets end-of-file when the decoder has ended
    pid: int


class AdoptedDecoders:
    """The decoders that the consumer starts, as `contexts.py` describes.

    It connects each to the feeder, and kills it if the consumer cannot.
    """

    def __init__(self, control: Channel, status_table_fd: int) -> None:
        self._control, self._status_table_fd = control, status_table_fd
        self._running: dict[int, _Adopted] = {}
        self._requests: dict[int, StartDecoder] = {}  # whose decoder has not arrived yet
        self._connected: set[int] = set()  # the ids that have had a decoder

    @property
    def links(self) -> list[Channel]:
        """The links of the decoders that are running."""
        return [decoder.link for decoder in self._running.values()]

    def add(self, message: DecoderWaiting) -> None:
        self._forget(message.worker_id)
        self._running[message.worker_id] = _Adopted(Channel.from_fd(message.fd), message.pid)
        self._connect(message.worker_id)

    def request(self, message: StartDecoder) -> None:
        """Give the feeder's socket to a decoder. The consumer starts the first ones unasked."""
        self._requests[message.worker_id] = message
        if message.worker_id in self._connected:
            self._control.send(DecoderWanted(message.worker_id))
        else:
            self._connect(message.worker_id)

    def kill(self, worker_id: int) -> None:
        if decoder := self._running.get(worker_id):
            with suppress(ProcessLookupError):
                os.kill(decoder.pid, signal.SIGKILL)

    def kill_all(self) -> None:
        for worker_id in self._running:
            self.kill(worker_id)

    def stop_waiting(self) -> None:
        """Have the decoders that still wait for the feeder's socket exit."""
        for request in self._requests.values():
            os.close(request.fd)
        self._requests.clear()
        for decoder in self._running.values():
            decoder.link.finish_sending()

    def forget_ended(self, readable: Container[object]) -> None:
        for worker_id, decoder in list(self._running.items()):
            if decoder.link in readable:  # a decoder sends nothing on its link
                self._forget(worker_id)

    def _forget(self, worker_id: int) -> None:
        if decoder := self._running.pop(worker_id, None):
            decoder.link.close()

    def _connect(self, worker_id: int) -> None:
        if worker_id in self._running and worker_id in self._requests:
            link, request = self._running[worker_id].link, self._requests.pop(worker_id)
            link.post(StatusTable(self._status_table_fd))
            link.send(request)
            os.close(request.fd)
            self._connected.add(worker_id)
