"""Examines a PyTorch loader, and chooses the sampler, source, format and options for one epoch."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.utils import data

from ..batch.formats import BatchFormat
from ..datasets.images import ImageList
from ..datasets.source import SampleSource, source_for
from ..epoch import descriptions
from ..epoch.iterator import EpochConfig
from ..epoch.sampler import BatchSampler, Progress
from ..errors import OptionError
from ..hooks.tensors import Table
from ..hooks.translation import NotNative
from ..imaging import engines, packets
from ..imaging.plan import INTERLEAVED, Form
from ..imaging.program import Stage
from ..options import Options
from ..pipeline.job import Launch
from ..rng.seeds import mix
from ..transforms.compose import compiled
from .arguments import Arguments
from .batches.formats import CollatedFormat, PacketRowFormat, TensorRowFormat, UnsharedFormat
from .folders import FolderSource, native_source
from .internals import NeedsPyTorch
from .sampler import Entry, ExactSampler, SparePool, TorchSampler, collated_entry, row_entry
from .source import TorchSource
from .state import EpochState, SamplerSetup, unwrapped
from .streams import StreamSampler, StreamSource

_SHAPES_DIFFER = "its samples may differ in shape"

_BATCHES_READ_AHEAD = 16
# A JPEG that does not fit its row is decoded on the CPU.
_FILES_MEASURED, _USUAL_FILE, _MOST_SLOT = 32, 256 << 10, 512 << 20


class Analysis:
    """The choices for one epoch, with their reasons.

    `native` is set if our engine can decode the dataset. `by_row` says whether the samples can be
    written to fixed rows. `packed` is set if those hold packets for the device.
    """

    def __init__(self, loader: Arguments) -> None:
        self.native: FolderSource | None = None
        self._loader, self._why_not_native = loader, "native=False"
        if loader.is_exact:
            self._why_not_native = "it is an IterableDataset" if loader.is_stream else "exact=True"
        elif loader.extras.options.native:
            try:
                self.native = native_source(loader.dataset)
            except NotNative as reason:
                self._why_not_native = str(reason)
        self._is_ours = _is_ours(loader.dataset)
        self.why_not_by_row = self._obstacle(loader)
        self.by_row = self.why_not_by_row is None
        self.packed = self._packed() if self.by_row and loader.extras.device is not None else None

    def _obstacle(self, loader: Arguments) -> str | None:
        """Return why fixed rows cannot be used, or None. Their shape and number must be known."""
        if loader.is_exact:
            return "the workers take turns, as PyTorch's do"
        if not self.native and not self._is_ours:
            return "the dataset runs as it is"
        if type(unwrapped(loader.batch_sampler)) is not data.BatchSampler:
            return "it has no stock BatchSampler"
        if loader.collate_fn is not data.default_collate:
            return "it has a collate_fn"
        if loader.worker_init_fn is not None and not _only_seeds(loader.worker_init_fn):
            return "its worker_init_fn might change the dataset"
        if not self.native:
            return None if _gives_one_shape(loader.dataset) else _SHAPES_DIFFER
        for folder in self.native.folders:
            labels = {type(sample[1]) for sample in folder.samples}
            if folder.target_transform is not None or labels - {int}:
                return "its labels are not plain integers"
        found = self.native.translations
        alike = len({repr(folder.transform) for folder in self.native.folders}) == 1
        return None if alike and all(each.gives_one_shape for each in found) else _SHAPES_DIFFER

    def _packed(self) -> tuple[tuple[int, int], Table] | None:
        """Return the images' size and conversion, if a device can finish them and that gains."""
        if self.native:
            program = self.native.translations[0].program
        elif self._loader.dataset._mode == "RGB" and engines.HAS_KERNELS:
            program = compiled(self._loader.dataset.transform)
        else:
            return None
        conversion = program.conversion or INTERLEAVED
        gains = conversion.form == Form.FLOAT or self._loader.extras.render != "cpu"
        if not (gains and program.size and len(program.size) == 2):
            return None
        height, width = program.size
        return ((width, height), Table.of(conversion)) if program.stage == Stage.PLANNED else None

    def check_cache(self) -> None:
        options = self._loader.extras.options
        if options.has_cache and not options.native and not self.by_row:
            raise OptionError(
                "cache= and cache_dir= keep what the dataset decodes, but native=False leaves its "
                "code as it is"
            )

    def explain(self) -> str:
        options, source = self._loader.extras.options, self._row_source()
        if self.native:
            lines = ["Dataset: torchvision's ImageFolder, decoded natively."]
            for program in dict.fromkeys(each.program for each in self.native.translations):
                lines += descriptions.step_lines(program)
        elif self._is_ours:
            lines = descriptions.dataset_lines(source_for(self._loader.dataset), options)
        else:
            lines = [f"Dataset: runs as it is, since {self._why_not_native}."]
        lines += descriptions.pillow_lines(options)
        if self.by_row:
            lines.append("Batches: all workers share each batch, which is made by row.")
        else:
            lines.append(f"Batches: one worker loads each batch, since {self.why_not_by_row}.")
        return "\n".join([*lines, *self._device_lines(), descriptions.cache_line(source, options)])

    def _device_lines(self) -> list[str]:
        render = self._loader.extras.render
        if render == "cpu":
            return ["Device: it is sent uint8, and makes the floats itself."] if self.packed else []
        if self.by_row and not self.packed:
            return ["Device: the CPU renders, since the last steps do not give one planned image."]
        which = "" if self.by_row else ", if their tensors are only stacked"
        when = ", while the loop waits for data" if render == "auto" else ""
        return [f"Device: it decodes and resizes baseline JPEGs{which}{when}."]

    def _row_source(self) -> SampleSource | None:
        return (self.native or source_for(self._loader.dataset)) if self.by_row else None


def check_can_serve(loader: Arguments) -> None:
    """Raise NeedsPyTorch if our pipeline would not give this loader's batches."""
    if not loader.is_exact:
        return
    if isinstance(loader.dataset, data.IterDataPipe | data.MapDataPipe):
        raise NeedsPyTorch("it is a DataPipe, which PyTorch shards itself")
    if loader.is_stream and loader.num_workers > 1 and not loader.in_order:
        # A replica may have nothing to give for long.
        raise NeedsPyTorch("it is a stream with in_order=False")


def _is_ours(dataset: Any) -> bool:
    """Return whether this is one of our image datasets, and not a user's subclass of one."""
    return isinstance(dataset, ImageList) and type(dataset).__module__.startswith("shmloader.")


def _only_seeds(function: Any) -> bool:
    """Return whether this is Lightning's worker_init_fn. Each sample is seeded anyway."""
    function = getattr(function, "func", function)
    return getattr(function, "__name__", "") == "pl_worker_init_function"


def _gives_one_shape(dataset: ImageList) -> bool:
    if source_for(dataset).traits.runs_user_code or dataset._labels.dtype.kind not in "biuf":
        return False
    return compiled(dataset.transform).size is not None


def epoch_config(
    loader: Arguments, analysis: Analysis, setup: SamplerSetup, state: EpochState
) -> tuple[EpochConfig, Iterator[Any]]:
    """Prepare the epoch that `state` describes, and fill in its seed and its generators.

    It also returns the iterator over the user's sampler.
    """
    position, earlier = state.batches or 0, state.generators
    with setup.rewound(earlier):
        keys, seed = _start_sampler(loader, setup, state)
        # Workers that are seeded once would repeat the augmentation of their first batches.
        is_later = loader.is_exact and (position or state.epoch)
        worker_seed = mix(seed, state.epoch, position) % 2**62 if is_later else seed
        source, batch_format = _source_and_format(loader, analysis, setup, worker_seed)
        describe = _describer(loader, source, batch_format)
        ahead = (loader.prefetch_factor or 0) * loader.num_workers
        spares = SparePool(seed) if _may_replace(loader) and not setup.covers_dataset else None
        sampler: BatchSampler
        if loader.is_stream:
            sampler = StreamSampler(loader, ahead)
        elif loader.is_exact and state.batches is None and not spares:
            sampler = ExactSampler(setup, keys, describe, ahead)
        else:
            sampler = TorchSampler(
                setup,
                keys,
                describe,
                spares,
                rows=batch_format.rows,
                world_size=_world_size() if analysis.by_row else 1,
                depth=ahead if loader.is_exact else None,
            )
            if position or "global" in earlier:
                sampler.skip(position)
                sampler.read_to(position)  # it must draw while the generators are rewound
    launch = _launch(loader) if loader.num_workers else None
    options = _options(loader, source, batch_format.rows, seed, launch)
    config = EpochConfig(sampler, source, batch_format, options, Progress(state.epoch, position))
    return config._replace(inline=not launch, timeout=loader.timeout, launch=launch), keys


def _launch(loader: Arguments) -> Launch:
    context = loader.multiprocessing_context or torch.multiprocessing
    # At exit, PyTorch waits only for workers that its pinning thread may be reading from.
    pins = loader.persistent_workers and loader.pin_memory and torch.accelerator.is_available()
    return Launch(context, waits_at_exit=pins or not loader.is_exact)


def _source_and_format(
    loader: Arguments, analysis: Analysis, setup: SamplerSetup, seed: int
) -> tuple[SampleSource, BatchFormat]:
    if not analysis.by_row:
        batch_format = CollatedFormat(loader) if loader.num_workers else UnsharedFormat()
        if loader.is_stream:
            return StreamSource(loader, seed), batch_format
        never_empty = _world_size() > 1
        return TorchSource(loader, seed, analysis.native, never_empty=never_empty), batch_format
    batches = unwrapped(loader.batch_sampler)
    rows, by_row = batches.batch_size, analysis.native or source_for(loader.dataset)
    by_row.expect_order(is_sequential=type(batches.sampler) is data.SequentialSampler)
    rows = min(rows, setup.inner_length or rows)
    if not analysis.packed:
        return by_row, TensorRowFormat(rows)
    size, table = analysis.packed
    room = packets.room_for(size, 0)
    if loader.extras.render != "cpu":
        for_jpegs = packets.room_for(size, _large_file_bytes(by_row))
        room = max(room, min(for_jpegs, _MOST_SLOT // rows))
    return by_row, PacketRowFormat(rows, size, table, room)


def _large_file_bytes(source: SampleSource) -> int:
    """Return a size that few of the source's files exceed, judging by some of them."""
    indices = list(range(0, source.size, -(-source.size // _FILES_MEASURED) or 1))
    sizes = source.file_table.sizes(indices) if source.file_table and indices else []
    if path_of := source.local_paths:
        for index in indices:
            with suppress(OSError, ValueError):
                sizes.append(os.path.getsize(path_of(index)))
    known = sorted(filter(None, sizes)) or [_USUAL_FILE]
    return max(_USUAL_FILE, min(known[-1], 4 * known[len(known) // 2]))


def _describer(
    loader: Arguments, source: SampleSource, batch_format: BatchFormat
) -> Callable[[Any, list[Any]], Entry]:
    if not source.traits.loads_batches:
        return functools.partial(row_entry, source.size, batch_format.rows)
    batched = loader.batch_sampler is not None
    return functools.partial(collated_entry, batched=batched, pickled=loader.num_workers > 0)


def _may_replace(loader: Arguments) -> bool:
    on_error = loader.extras.options.on_error
    return on_error == "replace" or (on_error == "skip" and _world_size() > 1)


def _start_sampler(
    loader: Arguments, setup: SamplerSetup, state: EpochState
) -> tuple[Iterator[Any], int]:
    """Return the sampler's iterator and the epoch's seed, drawn in the same sequence as PyTorch."""
    keys: Iterator[Any] | None = iter(setup.sampler)
    if state.seed is None:
        state.seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        if loader.num_workers:  # PyTorch starts the sampler again, once its workers have started
            keys = None if loader.is_exact else iter(setup.sampler)
    setup.note(state)
    return setup.noting_first_draw(keys, state), state.seed


def _options(
    loader: Arguments, source: SampleSource, rows: int, seed: int, launch: Launch | None
) -> Options:
    given: Options = loader.extras.options
    changes: dict[str, Any] = {
        "batch_size": rows,
        "seed": seed,
        "n_decoders": loader.num_workers or None,
        "persistent_workers": loader.persistent_workers,
        "multiprocessing_context": launch and ("fork" if launch.method == "fork" else "spawn"),
    }
    if source.traits.loads_batches:
        # A loop holds one batch, and for a moment two. The others are those that are prefetched.
        slots = 2 + (loader.prefetch_factor or 0) * loader.num_workers
        changes["batch_slots"] = given.batch_slots or slots
        changes["read_slots"] = given.read_slots or _BATCHES_READ_AHEAD
    return dataclasses.replace(given, **changes)


def _world_size() -> int:
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    return int(torch.distributed.get_world_size()) if joined else 1
