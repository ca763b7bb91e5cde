"""Keeps Ctrl-C and SIGTERM out of the short stretches that must not be left half done."""

from __future__ import annotations

import _thread
import functools
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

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


def when_collected(owner: object, cleanup: Callable[[], None], *, at_exit: bool) -> Any:
    """`weakref.finalize`, except that it loses no Ctrl-C and does nothing in a forked child."""
    finalizer = weakref.finalize(owner, _clean_up, os.getpid(), cleanup)
    finalizer.atexit = at_exit
    return finalizer


def _clean_up(pid: int, cleanup: Callable[[], None]) -> object:
    if os.getpid() != pid:
        return None
    arrived: list[int] = []
    with _recorded(arrived):
        cleanup()
    if not arrived:
        return None
    # Python prints and drops what a finalizer raises. This object's destructor is C code that
    # runs once the finalizer has returned, so the signal lands in the user's code.
    resend = functools.partial(_thread.interrupt_main, signal.Signals(arrived[0]))
    return type("Resend", (), {"__del__": staticmethod(resend)})()
