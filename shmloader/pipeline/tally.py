"""One epoch's running figures, and the verdict that they lead to."""

from __future__ import annotations

import operator
import time
from collections.abc import Mapping
from typing import Any

from .. import system
from ..stats import Parameters, RingStats, StageStats, Stats
from . import storage_advice
from .messages import Usage
from .sizing import RingSize

_KEEPS_UP = 0.1  # a loop that waits less than this share of its time is the slowest stage
_STARVED = 0.25  # decoders that wait for reads this much of the time have outrun the storage
_WARM_UP = 0.5e9  # nanoseconds; in less, any threads may use only one CPU
_GIL_ADVICE = (
    "Unless other programs have the CPUs, the decoder threads wait for the GIL: "
    'use backend="process", or free-threaded Python.'
)


class Tally:
    def __init__(
        self, epoch: int, parameters: Mapping[str, Any], storage: str | None = None
    ) -> None:
        self.storage = storage  # as Access names it
        self.parameters = dict(parameters)
        self._given = parameters  # with None for what the loader chooses
        self.usage = Usage()
        self.read_ring: RingSize | None = None
        self.batch_ring: RingSize | None = None
        self.images = self.copies = self.side_path_samples = self.pillow_fallbacks = 0
        self.cache_hits = self.cache_bytes = 0
        self._epoch = epoch
        self._batches = 0
        self._started = self._latest = time.perf_counter()
        self._first_batch: float | None = None
        self._waited = self._waited_for_first = 0.0

    def add(self, usage: Usage) -> None:
        mine = self.usage
        peaks = map(max, mine[2:4], usage[2:4])
        times = map(operator.add, mine[4:], usage[4:])
        self.usage = Usage(0, mine.restarts + usage.restarts, *peaks, *times)

    def waited_since(self, asked: float, *, delivered: bool) -> None:
        self._latest = time.perf_counter()
        self._waited += self._latest - asked
        self._batches += delivered
        if delivered and self._first_batch is None:
            self._first_batch, self._waited_for_first = self._latest - self._started, self._waited

    def stats(self, errors: int) -> Stats:
        usage, seconds = self.usage, self._latest - self._started
        bottleneck, advice = self._verdict()
        return Stats(
            epoch=self._epoch,
            images=self.images,
            batches=self._batches,
            seconds=seconds,
            images_per_second=self.images / seconds if seconds else 0.0,
            first_batch_seconds=self._first_batch,
            parameters=Parameters(self.parameters),
            readers=self._stage(
                "n_readers", usage.reading, usage.readers_getting, usage.readers_putting
            ),
            decoders=self._stage(
                "n_decoders", usage.decoding, usage.decoders_getting, usage.decoders_putting
            ),
            consumer=StageStats(1, max(0.0, seconds - self._waited), self._waited, 0.0),
            read_ring=self._ring(self.read_ring, usage.read_slots, usage.peak_read_slots),
            batch_ring=self._ring(self.batch_ring, usage.batch_slots, usage.peak_batch_slots),
            copies=self.copies,
            side_path_samples=self.side_path_samples,
            pillow_fallbacks=self.pillow_fallbacks,
            errors=errors,
            restarts=usage.restarts,
            bottleneck=bottleneck,
            advice=advice,
            bytes_read=usage.bytes_read,
            disk_bytes=usage.disk_bytes,
            read_from=storage_advice.read_from(usage, self.storage),
            cache_hits=self.cache_hits,
            cache_bytes=self.cache_bytes,
        )

    def _stage(self, count: str, *nanoseconds: int) -> StageStats:
        return StageStats(self.parameters.get(count) or 0, *(time / 1e9 for time in nanoseconds))

    def _ring(self, size: RingSize | None, slot_time: int, peak: int) -> RingStats | None:
        return RingStats(*size, slot_time / max(1, self.usage.elapsed), peak) if size else None

    def _verdict(self) -> tuple[str | None, str]:
        if self._first_batch is None:
            return None, "Load some batches first."
        usage = self.usage
        # The first batch's wait is start-up, which says nothing about the steady state.
        waited = self._waited - self._waited_for_first
        steady = self._latest - self._started - self._first_batch
        if not self.parameters.get("n_decoders"):
            times = {
                "storage": usage.reading,
                "decode": usage.decoding,
                "consumer": 1e9 * (steady - waited),
            }
            return max(times, key=times.__getitem__), "DataLoader overlaps the three stages."
        if waited < _KEEPS_UP * steady:
            return "consumer", "The loader keeps up: only a faster training step will help."
        if self._threads_wait_for_the_gil():
            return "decode", _GIL_ADVICE
        starved = usage.decoders_starved > _STARVED * (usage.decoders_starved + usage.decoding)
        if starved or self._getitem_waits_for_the_disk():
            return "storage", storage_advice.advice(
                usage, self.storage, self._given, splits=bool(self.read_ring)
            )
        return "decode", self._decode_advice()

    def _threads_wait_for_the_gil(self) -> bool:
        usage = self.usage
        if self.parameters["backend"] != "thread" or not system.has_gil():
            return False
        cpus = usage.decoders_cpu / max(1, usage.elapsed)
        if usage.decoders_blocked > _STARVED * usage.decoding:
            # With reading left to the readers, there is little else for a decoder to wait on. Else
            # it is the GIL if together they use about one CPU.
            return bool(self.read_ring) or 0.7 < cpus < 1.3
        # The kernel may queue the waiters behind the GIL's holder, where they do not count as
        # blocked. They still use only one CPU between them.
        waits = usage.decoders_cpu < (1 - _STARVED) * usage.decoding
        return waits and 0.7 < cpus <= 1 < system.cpu_share() and usage.elapsed > _WARM_UP

    def _getitem_waits_for_the_disk(self) -> bool:
        usage = self.usage
        waits = usage.decoders_blocked > _STARVED * usage.decoding
        return waits and not self.read_ring and storage_advice.read_from(usage, None) == "disk"

    def _decode_advice(self) -> str:
        usage = self.usage
        if self.copies > self._batches / 2:
            return (
                "Most batches are copies because many are held: keep fewer, or raise batch_slots."
            )
        if usage.decoders_putting > usage.decoding / 2:
            return "The decoders often have no free slot to write to: raise batch_slots."
        if self.pillow_fallbacks > self.images / 2:
            return (
                "Pillow decoded most files: ordinary JPEGs and 8-bit PNGs are several times faster."
            )
        if self.parameters["engine"] == "pillow":
            return "The native engine is not in use: `shmloader doctor` says whether it is built."
        if not self.read_ring and not self.cache_hits:
            return "__getitem__ is the slow part: raise n_decoders if it waits, or make it cheaper."
        if self.parameters["engine"] and not self.parameters["cache"]:
            return "The decoders are the slow part: give them more CPUs, or memory with cache=."
        return "The decoders are the slow part: give them more CPUs, or make the transform cheaper."
