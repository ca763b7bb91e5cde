"""The drop-in: PyTorch's DataLoader, with our pipeline behind it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from torch.utils import data

from ..datasets.images import ImageList
from ..datasets.source import PathOf, check_path_of, source_for
from ..epoch import states
from ..epoch.runner import EpochRunner
from ..errors import OptionError, warn
from ..options import Options, flag
from ..stats import Stats
from .analysis import Analysis
from .epoch import epoch_config
from .folders import FolderSource
from .iterator import TorchIterator
from .rules import NotNative
from .state import EpochState, SamplerSetup
from .transfer import checked_device

_Sample = TypeVar("_Sample", covariant=True)
_Self = TypeVar("_Self", bound="DataLoader[Any]")


class Extras(NamedTuple):
    """The options that PyTorch lacks. They are kept apart, as subclasses reuse their names."""

    options: Options
    native: bool
    device: Any
    path_of: PathOf | None


class DataLoader(data.DataLoader, Generic[_Sample]):  # type: ignore[misc]
    """A faster replacement for `torch.utils.data.DataLoader`, of which it is a subclass.

    Under the same `torch.manual_seed` it gives the same order, structure and dtypes. Random
    augmentation draws other numbers. `explain()` says which parts of your dataset run natively.

    Args:
        dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn, pin_memory,
        drop_last, timeout, worker_init_fn, multiprocessing_context, generator, prefetch_factor,
        persistent_workers, pin_memory_device, in_order:
            These mean the same as in PyTorch.
        native: False runs the dataset and its transform exactly as they are.
        device: A device, such as "cuda", to which each batch is moved before it is yielded.
        n_readers, read_slots, batch_slots, on_error, max_errors, sample_timeout, cache, path_of:
            These mean the same as in `shmloader.DataLoader`.

    Raises:
        ValueError: An argument is invalid. For our own arguments it is an OptionError.
        SampleError: While iterating, a natively loaded file is bad, or a sample keeps killing its
            worker. An exception from your own dataset keeps its type.
        WorkerError: While iterating, the workers broke, or `timeout` has passed.

    Example:
        >>> from shmloader.torch import DataLoader
        >>> list(DataLoader([1, 2, 3], batch_size=2, num_workers=1))
        [tensor([1, 2]), tensor([3])]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        native: bool = True,
        device: Any = None,
        n_readers: int | None = None,
        read_slots: int | None = None,
        batch_slots: int | None = None,
        on_error: str = "raise",
        max_errors: float = 0.05,
        sample_timeout: float | None = None,
        cache: int | str | None = None,
        path_of: PathOf | None = None,
    ) -> None:
        if shuffle == "blocks":  # type: ignore[comparison-overlap]
            raise OptionError('shuffle="blocks" needs shmloader.DataLoader, which has no sampler')
        super().__init__(
            *(dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn),
            *(pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context, generator),
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        native, device = flag("native", native), None if device is None else checked_device(device)
        ours: dict[str, Any] = {
            "n_readers": n_readers,
            "read_slots": read_slots,
            "batch_slots": batch_slots,
            "on_error": on_error,
            "max_errors": max_errors,
            "sample_timeout": sample_timeout,
            "cache": cache,
        }
        options = Options(batch_size=1, shuffle=False, drop_last=False, seed=0, **ours)
        check_path_of(path_of)
        self._extras = Extras(options, native, device, path_of)
        ours |= {"native": native, "device": device, "path_of": path_of}
        for name, value in ours.items():  # Lightning copies a loader by these attributes
            self.__dict__.setdefault(name, value)
        self._epoch_runner = EpochRunner(vars(options) | {"engine": None})
        self._epoch_state = EpochState()
        self._is_loaded = False  # whether `_epoch_state` was loaded, and no batch has followed yet
        self._floats_on_device: object = None
        self._description: tuple[int, str] | None = None
        self._is_stream = isinstance(dataset, data.IterableDataset)
        if self._is_stream and (device is not None or on_error != "raise" or cache):
            raise OptionError("device=, on_error= and cache= do not apply to an IterableDataset")
        if cache:
            Analysis(self).check_cache(self)

    def __iter__(self) -> Iterator[Any]:
        """Start an epoch, and return an iterator over its batches."""
        if self._is_stream:
            return super().__iter__()  # type: ignore[no-any-return]
        setup, analysis = SamplerSetup(self), Analysis(self)
        analysis.check_cache(self)
        if self._is_loaded and self._epoch_state.can_resume(setup):
            state = dataclasses.replace(self._epoch_state)
        else:
            state, self._is_loaded = self._next_epoch(), False
        config = epoch_config(self, analysis, setup, state)
        if analysis.floats_on_device != self._floats_on_device:  # the workers' steps have changed
            self._epoch_runner.persistent.close()
            self._floats_on_device = analysis.floats_on_device
        epoch = self._epoch_runner.start(
            config, vars(config.options) | {"engine": config.source.engine}
        )
        self._epoch_state, state.batches = state, config.progress.position
        on_yield = functools.partial(self._note_position, state)
        return TorchIterator(self, analysis, epoch, on_yield)

    def explain(self) -> str:
        """Return a text that says which steps run natively, and why the others do not."""
        if self._is_stream:
            return "Dataset: an IterableDataset, which goes to PyTorch's own iterator."
        return Analysis(self).explain()

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's progress, as a dict that JSON can hold."""
        state = self._epoch_state
        if state.batches is None and not self._is_loaded:
            state = self._next_epoch()
            state.generators = SamplerSetup(self).states(with_global=False)
        return states.header("torch", self._describe()) | dataclasses.asdict(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter()` continue from `state`, which `state_dict()` returned.

        Raises DatasetError if the state is from another dataset, and OptionError if it is damaged.
        """
        states.check(state, self.state_dict(), self.dataset)
        loaded, setup = EpochState.of(state), SamplerSetup(self)
        setup.check(loaded)
        self._epoch_state, self._is_loaded = loaded, True
        if self._is_stream:
            warn("An IterableDataset cannot be resumed from a state. It starts from its beginning.")
        elif loaded.batches is not None:
            setup.set_epoch(loaded.sampler_epoch)

    def stats(self) -> Stats:
        """Return where the time went in the latest epoch. `print(loader.stats())` shows it."""
        return self._epoch_runner.stats()

    def close(self) -> None:
        """Stop the workers and free the cache. `with loader:` calls this at its end."""
        self._epoch_runner.close()

    def __getattr__(self, name: str) -> Any:
        if name == "errors":  # not a property, which would keep a subclass from using the name
            return list(self._epoch_runner.errors)
        return object.__getattribute__(self, name)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _next_epoch(self) -> EpochState:
        """Return the state at the next epoch's start. Persistent workers keep their first seed."""
        keeps_seed = self.persistent_workers and self._epoch_state.seed is not None
        return (
            EpochState(self._epoch_state.seed, self._epoch_state.epoch + 1)
            if keeps_seed
            else EpochState()
        )

    def _note_position(self, state: EpochState, position: int | None) -> None:
        state.batches = position
        self._is_loaded &= state is not self._epoch_state

    def _describe(self) -> str:
        if self._is_stream:
            return "an IterableDataset"
        size = states.length_of(self.dataset) or 0
        if not self._description or self._description[0] != size:
            self._description = size, _describe(self.dataset)
        return self._description[1]


def _describe(dataset: Any) -> str:
    if isinstance(dataset, ImageList):
        return states.describe_source(source_for(dataset))
    try:
        source = FolderSource(dataset)
    except NotNative:
        return states.describe(dataset, None)
    return states.describe(dataset, ((source.path(i), source.label(i)) for i in range(source.size)))
