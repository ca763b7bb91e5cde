"""Postpones Ctrl-C and SIGTERM during short steps that must not be left half done."""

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
from dataclasses import dataclass

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass
class _Recorder:
    """A signal handler that stands in for another."""

    arrived: list[int]
    replaced: object

    def __call__(self, number: int, frame: object) -> None:
        self.arrived.append(number)


def raises_at_ctrl_c() -> bool:
    """Return whether SIGINT has Python's own handler, even if that is postponed just now."""
    handler: object = signal.getsignal(signal.SIGINT)
    while isinstance(handler, _Recorder):
        handler = handler.replaced
    return handler is signal.default_int_handler


@contextmanager
def _recorded(arrived: list[int]) -> Iterator[None]:
    """Within the block, append stop signals to `arrived` and do not run their handlers."""
    # Blocking the signals would not do: another thread would take them, and Python would still
    # run their handlers in this one.
    handlers = {}
    try:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, _Recorder(arrived, handler))
        yield
    finally:
        for number, handler in reversed(handlers.items()):
            signal.signal(number, handler)


@contextmanager
def postponed() -> Iterator[None]:
    """Postpone stop signals: their handlers run only after the block has ended."""
    arrived: list[int] = []
    try:
        with _recorded(arrived):
            yield
    finally:
        for number in dict.fromkeys(arrived):
            _thread.interrupt_main(signal.Signals(number))


class Finalizer:
    """Like `weakref.finalize`, but it loses no Ctrl-C and does nothing in a forked child.

    Python prints and drops any exception from a weak reference's callback. So the callback here is
    a generator that already waits inside its `try`. It sends the signal again when it has finished.
    """

    def __init__(self, owner: object, cleanup: Callable[[], None], *, at_exit: bool) -> None:
        self._cleanup: Callable[[], None] | None = cleanup
        self._pid = os.getpid()
        self.at_exit = at_exit
        callback = self._await_collection()
        next(callback)
        _pending[self] = weakref.ref(owner, callback.send)

    def cancel(self) -> None:
        """Drop the cleanup without running it."""
        self._cleanup = None
        _pending.pop(self, None)

    def run(self) -> None:
        """Run the cleanup now, unless it has run already or was cancelled."""
        cleanup = self._cleanup
        self.cancel()
        if cleanup and os.getpid() == self._pid:
            cleanup()

    def _await_collection(self) -> Generator[object, object, None]:
        """Wait at the first `yield` until the owner is collected, and then run the cleanup."""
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
    """Return an object that sends the signal again when it is dropped.

    Its destructor is C code that runs after the callback, so the user's code gets the signal.
    """
    resend = functools.partial(_thread.interrupt_main, signal.Signals(number))
    return type("Resend", (), {"__del__": staticmethod(resend)})()


_pending: dict[Finalizer, weakref.ref[object]] = {}
_is_exiting = False


def is_exiting() -> bool:
    """Return whether finalizers are running because the program ends."""
    return _is_exiting


@atexit.register
def finish() -> None:
    """At exit, run the finalizers that asked for it, and cancel the others."""
    global _is_exiting
    _is_exiting = True
    for finalizer in list(_pending):
        if finalizer.at_exit:
            finalizer.run()
    for finalizer in list(_pending):
        finalizer.cancel()
