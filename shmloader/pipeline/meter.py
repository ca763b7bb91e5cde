"""Where the workers' time goes. The feeder sees every change of state, so it keeps the clock."""

from __future__ import annotations

import operator
import time

from .. import system
from .intake import Intake
from .messages import Usage
from .pool import DecoderPool
from .scheduler import Scheduler


class Meter:
    def __init__(self, scheduler: Scheduler, intake: Intake, decoders: DecoderPool) -> None:
        self._scheduler = scheduler
        self._intake = intake
        self._decoders = decoders
        self._levels: tuple[int, ...] = (0,) * 10
        self.restart(0)

    def restart(self, mark: int) -> None:
        self._mark = mark
        self._since = time.monotonic_ns()
        self._totals = [0] * len(self._levels)
        self._peaks = self._levels[-2:]
        self._counted = self._counters()

    def observe(self) -> None:
        """Note the state that will hold until the next call. The order is that of Usage."""
        self._advance()
        scheduler, readers, decoders = self._scheduler, self._intake.readers, self._decoders
        idle_readers, idle_decoders = readers.idle, decoders.idle
        blocked_readers = idle_readers if scheduler.has_unread else 0
        starved = bool(idle_decoders) and scheduler.a_batch_slot_awaits_reads
        blocked_decoders = idle_decoders if scheduler.lacks_a_batch_slot and not starved else 0
        read_slots, batch_slots = scheduler.slots_in_use
        self._levels = (
            1,
            readers.count - idle_readers,
            idle_readers - blocked_readers,
            blocked_readers,
            decoders.count - idle_decoders,
            idle_decoders - blocked_decoders,
            blocked_decoders,
            idle_decoders if starved and idle_readers < readers.count else 0,
            read_slots,
            batch_slots,
        )
        self._peaks = max(self._peaks[0], read_slots), max(self._peaks[1], batch_slots)

    def take(self) -> Usage:
        self._advance()
        counts = map(operator.sub, self._counters(), self._counted)
        restarts = self._decoders.take_restarts()
        usage = Usage(self._mark, restarts, *self._peaks, *self._totals, *counts)
        self.restart(self._mark)
        return usage

    def _counters(self) -> tuple[int, ...]:
        from_disk = system.disk_bytes() + self._decoders.disk_bytes
        return self._intake.bytes_read, from_disk, self._decoders.blocked, self._decoders.cpu_time

    def _advance(self) -> None:
        now = time.monotonic_ns()
        elapsed, self._since = now - self._since, now
        self._totals = [
            total + level * elapsed for total, level in zip(self._totals, self._levels, strict=True)
        ]
