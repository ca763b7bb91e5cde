"""What the consumer needs of its workers, whether they are processes or threads."""

from __future__ import annotations

from typing import Protocol

from ..ipc.channel import Channel

GRACE = 0.3  # seconds for workers to exit by themselves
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
)


def slow_start(what: str, seconds: float) -> str:
    """Return the warning for a worker that does not finish starting."""
    return (
        f"{what} after {seconds:g} s. A forked worker waits for ever for any lock that another "
        'thread held at the fork. If that is the cause, pass multiprocessing_context="spawn".'
    )


class WorkerGroup(Protocol):
    """The running workers of one pipeline. Start and stop them in `interrupts.postponed()`."""

    control: Channel  # to the supervisor
    feeder: Channel

    @property
    def context(self) -> str | None:
        """The `multiprocessing_context` in effect."""

    def exit_code(self) -> int | None:
        """Return the supervisor's exit code, or None if it is still running."""

    def stop(self) -> None:
        """Stop the workers within about a second, plus the time that killed ones take to exit."""
