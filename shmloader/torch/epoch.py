"""Chooses the sampler, source, batch format and options for one epoch of the drop-in."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import SequentialSampler

from ..batch.formats import BatchFormat
from ..datasets.source import SampleSource, source_for
from ..epoch.iterator import EpochConfig
from ..epoch.progress import Progress
from ..epoch.sampler import BatchSampler
from ..options import Options
from ..pipeline.job import Launch
from ..rng.seeds import mix
from .analysis import Analysis
from .arguments import Arguments
from .batches.formats import CollatedFormat, TensorRowFormat, UnsharedFormat
from .keys import SparePool
from .sampler import Entry, ExactSampler, TorchSampler, collated_entry, row_entry
from .source import TorchSource
from .state import EpochState, SamplerSetup, unwrapped
from .streams import StreamSampler, StreamSource

_BATCHES_READ_AHEAD = 16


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
                *(setup, keys, describe, spares),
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
    by_row.expect_order(is_sequential=type(batches.sampler) is SequentialSampler)
    return by_row, TensorRowFormat(min(rows, setup.inner_length or rows))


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
