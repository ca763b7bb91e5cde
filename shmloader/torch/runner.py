"""Runs the epochs of a PyTorch loader on our pipeline, and holds all that outlives one."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch.utils import data

from ..datasets.images import ImageList
from ..datasets.source import source_for
from ..epoch import descriptions, states
from ..epoch.runner import EpochRunner
from ..errors import OptionError, warn
from ..hooks.translation import NotNative
from .arguments import Arguments, Extras
from .epoch import Analysis, check_can_serve, epoch_config
from .folders import FolderSource
from .internals import NeedsPyTorch
from .iterator import TorchIterator
from .state import EpochState, SamplerSetup
from .transfer import renderer_for, transfer_for


class TorchRunner:
    """The drop-in has one. Its methods take the loader, whose attributes a script may change."""

    def __init__(self, extras: Extras) -> None:
        self.extras = extras
        self.epochs = EpochRunner()
        self.epochs.show(vars(extras.options) | {"engine": None})
        self._state = EpochState()
        self._is_loaded = False  # whether `_state` was loaded, and no batch has followed yet
        self._packed: object = None
        self._description: tuple[int, str] | None = None
        self._iterator: weakref.ref[TorchIterator] | None = None
        self._started_with: Arguments | None = None  # of persistent workers that take turns

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_iterator": None, "_started_with": None}

    def check(self, loader: Any) -> None:
        """Raise OptionError if our options do not apply to this loader."""
        options = self.extras.options
        is_stream = isinstance(loader.dataset, data.IterableDataset)
        if is_stream and options.on_error != "raise":
            raise OptionError("on_error= does not apply to an IterableDataset")
        if isinstance(loader.dataset, data.IterDataPipe) and self.extras.device is not None:
            raise OptionError("device= does not apply to a DataPipe")
        if options.has_cache and not options.native:
            with suppress(NeedsPyTorch):
                Analysis(Arguments.of(loader, self.extras)).check_cache()
        self.epochs.prepare(loader.dataset, options)

    def start(self, loader: Any) -> TorchIterator:
        """Start an epoch. If it raises NeedsPyTorch, the generators are as they were."""
        try:
            given = Arguments.of(loader, self.extras)
            if self._started_with and self.epochs.persistent.is_running():
                # As in PyTorch, these workers ignore later changes of the loader's attributes.
                given = self._started_with._replace(reported_length=given.reported_length)
            else:
                check_can_serve(given)
        except NeedsPyTorch as reason:
            if self.extras.changes_batches:
                raise OptionError(
                    f"device= and on_error= do not apply to this loader. It goes to PyTorch's own "
                    f"iterator, since {reason}."
                ) from None
            raise
        return self._start(given)

    def explain(self, loader: Any) -> str:
        try:
            check_can_serve(given := Arguments.of(loader, self.extras))
        except NeedsPyTorch as reason:
            lines = [f"Dataset: it goes to PyTorch's own iterator, since {reason}."]
            return "\n".join(lines + descriptions.pillow_lines(self.extras.options))
        return Analysis(given).explain()

    def state_dict(self, loader: Any) -> dict[str, Any]:
        given, state = Arguments.of(loader, self.extras), self._state
        if given.is_stream:
            state = EpochState()  # no position, because a stream cannot be resumed
        elif state.batches is None and not self._is_loaded:
            state = self._next_epoch(given)
            state.generators = SamplerSetup(given).states(with_global=False)
        return states.header("torch", self._describe(given)) | dataclasses.asdict(state)

    def load_state_dict(self, loader: Any, state: Mapping[str, Any]) -> None:
        given = Arguments.of(loader, self.extras)
        states.check(state, self.state_dict(loader), given.dataset)
        if given.is_stream:
            warn("An IterableDataset cannot be resumed from a state. It starts from its beginning.")
            return
        loaded, setup = EpochState.of(state), SamplerSetup(given)
        setup.check(loaded)
        self._state, self._is_loaded = loaded, True
        if loaded.batches is not None:
            setup.set_epoch(loaded.sampler_epoch)

    def _start(self, given: Arguments) -> TorchIterator:
        self.epochs.prepare(given.dataset, self.extras.options)
        analysis, setup = Analysis(given), SamplerSetup(given)
        analysis.check_cache()
        if self._is_loaded and self._state.can_resume(setup):
            state = dataclasses.replace(self._state)
            if given.is_exact and given.num_workers and (state.batches or state.epoch):
                warn(
                    "The loader's state restores the order of the samples, but not the workers' "
                    "random generators, so the augmentation differs from an uninterrupted run. "
                    "With exact=False it is restored too."
                )
        else:
            state, self._is_loaded = self._next_epoch(given), False
        config, keys = epoch_config(given, analysis, setup, state)
        config.batch_format.span = renderer_for(given, self).span
        if analysis.packed != self._packed:  # the workers' steps have changed
            self.epochs.persistent.close()
            self._packed = analysis.packed
        epoch = self.epochs.start(config, vars(config.options) | {"engine": config.source.engine})
        self._state, state.batches = state, config.progress.position
        transfer = transfer_for(given, self, epoch.counters, by_row=analysis.by_row)
        on_yield = functools.partial(self._note_position, state)
        iterator = TorchIterator(
            epoch, transfer, on_yield, given, keys=keys, seed=state.seed, by_row=analysis.by_row
        )
        if given.is_exact and given.persistent_workers:
            self._started_with = given
            # These workers cannot serve two epochs at once. As in PyTorch, the iterator restarts.
            if self._iterator and (earlier := self._iterator()) is not None:
                vars(earlier).update(vars(iterator))
                return earlier
            self._iterator = weakref.ref(iterator)
        return iterator

    def _next_epoch(self, given: Arguments) -> EpochState:
        """Return the state at the next epoch's start. Persistent workers keep their first seed."""
        # New workers that are seeded only once would repeat their augmentation with that seed.
        would_repeat = given.is_exact and not self.epochs.persistent.pipeline
        if given.persistent_workers and self._state.seed is not None and not would_repeat:
            return EpochState(self._state.seed, self._state.epoch + 1)
        return EpochState()

    def _note_position(self, state: EpochState, position: int | None) -> None:
        state.batches = position
        self._is_loaded &= state is not self._state

    def _describe(self, given: Arguments) -> str:
        if given.is_stream:
            return "an IterableDataset"
        size = states.length_of(given.dataset) or 0
        if not self._description or self._description[0] != size:
            self._description = size, _describe(given.dataset)
        return self._description[1]


def _describe(dataset: Any) -> str:
    if isinstance(dataset, ImageList):
        return states.describe_source(source_for(dataset))
    try:
        source = FolderSource(dataset)
    except NotNative:
        return states.describe(dataset, None)
    return states.describe(dataset, ((source.path(i), source.label(i)) for i in range(source.size)))
