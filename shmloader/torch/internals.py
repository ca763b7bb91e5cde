"""Every private name of torch that the drop-in uses, and the probe that checks them.

Any release of torch may rename one. So nothing here fails on import, and the other functions may be
called only after `check` has passed.
"""

from __future__ import annotations

import dis
import functools
import inspect
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from ..errors import ShmLoaderError
from ..hooks.patches import Function, MakeHook, Patch, is_from, is_patched

_LOADER, _UTILS = "utils.data.dataloader", "utils.data._utils"
_BASE_ITERATOR = f"{_LOADER}._BaseDataLoaderIter"
_ITERATORS = f"{_LOADER}._SingleProcessDataLoaderIter", f"{_LOADER}._MultiProcessingDataLoaderIter"
_FETCHERS = f"{_UTILS}.fetch._MapDatasetFetcher", f"{_UTILS}.fetch._IterableDatasetFetcher"

# Our pipeline does the work of these, so it would skip a script's own version of one.
_STOOD_IN_FOR = (
    *(_BASE_ITERATOR, *_ITERATORS, *_FETCHERS, f"{_LOADER}._DatasetKind"),
    *(f"{_UTILS}.worker._worker_loop", f"{_UTILS}.collate.default_collate"),
)
_USED = (
    *(f"{_LOADER}.DataLoader.{name}" for name in ("_index_sampler", "_auto_collation")),
    *(f"{_UTILS}.worker.{name}" for name in ("_generate_state", "WorkerInfo", "_worker_info")),
    *(f"{_UTILS}.collate.{name}" for name in ("collate", "default_collate_fn_map")),
    *(f"{_UTILS}.collate.{name}" for name in ("collate_tensor_fn", "collate_numpy_array_fn")),
    f"{_UTILS}.pin_memory.pin_memory",
    "_utils.ExceptionWrapper",
    "_C._set_worker_signal_handlers",
    "_C._storage_Use_Count",
    "UntypedStorage._cdata",
    "Tensor._make_wrapper_subclass",
    "_C.DisableTorchFunctionSubclass",
    "autograd._profiler_enabled",
    "accelerator",  # it came with torch 2.6
)
_MISSING = object()


class NeedsPyTorch(ShmLoaderError):
    """Only PyTorch's own iterator can run this loader. The message says why."""


def _find(path: str, default: Any = _MISSING) -> Any:
    """Return what a dotted name in torch refers to."""
    found = torch
    for name in path.split("."):
        if (found := getattr(found, name, _MISSING)) is _MISSING:
            return default
    return found


def check() -> None:
    """Raise NeedsPyTorch if this torch does not fit, or if its loader has been changed."""
    for path in (*_USED, *_STOOD_IN_FOR):
        if _find(path) is _MISSING:
            raise NeedsPyTorch(f"torch {torch.__version__} has no torch.{path}")
    for path in _STOOD_IN_FOR:
        if not _is_stock(_find(path)):
            raise NeedsPyTorch(f"torch.{path} has been changed")
    if not _seeds_as_expected(_worker()._generate_state, _worker().WorkerInfo):
        raise NeedsPyTorch(f"the workers of torch {torch.__version__} start in another way")


def _is_stock(value: Any) -> bool:
    if isinstance(value, type):
        return value.__module__.startswith("torch.") and not is_patched(value)
    return is_from(value, "torch")


@functools.cache
def _seeds_as_expected(generate_state: Function, worker_info: type) -> bool:
    try:
        np.random.RandomState(generate_state(1, 0))
        worker_info(id=0, num_workers=1, seed=1, dataset=None)
    except Exception:
        return False
    return "_worker_info" in inspect.unwrap(data.get_worker_info).__code__.co_names


# Loaders


class Keys(NamedTuple):
    """Where a loader's keys come from."""

    sampler: Any
    is_batched: bool  # whether it gives a list of keys for each batch
    reported_length: int | None  # of an IterableDataset, once `len(loader)` has been called


def keys_of(loader: Any) -> Keys:
    """Subclasses override these names. Raises NeedsPyTorch if they are missing, or disagree."""
    try:
        is_stream = loader._dataset_kind == _find(f"{_LOADER}._DatasetKind").Iterable
        keys = Keys(
            loader._index_sampler, loader._auto_collation, loader._IterableDataset_len_called
        )
    except AttributeError as error:
        raise NeedsPyTorch(f"torch {torch.__version__} does not fit ({error})") from None
    if is_stream != isinstance(loader.dataset, data.IterableDataset):
        raise NeedsPyTorch("it chooses for itself whether its dataset is a stream")
    return keys


def draws_each_once(sampler: Any) -> bool:
    """Return whether this is the sampler that `shuffle=True` makes."""
    is_stock = type(sampler) is data.RandomSampler and not sampler.replacement
    return is_stock and getattr(sampler, "_num_samples", None) is None


def patch_iterator_choice(make_hook: MakeHook) -> list[Patch]:
    """Replace the method that makes a loader's iterator, if there is one."""
    return _patch(data.DataLoader, "_get_iterator", make_hook)


def patch_iterator_start(wrap: Callable[[Any, Any], Any]) -> list[Patch]:
    """Have each of PyTorch's iterators use `wrap(iterator, loader)` as its `collate_fn`."""

    def make_hook(original: Function) -> Function:
        def init(iterator: Any, loader: Any, *arguments: Any, **keywords: Any) -> None:
            original(iterator, loader, *arguments, **keywords)
            iterator._collate_fn = wrap(iterator, loader)

        return init

    return _patch(_find(_BASE_ITERATOR), "__init__", make_hook)


def patch_next(make_hook: MakeHook) -> list[Patch]:
    """Replace the `__next__` that PyTorch's iterators share."""
    return _patch(_find(_BASE_ITERATOR), "__next__", make_hook)


def is_next_patched() -> bool:
    return hasattr(_find(f"{_BASE_ITERATOR}.__next__", None), "_unhooked")


def patch_fetching(make_hook: MakeHook) -> list[Patch]:
    """Replace the methods that load and collate one batch. They take a fetcher and its keys."""
    return [each for path in _FETCHERS for each in _patch(_find(path), "fetch", make_hook)]


def _patch(owner: Any, name: str, make_hook: MakeHook) -> list[Patch]:
    return (
        [Patch.of(owner, name, make_hook).apply()] if name in getattr(owner, "__dict__", ()) else []
    )


# Iterators

_SingleProcess, _MultiProcessing = (_find(path, object) for path in _ITERATORS)
_is_profiling: Callable[[], bool] = _find("autograd._profiler_enabled", lambda: True)


def collate_fn_of(iterator: Any) -> Any:
    return getattr(iterator, "_collate_fn", None)


def is_at_start(iterator: Any) -> bool:
    """Return whether one of PyTorch's iterators has yielded no batch of its epoch yet."""
    return getattr(iterator, "_num_yielded", None) == 0


def profiled(*, has_workers: bool) -> AbstractContextManager[object]:
    """Take a batch within this block, so that torch's profiler shows it under its usual name."""
    if not _is_profiling():
        return nullcontext()
    kind = _ITERATORS[has_workers].rpartition(".")[2]
    name = f"enumerate(DataLoader)#{kind}.__next__"
    return torch.autograd.profiler.record_function(name)  # type: ignore[no-any-return]


class SingleProcessIterator(_SingleProcess):  # type: ignore[misc,valid-type]
    """PyTorch's iterator with no workers. It skips a profiler record that nothing would see.

    That saves more than the hooks cost in a batch that has no images.
    """

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._num_yielded = 0
        self._is_timed = is_next_patched()
        self._profile_name = f"enumerate(DataLoader)#{_SingleProcess.__name__}.__next__"

    @staticmethod
    def fits(loader: Any) -> bool:
        """Return whether PyTorch's own class is there, and takes a batch in the usual way."""
        is_there = _find(_ITERATORS[0]) is _SingleProcess and hasattr(_SingleProcess, "_next_data")
        is_there &= hasattr(loader, "_IterableDataset_len_called")
        return is_there and is_from(_SingleProcess.__next__, "torch")

    def __next__(self) -> Any:
        length = self._IterableDataset_len_called  # PyTorch warns of a stream that exceeds it
        is_too_long = length is not None and self._num_yielded >= length
        if is_too_long or self._is_timed or _is_profiling():
            return super().__next__()
        batch = self._next_data()
        self._num_yielded += 1
        return batch


class IteratorState(NamedTuple):
    """What scripts and frameworks look at in an iterator. PyTorch's names have an underscore."""

    dataset: Any
    index_sampler: Any
    sampler_iter: Iterator[Any]
    auto_collation: bool
    collate_fn: Any
    worker_init_fn: Any
    num_workers: int
    persistent_workers: bool
    prefetch_factor: int | None
    drop_last: bool
    timeout: float
    pin_memory: bool
    base_seed: int | None
    num_yielded: int
    rcvd_idx: int
    send_idx: int
    tasks_outstanding: int
    workers: list[Any]
    shutdown: bool


class PrivateNames:
    """Gives one of our iterators the private members of PyTorch's."""

    def state(self) -> IteratorState:
        raise NotImplementedError

    def stop_workers(self) -> None:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name[1:] in IteratorState._fields:
            return getattr(self.state(), name[1:])
        return object.__getattribute__(self, name)

    def _next_index(self) -> Any:
        return next(self.state().sampler_iter)

    def _shutdown_workers(self) -> None:
        self.stop_workers()


class MultiProcessingIterator(PrivateNames, _MultiProcessing):  # type: ignore[misc,valid-type]
    """The base of an iterator that a loader keeps. Frameworks stop only those of this class."""

    def start_epoch(self, loader: Any) -> None:
        raise NotImplementedError

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """PyTorch calls this for each later epoch of persistent workers."""
        self.start_epoch(loader)

    def __del__(self) -> None:
        """Our workers stop by themselves when they are dropped, and lose no Ctrl-C in that."""


# Workers


def _worker() -> Any:
    return sys.modules[f"torch.{_UTILS}.worker"]


def take_worker_signals() -> None:
    """Name a crash on stderr, and exit in silence at the parent's SIGTERM."""
    torch._C._set_worker_signal_handlers()


def become_worker(worker_id: int, workers: int, base_seed: int, dataset: Any) -> None:
    """Seed this process, and set what `get_worker_info` returns."""
    seed = base_seed + worker_id
    torch.set_num_threads(1)
    random.seed(seed)
    torch.manual_seed(seed)  # on every device
    np.random.seed(_worker()._generate_state(base_seed, worker_id))
    info = _worker().WorkerInfo(id=worker_id, num_workers=workers, seed=seed, dataset=dataset)
    _worker()._worker_info = info


def cease_to_be_worker() -> None:
    """Reset `get_worker_info` if this torch does so, before a stream's `finally` can see it."""
    code = dis.Bytecode(inspect.unwrap(_worker()._worker_loop))
    if [(each.opname, each.argval) for each in code].count(("STORE_GLOBAL", "_worker_info")) > 1:
        _worker()._worker_info = None


def wrapped_error(where: str) -> Any:
    """Return the exception that is being handled, in the form in which it leaves a worker."""
    return torch._utils.ExceptionWrapper(where=where)


def unwrapped_error(error: Any) -> Any:
    """Return the exception that PyTorch raises for a wrapped one. Any other value stays."""
    if isinstance(error, torch._utils.ExceptionWrapper):
        try:
            error.reraise()
        except Exception as raised:
            return raised.with_traceback(None)
    return error


# Batches


def collation() -> Any:
    """Return the module of `default_collate`, or None. It has the table of functions by type."""
    module = _find(f"{_UTILS}.collate", None)
    return module if hasattr(module, "default_collate_fn_map") else None


def pin_memory(batch: Any) -> Any:
    return _find(f"{_UTILS}.pin_memory.pin_memory")(batch)


def tensor_without_storage(kind: type, shape: Any, strides: Any, dtype: Any) -> Any:
    return torch.Tensor._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device="cpu")


def subclasses_ignored() -> AbstractContextManager[object]:
    """Within this block, no call goes to a subclass's `__torch_function__`."""
    return torch._C.DisableTorchFunctionSubclass()  # type: ignore[no-any-return]


def has_tensors(storage: Any) -> bool:
    """Return whether any tensor still uses an UntypedStorage."""
    return bool(_use_count(storage) > _use_count(torch.empty(1).untyped_storage()))


def counts_references() -> bool:
    """Return whether this torch has the names that `is_only_in` needs. It needs no `check`."""
    return hasattr(torch._C, "_storage_Use_Count") and hasattr(torch.UntypedStorage, "_cdata")


def is_only_in(storages: list[Any], index: int) -> bool:
    """Return whether nothing but this list refers to one of its UntypedStorages, or to its data."""
    return _references(storages, index) == _references_when_unused()


def _references(storages: list[Any], index: int) -> tuple[int, int]:
    """Tensors count in C++. `untyped_storage()` returns the one Python object, which does not."""
    return _use_count(storages[index]), sys.getrefcount(storages[index])


@functools.cache
def _references_when_unused() -> tuple[int, int]:
    storages = [torch.empty(1, device="cpu").untyped_storage()]
    return _references(storages, 0)


def _use_count(storage: Any) -> Any:
    return torch._C._storage_Use_Count(storage._cdata)
