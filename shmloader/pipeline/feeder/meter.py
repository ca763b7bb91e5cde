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
        self._levels = Usage()  # how many workers or slots are in each state just now
        self.restart(0)

    def restart(self, period: int) -> None:
        """Discard the totals, and measure from now for this epoch."""
        self._period = period
        self._since = time.monotonic_ns()
        self._totals = [0] * len(self._levels)
        self._peak_read_slots, self._peak_batch_slots = self._scheduler.slots_in_use
        self._counted = self._counters()

    def observe(self) -> None:
        """Record the state that holds until the next call."""
        scheduler, readers, decoders = self._scheduler, self._read_stage.readers, self._decoders
        idle_readers, idle_decoders = readers.idle, decoders.idle
        blocked_readers = idle_readers if scheduler.has_unread else 0
        starved = bool(idle_decoders) and scheduler.a_batch_slot_awaits_reads
        blocked_decoders = idle_decoders if scheduler.lacks_a_batch_slot and not starved else 0
        read_slots, batch_slots = scheduler.slots_in_use
        levels = Usage(
            elapsed=1,
            reading=readers.count - idle_readers,
            readers_getting=idle_readers - blocked_readers,
            readers_putting=blocked_readers,
            decoding=decoders.count - idle_decoders,
            decoders_getting=idle_decoders - blocked_decoders,
            decoders_putting=blocked_decoders,
            decoders_starved=idle_decoders if starved and idle_readers < readers.count else 0,
            read_slots=read_slots,
            batch_slots=batch_slots,
        )
        if levels != self._levels:
            self._advance()
            self._levels = levels
            self._peak_read_slots = max(self._peak_read_slots, read_slots)
            self._peak_batch_slots = max(self._peak_batch_slots, batch_slots)

    def take(self) -> Usage:
        """Return the usage since the last `take` or `restart`."""
        self._advance()
        bytes_read, disk_bytes, blocked = map(operator.sub, self._counters(), self._counted)
        usage = Usage._make(self._totals)._replace(
            period=self._period,
            restarts=self._decoders.take_restarts(),
            peak_read_slots=self._peak_read_slots,
            peak_batch_slots=self._peak_batch_slots,
            bytes_read=bytes_read,
            disk_bytes=disk_bytes,
            decoders_blocked=blocked,
        )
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
