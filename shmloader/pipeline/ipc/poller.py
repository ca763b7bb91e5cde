"""The feeder's one blocking wait, and sending that never blocks."""

from __future__ import annotations

import selectors
from collections.abc import Callable
from typing import Protocol

from .channel import Channel
from .messages import Message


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
