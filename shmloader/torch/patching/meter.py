"""Fills the counters of `stats()` for a loader that runs on one of PyTorch's iterators."""

from __future__ import annotations

import functools
import pickle
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from ... import interrupts, system
from ...diagnostics import decodes, timing
from ...diagnostics.counters import EpochCounters
from ...diagnostics.usage import Tally, Usage

_LONGEST_MESSAGE = 1 << 16  # bytes


class _Fetched(NamedTuple):
    samples: int
    tally: Tally
    usage: Usage


class FetchMeter:
    """Measures one iterator's batches, in whichever process loads them. No worker waits for it."""

    def __init__(self) -> None:
        self.samples = 0  # in the batch that is being loaded
        self._timer = timing.TaskTimer()
        self._inbox, self._outbox = socket.socketpair(type=socket.SOCK_DGRAM)
        for end in (self._inbox, self._outbox):
            end.setblocking(False)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16 * _LONGEST_MESSAGE)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 * _LONGEST_MESSAGE)
        close = functools.partial(_close, self._inbox, self._outbox)
        interrupts.Finalizer(self, close, at_exit=False)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Load one batch within this block. Its figures are sent to the training process."""
        started, cpu, from_disk = time.monotonic_ns(), time.thread_time_ns(), system.disk_bytes()
        with self._timer.task(epoch=0):
            yield
            timing.note_images(self.samples)
        wall, cpu = time.monotonic_ns() - started, time.thread_time_ns() - cpu
        from_disk = system.disk_bytes() - from_disk
        usage = Usage(decoding=wall, decoders_blocked=wall - cpu, disk_bytes=from_disk)
        counts = decodes.take()
        tally = Tally(counts.native, counts.pillow, 0, counts.full, self._timer.take())
        message = pickle.dumps(_Fetched(self.samples, tally, usage))
        if len(message) <= _LONGEST_MESSAGE:
            with suppress(OSError):  # the buffer is full
                self._outbox.send(message)

    def received(self) -> Iterator[_Fetched]:
        """Yield the figures that have arrived since the last call."""
        with suppress(OSError):  # there are no more
            while True:
                yield pickle.loads(self._inbox.recv(_LONGEST_MESSAGE))


def _close(*ends: socket.socket) -> None:
    for end in ends:
        end.close()


class IteratorMeter:
    """The training process's side of a FetchMeter. It times the loop's waits."""

    def __init__(
        self, parameters: Mapping[str, Any], on_epoch: Callable[[EpochCounters], None]
    ) -> None:
        """`parameters` are the loader's options, under the names that `stats()` gives them."""
        self.fetches = FetchMeter()
        self._parameters, self._on_epoch = parameters, on_epoch
        self._start_epoch()
        self._created: float | None = time.perf_counter()

    @contextmanager
    def waiting(self, *, is_first: bool) -> Iterator[None]:
        """Take a batch within this block. `is_first` says that it is the first of its epoch."""
        if is_first and self.counters.has_images:  # persistent workers keep their iterator
            self._start_epoch()
        # The first wait includes the start of the workers.
        asked, self._created = self._created or time.perf_counter(), None
        yield
        self.counters.add_batch(asked, samples=0)
        for fetched in self.fetches.received():
            self.counters.add(fetched.usage)
            self.counters.add_tally(fetched.tally)
            self.counters.add_batch(time.perf_counter(), fetched.samples)

    def _start_epoch(self) -> None:
        self.counters = EpochCounters(0, self._parameters)
        self._on_epoch(self.counters)
