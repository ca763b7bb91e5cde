"""Sends messages over Unix sockets and waits for them, with no lock and no thread."""

from __future__ import annotations

import errno
import os
import select
import selectors
import socket
import struct
import time
import typing
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from ... import system
from .messages import Message

_HEADER = struct.Struct("=BQ")  # kind, bytes that follow
_FD = struct.Struct("i")
_FD_SPACE = socket.CMSG_SPACE(_FD.size)
_TRUNCATED = int(socket.MSG_CTRUNC)  # arithmetic on the enum is slow

# macOS gives these errors, and does not block, when a descriptor does not fit the socket's buffer.
_NO_ROOM = (errno.EMSGSIZE, errno.ENOBUFS)
_RETRY_DELAY = 0.001  # seconds; poll() would not wait, because plain bytes still fit


class _Codec(NamedTuple):
    """How one kind of message is encoded: its integers, the lengths of its bytes, and those."""

    number: int
    kind: Any
    integers: int
    record: struct.Struct  # of the integers and the lengths
    has_fd: bool


def _codec(number: int, kind: Any) -> _Codec:
    types = list(typing.get_type_hints(kind).values())
    record = struct.Struct(f"={len(types)}q")
    return _Codec(number, kind, types.count(int), record, kind._fields[:1] == ("fd",))


_CODECS = [_codec(number, kind) for number, kind in enumerate(typing.get_args(Message))]
_CODEC_OF = {codec.kind: codec for codec in _CODECS}


class Channel:
    """One end of a two-way connection. It gets end-of-file when the other side dies."""

    def __init__(self, endpoint: socket.socket) -> None:
        endpoint.setblocking(True)  # whatever socket.setdefaulttimeout says
        endpoint.set_inheritable(False)
        self._socket = endpoint
        self._inbox = bytearray()
        self._fds: deque[int] = deque()
        self._outbox: deque[tuple[bytearray, int | None]] = deque()

    @classmethod
    def pair(cls) -> tuple[Channel, Channel]:
        system.fill_standard_descriptors()
        one, other = socket.socketpair()
        return cls(one), cls(other)

    @classmethod
    def from_fd(cls, fd: int) -> Channel:
        return cls(socket.socket(fileno=fd))

    def __enter__(self) -> Channel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.hang_up()
        self.close()

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def has_unsent(self) -> bool:
        return bool(self._outbox)

    def post(self, message: Message) -> None:
        """Queue a message for `flush`. The caller must still close any descriptor in it."""
        codec = _CODEC_OF[type(message)]
        values: Any = message
        numbers, parts = values[: codec.integers], values[codec.integers :]
        if codec.has_fd or not self._outbox:
            self._outbox.append((bytearray(), os.dup(values.fd) if codec.has_fd else None))
        body = b"".join([codec.record.pack(*numbers, *map(len, parts)), *parts])
        pending, _ = self._outbox[-1]
        pending += _HEADER.pack(codec.number, len(body)) + body

    def flush(self, *, wait: bool = True) -> None:
        """Send the queued messages. If the peer is dead, only `receive` reports that."""
        is_cramped = False
        while self._outbox:
            self._set_waiting(wait)
            pending, fd = self._outbox[0]
            data = pending[:1] if is_cramped else pending
            try:
                if fd is None:
                    sent = self._socket.send(data, system.NO_SIGPIPE)
                else:
                    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _FD.pack(fd))]
                    sent = self._socket.sendmsg([data], rights, system.NO_SIGPIPE)
            except BlockingIOError:
                return
            except ConnectionError:
                sent = len(pending)
            except OSError as error:
                if error.errno not in _NO_ROOM:
                    raise
                if is_cramped:
                    time.sleep(_RETRY_DELAY)
                    if not wait:
                        return
                is_cramped = True
                continue
            is_cramped = False
            del pending[:sent]
            self._outbox.popleft()
            if pending:
                self._outbox.appendleft((pending, None))
            if fd is not None:
                os.close(fd)

    def send(self, message: Message) -> None:
        """Queue a message, and wait until everything queued has been sent."""
        self.post(message)
        self.flush()

    def receive(self, *, wait: bool = True) -> list[Message]:
        """Read once, and return the messages now complete. Raises EOFError if the peer is gone."""
        try:
            self._set_waiting(wait)
            data, rights, flags, _ = self._socket.recvmsg(1 << 16, _FD_SPACE)
        except BlockingIOError:
            return []
        except ConnectionError:
            raise EOFError from None
        for _, _, packed in rights:
            for (fd,) in _FD.iter_unpack(packed):
                self._fds.append(fd)
                os.set_inheritable(fd, False)
        if flags & _TRUNCATED:
            raise OSError("too many open files to receive shared memory: raise `ulimit -n`")
        if not data:
            raise EOFError
        self._inbox += data
        return self._parse()

    def drain(self) -> Iterator[Message]:
        """Yield every complete message that has arrived, without waiting."""
        while wait_for([self], 0):
            yield from self.receive(wait=False)

    def _set_waiting(self, wait: bool) -> None:
        """Set the blocking mode. POSIX does not define MSG_DONTWAIT for sending."""
        if wait != self._socket.getblocking():
            self._socket.setblocking(wait)

    def _parse(self) -> list[Message]:
        """Remove and return the complete messages in the inbox."""
        inbox, messages, start = self._inbox, [], 0
        while len(inbox) - start >= _HEADER.size:
            number, size = _HEADER.unpack_from(inbox, start)
            body = start + _HEADER.size
            if len(inbox) < body + size:
                break
            codec = _CODECS[number]
            values = list(codec.record.unpack_from(inbox, body))
            start = body + codec.record.size
            for place in range(codec.integers, len(values)):
                length = values[place]
                values[place] = bytes(inbox[start : start + length])
                start += length
            if codec.has_fd:
                values[0] = self._fds.popleft()
            messages.append(codec.kind._make(values))
        del inbox[:start]
        return messages

    def finish_sending(self) -> None:
        """Give the peer end-of-file. This end can still receive."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def hang_up(self) -> None:
        """Give both sides end-of-file, even if a forked process holds a copy of this end."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def discard_unread(self) -> None:
        """After `hang_up`, drop unread rings, which a fork's copy of this end would keep."""
        with suppress(OSError):
            self._set_waiting(False)
            while self._socket.recv(1 << 16):  # the kernel closes the descriptors
                pass

    def close(self) -> None:
        """Close this process's copy only."""
        self._socket.close()
        for fd in (*self._fds, *(fd for _, fd in self._outbox if fd is not None)):
            os.close(fd)
        self._fds.clear()
        self._outbox.clear()


def wait_for(sources: Sequence[Channel | int], seconds: float | None) -> list[Any]:
    """Wait up to `seconds`, and return the channels and descriptors that are readable.

    It also returns early when a channel with unsent messages can send again.
    """
    poll, by_fd = select.poll(), {}
    for source in sources:
        by_fd[source if isinstance(source, int) else source.fileno()] = source
        has_unsent = isinstance(source, Channel) and source.has_unsent
        poll.register(source, select.POLLIN | (select.POLLOUT if has_unsent else 0))
    ready = {fd for fd, events in poll.poll(seconds and seconds * 1000) if events != select.POLLOUT}
    return [source for fd, source in by_fd.items() if fd in ready]


class Source(Protocol):
    """Anything that has a descriptor to wait for."""

    def fileno(self) -> int: ...


class ChannelPoller:
    """Waits for several sources at once, and sends to channels without blocking."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._handlers: dict[Source, Callable[[], None]] = {}
        self._backlogged: set[Channel] = set()
        self._awaiting_room: set[Channel] = set()

    def watch(self, source: Source, handler: Callable[[], None]) -> None:
        """Have `wait` call `handler` whenever `source` is readable."""
        self._handlers[source] = handler
        self._selector.register(source, selectors.EVENT_READ, source)

    def forget(self, channel: Channel) -> None:
        """Stop watching a channel, and stop sending to it."""
        self._backlogged.discard(channel)
        self._awaiting_room.discard(channel)
        if self._handlers.pop(channel, None):
            self._selector.unregister(channel)

    def post(self, channel: Channel, message: Message) -> None:
        """Queue a message for `flush`. It is dropped if the channel is not being watched."""
        if channel in self._handlers:
            channel.post(message)
            self._backlogged.add(channel)

    def flush(self) -> None:
        """Send what fits without blocking. `wait` returns when the rest can be sent."""
        for channel in list(self._backlogged):
            channel.flush(wait=False)
            if not (is_full := channel.has_unsent):
                self._backlogged.remove(channel)
            if is_full != (channel in self._awaiting_room):
                self._awaiting_room ^= {channel}
                writing = selectors.EVENT_WRITE if is_full else 0
                self._selector.modify(channel, selectors.EVENT_READ | writing, channel)

    def close(self) -> None:
        self._selector.close()
        self._handlers.clear()

    def wait(self, seconds: float) -> None:
        """Wait up to `seconds`, and run the handlers of the sources that are readable."""
        for key, events in self._selector.select(seconds):
            # An earlier handler may have forgotten this source.
            if events & selectors.EVENT_READ and (handler := self._handlers.get(key.data)):
                handler()
