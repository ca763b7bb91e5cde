"""Measures how the workers spend their time. The feeder does this, as it sees every change."""

from __future__ import annotations

import operator
import time

from ... import system
from ...diagnostics.usage import Usage
from .decoder_pool import DecoderPool
from .read_stage import ReadStage
from .scheduler import Scheduler


class Meter:
    """Adds up the time that workers and slots spend in each state."""

    def __init__(self, scheduler: Scheduler, read_stage: ReadStage, decoders: DecoderPool) -> None:
        self._scheduler = scheduler
        self._read_stage = read_stage
        self._decoders = decoders
        self._levels: tuple[int, ...] = (0,) * 10
        self.restart(0)

    def restart(self, period: int) -> None:
        """Discard the totals, and measure from now for this epoch."""
        self._period = period
        self._since = time.monotonic_ns()
        self._totals = [0] * len(self._levels)
        self._peaks = self._levels[-2:]
        self._counted = self._counters()

    def observe(self) -> None:
        """Record the state that holds until the next call. The levels are in Usage's order."""
        scheduler, readers, decoders = self._scheduler, self._read_stage.readers, self._decoders
        idle_readers, idle_decoders = readers.idle, decoders.idle
        blocked_readers = idle_readers if scheduler.has_unread else 0
        starved = bool(idle_decoders) and scheduler.a_batch_slot_awaits_reads
        blocked_decoders = idle_decoders if scheduler.lacks_a_batch_slot and not starved else 0
        read_slots, batch_slots = scheduler.slots_in_use
        levels = (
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
        if levels != self._levels:
            self._advance()
            self._levels = levels
            self._peaks = max(self._peaks[0], read_slots), max(self._peaks[1], batch_slots)

    def take(self) -> Usage:
        """Return the usage since the last `take` or `restart`."""
        self._advance()
        counts = map(operator.sub, self._counters(), self._counted)
        restarts = self._decoders.take_restarts()
        usage = Usage(self._period, restarts, *self._peaks, *self._totals, *counts)
        self.restart(self._period)
        return usage

    def _counters(self) -> tuple[int, ...]:
        from_disk = system.disk_bytes() + self._decoders.disk_bytes
        return self._read_stage.bytes_read, from_disk, self._decoders.blocked

    def _advance(self) -> None:
        """Add the time since the last call to the totals, weighted by the current levels."""
        now = time.monotonic_ns()
        elapsed, self._since = now - self._since, now
        self._totals = [
            total + level * elapsed for total, level in zip(self._totals, self._levels, strict=True)
        ]
