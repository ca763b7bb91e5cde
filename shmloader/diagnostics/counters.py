"""The running figures of one epoch, from which `Stats` is made."""

from __future__ import annotations

import dataclasses
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ..imaging import engines
from ..memory.ring import RingSize
from ..stats import Parameters, RingStats, StageStats, Stats
from . import advice
from .profile import Profile
from .usage import Tally, Usage

_FEW_BATCHES = 4  # with no more than these, the first is too large a part to leave out


class EpochCounters:
    """The iterator and the pipeline add to it, in the training process."""

    def __init__(
        self, epoch: int, parameters: Mapping[str, Any], storage: str | None = None
    ) -> None:
        self.parameters = dict(parameters)  # the pipeline fills in the values that it chooses
        self.read_ring: RingSize | None = None
        self.batch_ring: RingSize | None = None
        self.copies = self.side_path_samples = 0
        self._cache_hits = self.cache_bytes = 0
        self.gpu_images = 0.0  # an image with several views counts by their share
        self.paths_learnt: bool | None = None
        self.swept_bytes, self.sweep_seconds = 0, 0.0
        self._epoch, self._given, self._storage = epoch, parameters, storage
        self._usage = self._usage_at_first_batch = Usage()
        self._images = self._batches = self._native = self._fallbacks = 0
        self._full_decodes: Counter[str] = Counter()
        self._profile, self._first_tasks = Profile(), Profile()
        self._started = self._latest = time.perf_counter()
        self._first_batch: float | None = None
        self._waited = self._waited_for_first = 0.0

    def add(self, usage: Usage) -> None:
        self._usage = self._usage.plus(usage)

    def add_tally(self, tally: Tally) -> None:
        self._native += tally.native
        self._fallbacks += tally.pillow
        self._cache_hits += tally.cache_hits
        self._full_decodes.update(tally.full_decodes)
        for timing in tally.timings:
            (self._first_tasks if timing.is_first else self._profile).add(timing)
        if tally.pillow:
            engines.warn_if_missing()

    def decodes(self) -> tuple[int, int]:
        """Return how many images the native engine decoded, and how many it left to others."""
        return self._native, self._fallbacks

    @property
    def has_images(self) -> bool:
        return self._images > 0

    def add_batch(self, asked: float, samples: int) -> None:
        """Count a wait that began at `asked` and ends now, and the samples that it brought."""
        self._latest = time.perf_counter()
        self._waited += self._latest - asked
        self._images += samples
        self._batches += samples > 0
        if samples and self._first_batch is None:
            self._first_batch, self._waited_for_first = self._latest - self._started, self._waited
            self._usage_at_first_batch = self._usage

    def stats(self, errors: int, wording: advice.Wording = advice.FOR_LOADERS) -> Stats:
        usage, seconds = self._usage, self._latest - self._started
        decoded = self._native + self._fallbacks
        profile = self._profile if self._profile.images else self._first_tasks
        stats = Stats(
            epoch=self._epoch,
            images=self._images,
            batches=self._batches,
            seconds=seconds,
            images_per_second=self._images / seconds if seconds else 0.0,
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
            pillow_fallbacks=self._fallbacks,
            errors=errors,
            restarts=usage.restarts,
            bottleneck=None,
            advice="Load some batches first.",
            bytes_read=usage.bytes_read,
            disk_bytes=usage.disk_bytes,
            read_from=advice.read_from(usage, self._storage),
            cache_hits=self._cache_hits,
            cache_bytes=self.cache_bytes,
            native_share=self._native / decoded if decoded else None,
            full_decodes=dict(self._full_decodes.most_common()),
            timed_images=profile.images,
            step_times=profile.step_times(),
            source_formats=dict(profile.files.most_common()),
            source_megapixels=profile.megapixels,
            gpu_share=min(1.0, self.gpu_images / max(1, self._images)),
            paths_learnt=self.paths_learnt,
            swept_bytes=self.swept_bytes,
            sweep_seconds=self.sweep_seconds,
        )
        if self._first_batch is None:
            return stats
        # The wait for the first batch is start-up, which says nothing about the steady state.
        waited = self._waited - self._waited_for_first
        if self._batches > _FEW_BATCHES:  # so is a decoder's wait while the rings are allocated
            early = self._usage_at_first_batch.decoders_starved
            usage = usage._replace(decoders_starved=usage.decoders_starved - early)
        bottleneck, text = advice.verdict(
            stats, usage, profile, waited, self._storage, self._given, wording
        )
        return dataclasses.replace(stats, bottleneck=bottleneck, advice=text)

    def _stage(self, count: str, *nanoseconds: int) -> StageStats:
        return StageStats(self.parameters.get(count) or 0, *(time / 1e9 for time in nanoseconds))

    def _ring(self, size: RingSize | None, slot_time: int, peak: int) -> RingStats | None:
        return RingStats(*size, slot_time / max(1, self._usage.elapsed), peak) if size else None
