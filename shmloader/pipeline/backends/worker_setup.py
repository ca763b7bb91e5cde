"""What a new worker process does about signals and thread pools."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Iterable

from ...interrupts import STOP_SIGNALS
from .worker_group import ONE_THREAD

# These come from a process's own timers, as when a dataset times itself out.
_TIMERS = {signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF}
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


def consumer_signals() -> list[int]:
    """Return the stop signals, and any others that this process has a Python handler for."""
    handled = (number for number in signal.valid_signals() if callable(signal.getsignal(number)))
    return sorted(map(int, {*STOP_SIGNALS, *handled} - _TIMERS))


def ignore_signals(signals: Iterable[int]) -> None:
    """Ignore these signals in a worker, so that only the consumer reacts to them.

    Terminals and job schedulers signal the whole process group, but the loop may go on. Its
    handlers may save a checkpoint, so they must not run here. An empty handler is used because
    programs that a dataset starts would inherit SIG_IGN.
    """
    signal.set_wakeup_fd(-1)
    for number in signals:
        # An ignored fault would repeat for ever.
        signal.signal(number, signal.SIG_DFL if number in _FAULTS else lambda *_: None)
        signal.siginterrupt(number, False)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignoring it would hide exit codes


def use_one_thread() -> None:
    """Limit the thread pools of numerical libraries to one thread."""
    import threadpoolctl

    os.environ.update(ONE_THREAD)
    threadpoolctl.threadpool_limits(1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)
