"""What the consumer needs of its workers, whether they are processes or threads."""

from __future__ import annotations

from typing import Protocol

from ..ipc.channel import Channel

GRACE = 0.3  # seconds for workers to exit by themselves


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
