"""What stands in for SIGKILL when a decoder is a thread."""

from __future__ import annotations

import threading


class Dismissed(BaseException):
    """Ends a decoder. Not an Exception, which would pass for its sample's failure."""


class Leash:
    """A thread cannot be killed, but it can be kept from ever touching a slot again.

    The decoder holds the leash, and lets go only to run the dataset's code, which may never
    return. If the leash is cut in the meantime, it does not get it back.
    """

    def __init__(self) -> None:
        self._is_cut = False
        self._held = threading.Lock()
        self._held.acquire()

    def let_go(self) -> None:
        self._held.release()

    def take_up(self) -> None:
        self._held.acquire()
        if self._is_cut:
            raise Dismissed

    def cut(self) -> bool:
        """False while the decoder still holds it: ask again."""
        self._is_cut = True
        if is_free := self._held.acquire(blocking=False):
            self._held.release()
        return is_free
