"""Keeps Ctrl-C and SIGTERM out of the short stretches that must not be left half done."""

from __future__ import annotations

import _thread
import atexit
import functools
import os
import signal
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def _recorded(arrived: list[int]) -> Iterator[None]:
    # Blocking the signals would not do: another thread would take them, and Python would still
    # run their handlers in this one.
    handlers = {}
    try:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, lambda received, _: arrived.append(received))
        yield
    finally:
        for number, handler in reversed(handlers.items()):
            signal.signal(number, handler)


@contextmanager
def postponed() -> Iterator[None]:
    """Run the handlers of signals that arrive in the block after it."""
    arrived: list[int] = []
    try:
        with _recorded(arrived):
            yield
    finally:
        for number in dict.fromkeys(arrived):
            _thread.interrupt_main(signal.Signals(number))


class Finalizer:
    """`weakref.finalize`, except that it loses no Ctrl-C and does nothing in a forked child.

    Python prints and drops whatever a weak reference's callback raises. So the callback is a
    generator that already waits inside its `try`, and it sends the signal again on its way out.
    """

    def __init__(self, owner: object, cleanup: Callable[[], None], *, at_exit: bool) -> None:
        self._cleanup: Callable[[], None] | None = cleanup
        self._pid = os.getpid()
        self.at_exit = at_exit
        callback = self._await_collection()
        next(callback)
        _pending[self] = weakref.ref(owner, callback.send)

    def cancel(self) -> None:
        self._cleanup = None
        _pending.pop(self, None)

    def run(self) -> None:
        cleanup = self._cleanup
        self.cancel()
        if cleanup and os.getpid() == self._pid:
            cleanup()

    def _await_collection(self) -> Generator[object, object, None]:
        arrived: list[int] = []
        try:
            yield None
            with _recorded(arrived):
                self.run()
        except KeyboardInterrupt:
            arrived.append(signal.SIGINT)
            self.run()
        yield _resend_when_dropped(arrived[0]) if arrived else None


def _resend_when_dropped(number: int) -> object:
    """Its destructor is C code, which runs once the callback has returned to the user's code."""
    resend = functools.partial(_thread.interrupt_main, signal.Signals(number))
    return type("Resend", (), {"__del__": staticmethod(resend)})()


_pending: dict[Finalizer, weakref.ref[object]] = {}


@atexit.register
def _finish() -> None:
    for finalizer in list(_pending):
        if finalizer.at_exit:
            finalizer.run()
    for finalizer in list(_pending):
        finalizer.cancel()
