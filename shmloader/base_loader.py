"""What both loaders share: the order, counting epochs, and saved states."""

from __future__ import annotations

import dataclasses
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from . import states
from .checks import whole_number
from .datasets import identity
from .datasets.access import Access
from .datasets.mixing import warn_if_sorted_by_class
from .epochs import CLOSED, Brief, Epoch
from .errors import OptionError, SampleError, ShmLoaderError
from .event_loop import EventLoop
from .options import Options
from .order import Course, Order, block_length
from .pipeline.tally import Tally
from .progress import EpochCounter, Progress
from .stats import Stats

_Self = TypeVar("_Self", bound="Loader")


class Loader(ABC):
    def __init__(self, dataset: Any, options: Options) -> None:
        self._dataset = dataset
        # One for all epochs: a dataset may keep a session, which is tied to its loop.
        self._loop = EventLoop()
        access = self._access()  # refuses what is no dataset now, rather than at the first epoch
        self._options = options
        self._counter = EpochCounter(in_step_with_others=options.world_size > 1)
        self._closes = 0
        self._errors: list[SampleError] = []
        self._tally = Tally(0, self._parameters(access))
        # Not a WeakSet, whose callback is Python code and could swallow a Ctrl-C.
        self._epochs: list[weakref.ref[Epoch]] = []
        if options.shuffle == "blocks":
            warn_if_sorted_by_class(access, self._order(access).block)

    @property
    def dataset(self) -> Any:
        return self._dataset

    @property
    def batch_size(self) -> int:
        return self._options.batch_size

    @property
    def errors(self) -> list[SampleError]:
        """The failures so far of the epoch that was started last."""
        return list(self._errors)

    def __len__(self) -> int:
        """Batches in an epoch."""
        return self._order(self._access()).batches

    def stats(self) -> Stats:
        """Where the time went in the epoch that was started last, up to its latest batch."""
        return self._tally.stats(len(self._errors))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next `iter()` starts."""
        self._counter.choose(whole_number("epoch", epoch, least=0))

    def state_dict(self) -> dict[str, Any]:
        """How far the latest epoch has been delivered. Any rank's serves them all."""
        access, options = self._access(), self._options
        shuffle = identity.describe_shuffle(access, options.shuffle, self._order(access).block)
        return {
            **states.header("loader", identity.describe(access)),
            "shuffle": shuffle,
            "seed": options.seed,
            **dataclasses.asdict(self._counter.latest),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next `iter()` go on from `state`, with its seed."""
        states.check(state, own := self.state_dict())
        if state["shuffle"] != own["shuffle"]:
            raise OptionError(
                f"The state was saved with shuffle={state['shuffle']!r}, and this loader has "
                f"shuffle={own['shuffle']!r}"
            )
        progress = Progress(*(whole_number(key, state[key], 0) for key in ("epoch", "position")))
        if progress.position > len(self._dataset):
            raise OptionError(
                f"The state's position, {progress.position}, is past the dataset's end"
            )
        self._options = dataclasses.replace(self._options, seed=state["seed"])
        self._counter.load(progress)

    def __iter__(self) -> Iterator[Any]:
        access, progress = self._access(), self._counter.propose()
        order = self._order(access)
        order.steps_left(progress.position)  # refuses an epoch that the ranks cannot share evenly
        epoch = self._begin(access, order, progress)
        self._counter.start(progress)
        return epoch

    def _begin(self, access: Access, course: Course, progress: Progress) -> Epoch:
        brief = Brief(self, self._options, self._parameters(access), access, course, progress)
        closes = self._closes  # another thread, or a signal handler, may close it meanwhile
        try:
            epoch = self._start(brief)
        except Exception:
            if self._closes != closes:
                raise ShmLoaderError(CLOSED) from None
            raise
        self._epochs = [*(ref for ref in self._epochs if ref() is not None), weakref.ref(epoch)]
        self._errors, self._tally = epoch.failures.errors, epoch.tally
        if self._closes != closes:
            epoch.abort()
        return epoch

    def close(self) -> None:
        """End all unfinished epochs and stop the workers. A later `iter()` starts afresh."""
        self._closes += 1
        try:
            for ref in self._epochs:
                if (epoch := ref()) is not None:
                    epoch.abort()
        finally:  # its warning may have been turned into an error
            self._let_go()

    def _let_go(self) -> None:
        """Of all that outlives an epoch."""
        self._loop.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_epochs": []}  # a copy has no part in the original's iterators

    def _parameters(self, access: Access) -> dict[str, Any]:
        return dataclasses.asdict(self._options) | {"engine": access.engine}

    def _order(self, access: Access) -> Order:
        options = self._options
        return Order(
            size=len(self._dataset),
            batch_size=options.batch_size,
            shuffle=bool(options.shuffle),
            drop_last=options.drop_last,
            seed=options.seed,
            block=block_length(access.mean_bytes) if options.shuffle == "blocks" else 0,
            stored=access.stored_order,
            rank=options.rank,
            world_size=options.world_size,
        )

    @abstractmethod
    def _access(self) -> Access: ...

    @abstractmethod
    def _start(self, brief: Brief) -> Epoch: ...
