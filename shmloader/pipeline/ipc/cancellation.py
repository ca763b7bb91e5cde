"""Cancels a decoder thread, so that it can never write to a slot again."""

from __future__ import annotations

import threading


class DecoderCancelled(BaseException):
    """Ends a decoder. It is not an Exception, because that would count as a failed sample."""


class CancellationToken:
    """Does for a decoder thread what SIGKILL does for a decoder process.

    The decoder holds the token while it may write to a slot. It releases the token to run the
    dataset's code, which may never return. After `cancel`, it cannot get the token back.
    """

    def __init__(self) -> None:
        self._is_cancelled = False
        self._held = threading.Lock()
        self._held.acquire()

    def release(self) -> None:
        """Allow cancellation. The decoder must not write to a slot until `acquire` returns."""
        self._held.release()

    def acquire(self) -> None:
        """Take the token back, or raise DecoderCancelled."""
        self._held.acquire()
        if self._is_cancelled:
            raise DecoderCancelled

    def cancel(self) -> bool:
        """Request cancellation. Returns True once the decoder has stopped writing."""
        self._is_cancelled = True
        if is_free := self._held.acquire(blocking=False):
            self._held.release()
        return is_free
