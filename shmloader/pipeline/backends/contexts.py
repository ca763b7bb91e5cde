"""Starts and stops decoders as PyTorch does its workers: as `multiprocessing` processes.

They are children of the consumer, so the standard library decides what each start method means:
whether the script is imported again, how the dataset is pickled, and what runs at the end. The
supervisor still runs the feeder. It has a socket to each decoder, called its link, over which it
sends the feeder's socket.
"""

from __future__ import annotations

import functools
import gc
import multiprocessing.util
import os
import pickle
import socket
import weakref
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from ... import interrupts, system
from ..decoder import run_decoder
from ..fetcher import import_hooks
from ..ipc.channel import Channel
from ..ipc.messages import DecoderExited, DecoderWaiting, Message, StartDecoder, StatusTable
from ..ipc.status_table import WorkerStatusTable
from ..job import Job, Launch
from . import worker_group
from .pickling import ByValue, dump_job
from .processes import ProcessWorkers
from .worker_group import GRACE

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess


class ContextWorkers(ProcessWorkers):
    """A WorkerGroup whose decoders the consumer starts, in `start_decoders`."""

    def __init__(self, job: Job, launch: Launch) -> None:
        self._launch, self._decoders = launch, dict[int, "BaseProcess"]()
        # A program that does not fork its workers may not be safe to fork at all.
        forks = launch.method == "fork"
        super().__init__(job, None if forks else dump_job(job.for_feeder()))
        self.context = launch.method
        # At exit, multiprocessing sends SIGTERM and waits. Decoders that ignore it must stop first.
        self._at_exit = multiprocessing.util.Finalize(None, interrupts.finish, exitpriority=0)
        if job.source.traits.is_stateful:
            self._at_exit.cancel()

    @property
    def processes(self) -> list[BaseProcess]:
        return [self._decoders[worker_id] for worker_id in sorted(self._decoders)]

    def start_decoders(self, job: Job, worker_ids: range) -> None:
        import_hooks(job)
        for worker_id in worker_ids:
            link, their_link = socket.socketpair()
            with link, their_link:
                decoder = self._decoders[worker_id] = self._start(job, worker_id, link, their_link)
                self.control.send(DecoderWaiting(link.fileno(), worker_id, decoder.pid or 0))

    def _start(
        self, job: Job, worker_id: int, link: socket.socket, their_link: socket.socket
    ) -> BaseProcess:
        def start(given: object) -> BaseProcess:
            arguments = [given], worker_id, their_link, link if forks else None
            decoder: BaseProcess = self._launch.context.Process(target=_main, args=arguments)
            decoder.daemon = True
            decoder.start()
            if not job.source.traits.is_stateful:  # it ignores SIGTERM
                kill = functools.partial(type(decoder).kill, weakref.proxy(decoder))
                decoder.terminate = kill  # type: ignore[method-assign]
            return decoder

        forks = self._launch.method == "fork"
        try:
            return start(job)
        except (pickle.PicklingError, AttributeError):
            if job.source.traits.is_exact:
                raise
        return start(ByValue(job))  # it has a lambda or a local class

    def report_exits(self) -> None:
        for worker_id, decoder in list(self._decoders.items()):
            if (code := decoder.exitcode) is not None:
                self._decoders.pop(worker_id).join()  # multiprocessing keeps it until then
                self.control.send(DecoderExited(worker_id, code))

    def stop(self) -> None:
        """Wait for each decoder in turn, as PyTorch does. At exit, it ends them at once."""
        self._at_exit.cancel()
        self.control.finish_sending()
        self.feeder.hang_up()
        decoders, self._decoders = self.processes, {}
        if not interrupts.is_exiting() or self._launch.waits_at_exit:
            for decoder in decoders:
                decoder.join(GRACE)
        for decoder in decoders:
            decoder.terminate()
        for decoder in decoders:
            decoder.join(GRACE)
            decoder.kill()
            decoder.join()
        super().stop()


def _main(
    holder: list[Job], worker_id: int, link: socket.socket, other_end: socket.socket | None
) -> None:
    """Run a decoder. The job comes in a list, so that the Process object does not keep it alive.

    Only a fork has `other_end`, which is the supervisor's end of the link.
    """
    link.set_inheritable(False)  # a program that the dataset starts must not keep it open
    if other_end:
        other_end.close()
        gc.freeze()  # collecting inherited objects would run their finalizers, and copy pages
    with suppress(KeyboardInterrupt):
        _decode(holder.pop(), worker_id, Channel(link))
    gc.collect(0 if other_end else 2)  # or a dataset in a cycle would not flush its files


def _decode(job: Job, worker_id: int, link: Channel) -> None:
    system.use_cpus(job.cpus)
    system.keep_freed_memory()
    if job.source.traits.has_own_file_positions:
        system.unshare_read_positions()
    if not job.source.traits.is_stateful:
        worker_group.ignore_signals(worker_group.consumer_signals())
        if job.source.traits.runs_user_code:
            worker_group.use_one_thread()
    status_table, feeder = _connect(job, link)
    # End-of-file on these two means that this process is gone, so it must come no sooner or later.
    kept = [os.dup(channel.fileno()) for channel in (link, feeder)]
    os.register_at_fork(after_in_child=lambda: _close_in_fork(kept, link, feeder))
    with closing(link), closing(feeder):
        run_decoder(job, status_table, feeder, worker_id)


def _connect(job: Job, link: Channel) -> tuple[WorkerStatusTable, Channel]:
    """Wait for the status table and the feeder's socket."""
    received: list[Message] = []
    try:
        while len(received) < 2:
            received += link.receive()
    except EOFError:  # the workers are stopping already, but `worker_init_fn` must still run
        return WorkerStatusTable(job.most_decoders), link
    table, start = received
    assert isinstance(table, StatusTable) and isinstance(start, StartDecoder)
    try:
        return WorkerStatusTable(job.most_decoders, table.fd), Channel.from_fd(start.fd)
    finally:
        os.close(table.fd)


def _close_in_fork(fds: list[int], *channels: Channel) -> None:
    while fds:
        os.close(fds.pop())
    for channel in channels:
        channel.close()
