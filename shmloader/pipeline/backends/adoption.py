"""The supervisor's side of the decoders that the consumer starts. See `contexts.py`."""

from __future__ import annotations

import os
import signal
from contextlib import suppress
from typing import NamedTuple

from ..ipc.channel import Channel
from ..ipc.messages import DecoderWaiting, DecoderWanted, StartDecoder, StatusTable


class _Adopted(NamedTuple):
    link: Channel  # it gets end-of-file when the decoder has ended
    pid: int


class AdoptedDecoders:
    """Connects each such decoder to the feeder, and kills it if the consumer cannot."""

    def __init__(self, control: Channel, status_table_fd: int) -> None:
        self._control, self._status_table_fd = control, status_table_fd
        self._running: dict[int, _Adopted] = {}
        self._requests: dict[int, StartDecoder] = {}  # whose decoder has not arrived yet
        self._connected: set[int] = set()  # the ids that have had a decoder

    @property
    def fds(self) -> list[int]:
        """The links of the decoders that are running."""
        return [decoder.link.fileno() for decoder in self._running.values()]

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

    def forget_ended(self, readable: list[int]) -> None:
        for worker_id, decoder in list(self._running.items()):
            if decoder.link.fileno() in readable:  # a decoder sends nothing on its link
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
