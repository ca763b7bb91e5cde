"""The feeder's one blocking wait, and sending that never blocks."""

from __future__ import annotations

import selectors
from collections.abc import Callable
from typing import Protocol

from .channel import Channel
from .messages import Message


class Source(Protocol):
    def fileno(self) -> int: ...


class ChannelPoller:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._handlers: dict[Source, Callable[[], None]] = {}
        self._backlogged: set[Channel] = set()

    def watch(self, source: Source, handler: Callable[[], None]) -> None:
        self._handlers[source] = handler
        self._selector.register(source, selectors.EVENT_READ, source)

    def forget(self, channel: Channel) -> None:
        self._backlogged.discard(channel)
        if self._handlers.pop(channel, None):
            self._selector.unregister(channel)

    def post(self, channel: Channel, message: Message) -> None:
        if channel in self._handlers:
            channel.post(message)
            self._backlogged.add(channel)

    def flush(self) -> None:
        for channel in list(self._backlogged):
            channel.flush(wait=False)
            if not channel.has_unsent:
                self._backlogged.remove(channel)
            writing = selectors.EVENT_WRITE if channel.has_unsent else 0
            self._selector.modify(channel, selectors.EVENT_READ | writing, channel)

    def close(self) -> None:
        self._selector.close()
        self._handlers.clear()

    def wait(self, seconds: float) -> None:
        """Run the handlers of the sources that become readable."""
        for key, events in self._selector.select(seconds):
            # An earlier handler may have forgotten this source.
            if events & selectors.EVENT_READ and (handler := self._handlers.get(key.data)):
                handler()
