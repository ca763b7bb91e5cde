"""The record that `loader.stats()` returns."""

from __future__ import annotations

import dataclasses
import json
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from . import migrations


@dataclass(frozen=True)
class StageStats:
    """How one stage spent its time. The times are seconds, added up over its workers."""

    workers: int
    busy: float
    blocked_getting: float  # with nothing to work on
    blocked_putting: float  # with no free slot for the result


@dataclass(frozen=True)
class RingStats:
    """The size of one ring, and how many of its slots were in use."""

    slots: int
    slot_bytes: int
    mean_occupancy: float  # slots in use, averaged over time
    peak_occupancy: int


@dataclass(frozen=True)
class StepTime:
    """The seconds that one part of the work takes for one image, on average."""

    cpu: float
    wall: float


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
    """The statistics of one epoch, from its `iter()` to its latest batch.

    `loader.stats()` returns it. Print it for a report that names the bottleneck.

    Attributes:
        epoch: The number of the epoch.
        images: The number of samples delivered.
        batches: The number of batches delivered.
        seconds: The wall-clock time, which includes your training steps.
        images_per_second: `images` divided by `seconds`.
        first_batch_seconds: The time until the first batch, or None if there is none yet.
        parameters: The dataset's `engine` and the loader's options, with the values that the
            loader chose for those left at None.
        readers: The number of `workers`, and the seconds that they spent `busy`,
            `blocked_getting` (waiting for input) and `blocked_putting` (waiting for a slot).
        decoders: The same figures for the decoders.
        consumer: The same figures for your training loop.
        read_ring: The ring's `slots` and `slot_bytes`, and its slots in use as `mean_occupancy`
            and `peak_occupancy`. It is None if the loader has no such ring.
        batch_ring: The same figures for the batch ring.
        copies: The number of batches that were copied because too many were being held.
        side_path_samples: The number of samples with strings or other objects to pickle.
        pillow_fallbacks: The number of files that the native engine left to Pillow, OpenCV or
            another library.
        errors: The number of samples that failed.
        restarts: The number of decoders that were replaced.
        bottleneck: "storage", "decode" or "consumer". It is None before the first batch.
        advice: What to do about the bottleneck.
        bytes_read: The bytes that the readers fetched.
        disk_bytes: The bytes that the kernel read from a disk for all workers.
        read_from: "disk", "page cache", "network" or "page cache or network". It is None if the
            loader knows of no reads.
        cache_hits: The number of samples that came from the cache.
        cache_bytes: The bytes of cache in use.
        native_share: The share of the decoded images that the native engine decoded, from 0 to 1.
            It is None if the loader saw no image being decoded.
        full_decodes: The calls in your code that needed a whole JPEG and not only a crop, each
            with its count. The most frequent comes first.
        timed_images: The number of images that were timed for the next three fields.
        step_times: The `cpu` and `wall` seconds for one image, for "file decoding", for each step
            by its name, for "crop, resize and convert", and for "other work".
        source_formats: The number of timed files in each format, such as "JPEG".
        source_megapixels: The mean size of those files. It is None if the loader saw no file.
        paths_learnt: Whether the loader has found out which files the dataset opens for each
            sample. It is None if there was no need, as when no sample has waited for storage.
        swept_bytes: The bytes that were read ahead in the order in which they lie on the disk.
        sweep_seconds: The time for which the loop waited for that, or for another process to do it.
        gpu_share: The share of the images that the GPU decoded, from 0 to 1.

    Example:
        >>> from shmloader import DataLoader, ImageFolder, transforms as T
        >>> loader = DataLoader(ImageFolder("data/train", T.Resize((32, 32))), batch_size=2)
        >>> batches = list(loader)
        >>> stats = loader.stats()
        >>> stats.images, stats.batches, stats.errors
        (5, 3, 0)
    """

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
    native_share: float | None = None
    full_decodes: dict[str, int] = dataclasses.field(default_factory=dict, hash=False)
    timed_images: int = 0
    step_times: dict[str, StepTime] = dataclasses.field(default_factory=dict, hash=False)
    source_formats: dict[str, int] = dataclasses.field(default_factory=dict, hash=False)
    source_megapixels: float | None = None
    paths_learnt: bool | None = None
    swept_bytes: int = 0
    sweep_seconds: float = 0.0
    gpu_share: float = 0.0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.stats_fields(state))

    def to_dict(self) -> dict[str, Any]:
        """Return all fields as a dict. Stages, rings, times and parameters become dicts too.

        Example:
            >>> from shmloader import DataLoader, ImageFolder, transforms as T
            >>> loader = DataLoader(ImageFolder("data/train", T.Resize((32, 32))), batch_size=2)
            >>> batches = list(loader)
            >>> loader.stats().to_dict()["parameters"]["batch_size"]
            2
        """
        return dataclasses.asdict(self) | {"parameters": dict(self.parameters)}

    def to_json(self) -> str:
        """Return the result of `to_dict` as indented JSON text.

        Example:
            >>> from shmloader import DataLoader, ImageFolder, transforms as T
            >>> loader = DataLoader(ImageFolder("data/train", T.Resize((32, 32))), batch_size=2)
            >>> batches = list(loader)
            >>> import json
            >>> json.loads(loader.stats().to_json())["images"]
            5
        """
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
        lines += [f"  {line}" for line in self._storage_lines()]
        if self.native_share is not None:
            lines.append(f"  decoded natively: {self.native_share:.0%} of the images")
        if self.gpu_share:
            lines.append(f"  decoded on the GPU: {self.gpu_share:.0%} of the images")
        if calls := [f"{call} ({count})" for call, count in self.full_decodes.items()]:
            lines.append(f"  full decodes were forced by: {', '.join(calls[:3])}")
        if self.parameters.get("cache") or self.cache_bytes:
            lines.append(f"  cache: {self.cache_hits} hits, {self.cache_bytes / 1e6:.1f} MB in use")
        counts = ("copies", "side_path_samples", "pillow_fallbacks", "errors", "restarts")
        lines.append("  " + ", ".join(f"{n.replace('_', ' ')}: {getattr(self, n)}" for n in counts))
        settings = ", ".join(f"{name}={value!r}" for name, value in self.parameters.items())
        lines += textwrap.wrap(settings, 100, initial_indent="  ", subsequent_indent="  ")
        lines += self._timing_lines()
        return "\n".join([*lines, f"Bottleneck: {self.bottleneck}. {self.advice}"])

    def _storage_lines(self) -> list[str]:
        lines = []
        if self.paths_learnt is not None:
            fate = "learnt" if self.paths_learnt else "not learnt"
            lines.append(f"samples waited for files, whose paths were {fate}")
        if self.sweep_seconds:
            size, seconds = self.swept_bytes / 1e6, self.sweep_seconds
            lines.append(f"the disk was swept for {seconds:.1f} s; this process read {size:.1f} MB")
        return lines

    def _timing_lines(self) -> list[str]:
        if not self.step_times:
            return []
        title = f"For one image ({self.timed_images} timed):"
        width = max(len(title) - 2, *map(len, self.step_times))
        total = sum(time.cpu for time in self.step_times.values()) or 1.0
        lines = [f"{title:<{width + 2}}    CPU ms   share   wall ms"]
        for name, time in self.step_times.items():
            lines.append(
                f"  {name:<{width}}{1e3 * time.cpu:10.2f}{time.cpu / total:8.0%}"
                f"{1e3 * time.wall:10.2f}"
            )
        if self.source_megapixels is not None:
            formats = ", ".join(f"{count} {name}" for name, count in self.source_formats.items())
            lines.append(f"  files: {formats}; mean size {self.source_megapixels:.2f} megapixels")
        return lines
