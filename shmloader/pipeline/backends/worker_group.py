"""What all kinds of workers share: the consumer's view of them, and how a new process is set up."""

from __future__ import annotations

import os
import signal
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ...interrupts import STOP_SIGNALS
from ..ipc.channel import Channel
from ..job import Job

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

GRACE = 5.0  # seconds for a worker to finish its sample and exit, as in PyTorch
# Seconds between two looks at a process. A stray fork may keep its sockets and its sentinel open.
EXIT_CHECK = 0.2
NOTICE_AFTER = 30.0  # seconds; with no sample_timeout, a sample this slow is named in a warning

# Libraries read these when they load. One thread is enough, as there is a worker for each CPU.
ONE_THREAD = dict.fromkeys(
    [
        "OMP_NUM_THREADS",
        "OPENBLAS_NUM_THREADS",
        "MKL_NUM_THREADS",
        "VECLIB_MAXIMUM_THREADS",
        "NUMEXPR_NUM_THREADS",
        "OPENCV_FOR_THREADS_NUM",
    ],
    "1",
) | {"OMP_PROC_BIND": "false"}  # or every worker would pin itself to the first CPU

# These come from a process's own timers, as when a dataset times itself out.
_TIMERS = {signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF}
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


def slow_start(what: str, seconds: float) -> str:
    """Return the warning for a worker that does not finish starting."""
    return (
        f"{what} after {seconds:g} s. A forked worker waits for ever for any lock that another "
        'thread held at the fork. If that is the cause, pass multiprocessing_context="spawn".'
    )


class WorkerGroup(ABC):
    """The running workers of one pipeline. Start and stop them in `interrupts.postponed()`."""

    control: Channel  # to the supervisor
    feeder: Channel
    context: str | None = None  # the start method in effect

    @property
    def processes(self) -> list[BaseProcess]:
        """The decoders that are the consumer's own children. Usually it has none."""
        return []

    def start_decoders(self, job: Job, worker_ids: range) -> None:  # noqa: B027
        """Start such decoders. This may take long, so Ctrl-C must not be postponed for it."""

    def report_exits(self) -> None:  # noqa: B027
        """Tell the supervisor which of them have ended."""

    @abstractmethod
    def exit_code(self) -> int | None:
        """Return the supervisor's exit code, or None if it is still running."""

    @abstractmethod
    def stop(self) -> None:
        """Stop the workers. Idle ones exit at once, and busy ones get GRACE seconds."""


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
