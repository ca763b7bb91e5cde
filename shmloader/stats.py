"""The record that `loader.stats()` returns."""

from __future__ import annotations

import dataclasses
import json
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class StageStats:
    """Seconds, added up over the stage's workers."""

    workers: int
    busy: float
    blocked_getting: float  # with nothing to work on
    blocked_putting: float  # with no free slot for the result


@dataclass(frozen=True)
class RingStats:
    slots: int
    slot_bytes: int
    mean_occupancy: float  # slots in use, averaged over time
    peak_occupancy: int


class Parameters(Mapping[str, Any]):
    """A read-only dict that, unlike a mapping proxy, can be pickled and copied."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = dict(values)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


@dataclass(frozen=True)
class Stats:
    """One epoch, from its `iter()` to its latest batch. docs/tuning.md describes each field."""

    epoch: int
    images: int
    batches: int
    seconds: float
    images_per_second: float
    first_batch_seconds: float | None
    parameters: Mapping[str, Any]
    readers: StageStats
    decoders: StageStats
    consumer: StageStats
    read_ring: RingStats | None
    batch_ring: RingStats | None
    copies: int
    side_path_samples: int
    pillow_fallbacks: int
    errors: int
    restarts: int
    bottleneck: str | None
    advice: str
    bytes_read: int = 0
    disk_bytes: int = 0
    read_from: str | None = None
    cache_hits: int = 0
    cache_bytes: int = 0

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"parameters": dict(self.parameters)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def __str__(self) -> str:
        if self.first_batch_seconds is None:
            return f"Epoch {self.epoch}: no batch yet."
        lines = [
            f"Epoch {self.epoch}: {self.images} images in {self.seconds:.2f} s, "
            f"{self.images_per_second:.1f} images/s; first batch after "
            f"{self.first_batch_seconds:.2f} s",
            f"{'':12}workers      busy   blocked getting   blocked putting",
        ]
        for name in ("readers", "decoders", "consumer"):
            stage = getattr(self, name)
            lines.append(
                f"  {name:<10}{stage.workers:7}{stage.busy:8.2f} s"
                f"{stage.blocked_getting:16.2f} s{stage.blocked_putting:16.2f} s"
            )
        for name, ring in (("read", self.read_ring), ("batch", self.batch_ring)):
            if ring:
                lines.append(
                    f"  {name} ring: {ring.slots} slots of {ring.slot_bytes / 1e6:.2f} MB; in use: "
                    f"mean {ring.mean_occupancy:.1f}, peak {ring.peak_occupancy}"
                )
        if self.read_from:
            lines.append(
                f"  read from: {self.read_from}; readers {self.bytes_read / 1e6:.1f} MB, "
                f"disk {self.disk_bytes / 1e6:.1f} MB"
            )
        if self.parameters.get("cache"):
            lines.append(f"  cache: {self.cache_hits} hits, {self.cache_bytes / 1e6:.1f} MB in use")
        counts = ("copies", "side_path_samples", "pillow_fallbacks", "errors", "restarts")
        lines.append("  " + ", ".join(f"{n.replace('_', ' ')}: {getattr(self, n)}" for n in counts))
        settings = ", ".join(f"{name}={value!r}" for name, value in self.parameters.items())
        lines += textwrap.wrap(settings, 100, initial_indent="  ", subsequent_indent="  ")
        return "\n".join([*lines, f"Bottleneck: {self.bottleneck}. {self.advice}"])
