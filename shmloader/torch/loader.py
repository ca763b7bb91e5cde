"""The drop-in: PyTorch's DataLoader, with our pipeline behind it."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from torch.utils import data

from ..datasets.readers import PathOf
from ..epoch.descriptions import loader_repr
from ..errors import OptionError
from ..stats import Stats
from .arguments import Extras, added_options
from .internals import NeedsPyTorch, draws_each_once
from .patching import accelerate
from .patching.records import record_of
from .runner import TorchRunner

_Sample = TypeVar("_Sample", covariant=True)
_Self = TypeVar("_Self", bound="DataLoader[Any]")


class DataLoader(data.DataLoader, Generic[_Sample]):  # type: ignore[misc]
    """A faster replacement for `torch.utils.data.DataLoader`, of which it is a subclass.

    Under the same `torch.manual_seed` it gives the same order, structure and dtypes. With
    `exact=True` the random augmentation is the same too. `explain()` says what runs natively.

    Args:
        dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn, pin_memory,
        drop_last, timeout, worker_init_fn, multiprocessing_context, generator, prefetch_factor,
        persistent_workers, pin_memory_device, in_order:
            These mean the same as in PyTorch.
        native: False runs the dataset and its transform exactly as they are.
        exact: True gives PyTorch's batches bit for bit. False seeds each batch by itself, so that
            the result does not depend on `num_workers`, and a worker that dies is replaced.
        device: A device, such as "cuda", to which each batch is moved before it is yielded.
        render: With `device`, "gpu" decodes and resizes JPEGs there, and "auto" does so while the
            loop waits for data. The batches are the same as with "cpu".
        n_readers, read_slots, batch_slots, on_error, max_errors, sample_timeout, cache, cache_dir,
        path_of:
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
        exact: bool = False,
        device: Any = None,
        render: str = "cpu",
        n_readers: int | None = None,
        read_slots: int | None = None,
        batch_slots: int | None = None,
        on_error: str = "raise",
        max_errors: float = 0.05,
        sample_timeout: float | None = None,
        cache: int | str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        path_of: PathOf | None = None,
    ) -> None:
        if shuffle == "blocks":  # type: ignore[comparison-overlap]
            raise OptionError('shuffle="blocks" needs shmloader.DataLoader, which has no sampler')
        given = locals()
        ours = {name: given[name] for name in _ADDED_OPTIONS}
        runner = TorchRunner(Extras.of(**ours))
        runner.epochs.prepare(dataset, runner.extras.options)  # the sampler asks for the length
        super().__init__(
            *(dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn),
            *(pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context, generator),
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        self._torch_runner = runner
        ours |= {"native": runner.extras.options.native, "device": runner.extras.device}
        for name, value in ours.items():  # Lightning copies a loader by these attributes
            self.__dict__.setdefault(name, value)
        runner.check(self)
        accelerate.keep(DataLoader)

    def __iter__(self) -> Iterator[Any]:
        """Start an epoch, and return an iterator over its batches."""
        try:
            batches = self._torch_runner.start(self)
        except NeedsPyTorch:
            return self._pytorchs_iterator()
        record_of(self).note_epoch(self._torch_runner.epochs.counters)
        return batches

    def _pytorchs_iterator(self) -> Iterator[Any]:
        collate_fn: Any = self.collate_fn
        if self._torch_runner.extras.options.native:
            self.collate_fn: Any = record_of(self).hooked_collate(self)
        try:
            return super().__iter__()  # type: ignore[no-any-return]
        finally:
            self.collate_fn = collate_fn

    def explain(self) -> str:
        """Return a text that says which steps run natively, and why the others do not."""
        return self._torch_runner.explain(self)

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's progress, as a dict that JSON can hold."""
        return self._torch_runner.state_dict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter()` continue from `state`, which `state_dict()` returned.

        Raises DatasetError if the state is from another dataset, and OptionError if it is damaged.
        """
        self._torch_runner.load_state_dict(self, state)

    def stats(self) -> Stats:
        """Return where the time went in the latest epoch. `print(loader.stats())` shows it."""
        return self._torch_runner.epochs.stats()

    def close(self) -> None:
        """Stop the workers and free the cache. `with loader:` calls this at its end."""
        self._torch_runner.epochs.close()

    def __repr__(self) -> str:
        if "_torch_runner" not in vars(self):  # as in the traceback of an invalid argument
            return object.__repr__(self)
        return loader_repr(self, self.dataset, _as_given(self))

    def __getattr__(self, name: str) -> Any:
        if name == "errors":  # not a property, which would keep a subclass from using the name
            return self._torch_runner.epochs.errors_of(self.dataset)
        return object.__getattribute__(self, name)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_ADDED_OPTIONS = added_options(DataLoader)


def _as_given(loader: DataLoader[Any]) -> dict[str, Any]:
    """Return a loader's arguments, without those that PyTorch has filled in."""
    extras = loader._torch_runner.extras
    theirs = inspect.signature(data.DataLoader.__init__).parameters.keys() - {"self", "dataset"}
    values = vars(extras.options) | extras._asdict()
    values |= {name: getattr(loader, name, None) for name in theirs}
    sampler, is_stream = loader.sampler, isinstance(loader.dataset, data.IterableDataset)
    if loader.batch_size is None and loader.batch_sampler is not None:
        del values["batch_size"], values["sampler"]
    else:
        del values["batch_sampler"]
        if draws_each_once(sampler):
            values |= {"shuffle": True, "sampler": None}
        elif type(sampler) is data.SequentialSampler or is_stream:
            del values["sampler"]
    if any(loader.collate_fn is stock for stock in (data.default_collate, data.default_convert)):
        del values["collate_fn"]
    if loader.prefetch_factor == 2:
        del values["prefetch_factor"]
    return values
