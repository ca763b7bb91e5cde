"""What the consumer needs of its workers, whether they are processes or threads."""

from __future__ import annotations

from typing import Protocol

from ..ipc.channel import Channel

GRACE = 0.3  # seconds for workers to leave by themselves


class WorkerGroup(Protocol):
    """Start and stop them with signals postponed."""

    control: Channel  # to the supervisor
    feeder: Channel

    @property
    def context(self) -> str | None:
        """The `multiprocessing_context` in effect."""

    def exit_code(self) -> int | None:
        """The supervisor's, once it has ended."""

    def stop(self) -> None:
        """Returns within about a second, whatever the workers are doing."""
