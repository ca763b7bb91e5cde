"""PyTorch's DataLoader with our pipeline behind it. docs/pytorch.md lists the differences."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import torch
from torch.utils import data

from .. import states
from ..checks import flag
from ..datasets import identity
from ..datasets.access import Access, PathOf
from ..datasets.images import ImageList
from ..errors import OptionError
from ..progress import Progress
from ..stats import Stats
from .bookmark import Bookmark, Sampling
from .engine import Engine
from .extras import Extras
from .folders import NativeFolders
from .iterator import BatchIterator
from .route import Route
from .rules import Unknown
from .transfer import CudaTransfer, Transfer, checked_device

_Sample = TypeVar("_Sample", covariant=True)
_Self = TypeVar("_Self", bound="DataLoader[Any]")


class DataLoader(data.DataLoader, Generic[_Sample]):  # type: ignore[misc]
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
        self._extras = extras = Extras(
            flag("native", native),
            None if device is None else checked_device(device),
            n_readers,
            read_slots,
            batch_slots,
            on_error,
            max_errors,
            sample_timeout,
            cache,
            path_of,
        )
        for name, value in extras._asdict().items():  # Lightning copies a loader by these
            self.__dict__.setdefault(name, value)
        self._engine = Engine(extras)
        self._mark = Bookmark()
        self._is_loaded = False  # whether the mark is a loaded state that no batch has followed
        self._description: tuple[int, str] | None = None
        self._is_stream = isinstance(dataset, data.IterableDataset)
        if self._is_stream and (device is not None or on_error != "raise" or cache):
            raise OptionError("device=, on_error= and cache= do not apply to an IterableDataset")
        if cache:
            self._engine.check(Route(self), self)

    def __iter__(self) -> Iterator[Any]:
        if self._is_stream:
            return super().__iter__()  # type: ignore[no-any-return]
        sampling = Sampling(self)
        mark, earlier = self._mark_to_start(sampling)
        position = mark.batches or 0
        with sampling.rewound(earlier):
            # These calls are in PyTorch's sequence, so that the order is PyTorch's too.
            keys = iter(sampling.sampler)
            if mark.seed is None:
                mark.seed = int(
                    torch.empty((), dtype=torch.int64).random_(generator=self.generator)
                )
                keys = iter(sampling.sampler) if self.num_workers else keys
            route = Route(self)
            sampling.note(mark)
            feed = self._engine.feed(self, route, sampling, sampling.noting_first_draw(keys, mark))
            if position or "global" in earlier:
                feed.skip(position)
                feed.is_known_to_end(position)  # it must draw while the generators are rewound
        epoch, steps = self._engine.begin(
            self, route, feed, mark.seed, Progress(mark.epoch, position)
        )
        self._mark, mark.batches = mark, position
        delivered = functools.partial(self._note_delivery, mark)
        return BatchIterator(epoch, steps, delivered, self._transfer(route), pin=self._pins())

    def explain(self) -> str:
        """Which steps run natively, and why the others do not."""
        if self._is_stream:
            return "Dataset: an IterableDataset, which goes to PyTorch's own iterator."
        return Route(self).explain()

    def state_dict(self) -> dict[str, Any]:
        """How far the latest epoch has been delivered."""
        mark = self._mark
        if mark.batches is None and not self._is_loaded:
            mark = self._following(mark)
            mark.generators = Sampling(self).states(with_global=False)
        return states.header("torch", self._describe()) | dataclasses.asdict(mark)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next `iter()` go on from `state`."""
        states.check(state, self.state_dict())
        self._mark, self._is_loaded = Bookmark.of(state), True
        if self._mark.batches is not None:
            Sampling(self).set_epoch(self._mark.sampler_epoch)

    def stats(self) -> Stats:
        return self._engine.stats()

    def __getattr__(self, name: str) -> Any:
        if name == "errors":  # not a property, which would keep a subclass from using the name
            return self._engine.errors
        return object.__getattribute__(self, name)

    def close(self) -> None:
        self._engine.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _following(self, mark: Bookmark) -> Bookmark:
        """Persistent workers keep their first seed, as PyTorch's do."""
        goes_on = self.persistent_workers and mark.seed is not None
        return Bookmark(mark.seed, mark.epoch + 1) if goes_on else Bookmark()

    def _mark_to_start(self, sampling: Sampling) -> tuple[Bookmark, Mapping[str, str]]:
        """And the states that the generators are to start it from."""
        mark = self._mark
        if not self._is_loaded or not _can_resume(mark, sampling):
            mark, self._is_loaded = self._following(mark), False
        return dataclasses.replace(mark), mark.generators

    def _note_delivery(self, mark: Bookmark, batches: int | None) -> None:
        mark.batches = batches
        self._is_loaded &= mark is not self._mark

    def _describe(self) -> str:
        dataset = self.dataset
        if self._is_stream:
            return "an IterableDataset"
        size = states.length_of(dataset) or 0
        if not self._description or self._description[0] != size:
            self._description = size, _describe(dataset)
        return self._description[1]

    def _transfer(self, route: Route) -> Transfer | None:
        if (device := self._extras.device) is None:
            return None
        kind = CudaTransfer if device.type == "cuda" else Transfer
        return kind(device, route.floats_on_device)

    def _pins(self) -> bool:
        if not self.pin_memory or self._extras.device is not None:
            return False
        accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
        if not accelerator or accelerator.type == "mps":
            warnings.warn("'pin_memory' is set, but no accelerator here can use it.", stacklevel=3)
            return False
        return True


def _can_resume(mark: Bookmark, sampling: Sampling) -> bool:
    if mark.batches is None:
        return True
    if mark.sampler_epoch != sampling.epoch:  # the script has chosen another
        return False
    if mark.batches and mark.sampler != sampling.shape:
        problem = f"was saved with {mark.sampler}, not {sampling.shape}. Its epoch starts afresh."
    elif mark.batches and not sampling.is_stock:
        problem = (
            f"cannot restore this sampler. Its first {mark.batches} batches are passed over, which "
            "is exact only if it gives the same order again."
        )
    else:
        return True
    warnings.warn(f"The loader's state {problem}", stacklevel=4)
    return mark.sampler == sampling.shape


def _describe(dataset: Any) -> str:
    if isinstance(dataset, ImageList):
        return identity.describe(Access(dataset))
    try:
        return states.describe(dataset, NativeFolders(dataset).samples)
    except Unknown:
        return states.describe(dataset, None)
