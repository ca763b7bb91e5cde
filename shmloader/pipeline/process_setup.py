"""What the supervisor sets once, for every worker to inherit."""

from __future__ import annotations

import os
import signal
import sys

from ..interrupts import STOP_SIGNALS
from .job import Job

# Read by libraries as they load. There is a worker for each CPU already.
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
)


_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
# These come from a process's own timers, as when a dataset times itself out.
_TIMERS = {signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF}


def trainers_signals() -> list[int]:
    """Those that ask a job to stop, and any that this process has a Python handler for."""
    handled = (number for number in signal.valid_signals() if callable(signal.getsignal(number)))
    return sorted(map(int, {*STOP_SIGNALS, *handled} - _TIMERS))


def leave_signals_to_trainer(signals: list[int]) -> None:
    """Terminals and job schedulers signal the whole group. Workers live as long as the trainer.

    The trainer's handlers, which may save a checkpoint, must not run here. A handler that does
    nothing is used because SIG_IGN would pass on to programs that a dataset starts.
    """
    signal.set_wakeup_fd(-1)
    for number in signals:
        # A fault that is passed over repeats for ever.
        signal.signal(number, signal.SIG_DFL if number in _FAULTS else lambda *_: None)
        signal.siginterrupt(number, False)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignoring it would hide exit codes
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)


def use_one_thread(job: Job) -> None:
    os.environ.update(ONE_THREAD)
    if job.access.is_builtin:
        return  # calls none of these libraries
    import threadpoolctl

    threadpoolctl.threadpool_limits(1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)
