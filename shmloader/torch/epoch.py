"""Chooses the sampler, source, batch format and options for one epoch of the drop-in."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch

from ..batch.formats import BatchFormat
from ..datasets.source import SampleSource, source_for
from ..epoch.iterator import EpochConfig
from ..epoch.progress import Progress
from ..options import Options
from .analysis import Analysis
from .formats import CollatedFormat, TensorRowFormat
from .keys import SparePool
from .sampler import TorchSampler, collated_entry, row_entry
from .source import TorchSource
from .state import EpochState, SamplerSetup

_BATCHES_READ_AHEAD = 16


def epoch_config(
    loader: Any, analysis: Analysis, setup: SamplerSetup, state: EpochState
) -> EpochConfig:
    """Prepare the epoch that `state` describes, and fill in its seed and its generators."""
    position, earlier, ranks = state.batches or 0, state.generators, _world_size()
    on_error = loader._extras.options.on_error
    source: SampleSource
    batch_format: BatchFormat
    with setup.rewound(earlier):
        keys, seed = _start_sampler(loader, setup, state)
        if analysis.by_row:
            source = analysis.native or source_for(loader.dataset)
            rows = loader.batch_sampler.batch_size
            batch_format = TensorRowFormat(min(rows, setup.inner_length or rows))
            describe = functools.partial(row_entry, source.size, batch_format.rows)
        else:
            source = TorchSource(loader, seed, analysis.native, loader._extras.path_of)
            batch_format = CollatedFormat(loader, on_error, never_empty=ranks > 1)
            describe = functools.partial(
                collated_entry, batched=setup.is_batched, pickled=loader.num_workers > 0
            )
        may_replace = on_error == "replace" or (on_error == "skip" and ranks > 1)
        sampler = TorchSampler(
            *(setup, keys, describe),
            spares=SparePool(seed) if may_replace and not setup.covers_dataset else None,
            rows=batch_format.rows,
            world_size=ranks if analysis.by_row else 1,
        )
        if position or "global" in earlier:
            sampler.skip(position)
            sampler.is_known_to_end(position)  # it must draw while the generators are rewound
    options, progress = _options(loader, batch_format, seed), Progress(state.epoch, position)
    inline = not loader.num_workers
    return EpochConfig(sampler, source, batch_format, options, progress, inline, loader.timeout)


def _start_sampler(
    loader: Any, setup: SamplerSetup, state: EpochState
) -> tuple[Iterator[Any], int]:
    """Return the sampler's iterator and the epoch's seed, drawn in the same sequence as PyTorch."""
    keys = iter(setup.sampler)
    if state.seed is None:
        state.seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        keys = iter(setup.sampler) if loader.num_workers else keys
    setup.note(state)
    return setup.noting_first_draw(keys, state), state.seed


def _options(loader: Any, batch_format: BatchFormat, seed: int) -> Options:
    given: Options = loader._extras.options
    changes = {
        "batch_size": batch_format.rows,
        "seed": seed,
        "n_decoders": loader.num_workers or None,
        "persistent_workers": loader.persistent_workers,
        "multiprocessing_context": loader.multiprocessing_context,
    }
    if batch_format.collates:
        # A loop holds two batches while it asks for the next.
        slots = 2 + max(1, (loader.prefetch_factor or 0) * loader.num_workers)
        changes["batch_slots"] = given.batch_slots or slots
        changes["read_slots"] = given.read_slots or _BATCHES_READ_AHEAD
    return dataclasses.replace(given, **changes)


def _world_size() -> int:
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    return int(torch.distributed.get_world_size()) if joined else 1
