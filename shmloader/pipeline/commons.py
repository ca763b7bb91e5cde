"""What the workers in one process have in common. With threads, that is all of them."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable

from ..errors import WorkerError
from ..memory.ring import Ring
from .messages import BatchRing, ReadRing


class Commons:
    def __init__(self) -> None:
        self._rings: dict[int | None, Ring] = {}
        self._threads: list[threading.Thread] = []

    def map(self, message: ReadRing | BatchRing) -> Ring:
        """Closes the message's descriptor. A ring mapped twice would fault each page in twice."""
        key = message.first_slot if isinstance(message, ReadRing) else None
        try:
            return self._rings.get(key) or self._rings.setdefault(
                key, Ring(message.fd, message.slots, message.slot_bytes)
            )
        finally:
            os.close(message.fd)

    def forget_rings(self) -> None:
        self._rings = {}

    def start_thread(self, role: str, work: Callable[[], None], option: str) -> threading.Thread:
        thread = threading.Thread(None, work, f"shmloader-{role}", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            raise WorkerError(f"Cannot start a {role} thread ({error}). Lower {option}.") from None
        self._threads.append(thread)
        return thread

    @property
    def owns_this_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def join_others(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for thread in self._threads:  # which may still grow
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))
