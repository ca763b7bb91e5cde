"""What DataLoader and SequentialLoader share: their order, their epochs and their saved states."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ParamSpec, TypeVar

import numpy as np

from ..batch.formats import RowFormat
from ..datasets.readers import PathOf
from ..datasets.source import SampleSource, source_for
from ..errors import ArgumentError, OptionError, SampleError, warn
from ..options import Options, whole_number
from ..rng.seeds import WeightedChoice
from ..stats import Stats
from . import splits, states
from .iterator import EpochConfig
from .order import OrderSampler, block_length
from .runner import EpochRunner
from .sampler import EpochTracker, Progress
from .weights import weighted_choice

_Arguments = ParamSpec("_Arguments")

# What to use instead of PyTorch's arguments.
_ADVICE = {
    "num_workers": (
        "DataLoader starts one decoder for each CPU, and n_decoders= sets another number. "
        "SequentialLoader has no workers."
    ),
    "sampler": (
        "Use shuffle= for a random order, weights= and num_samples= for a weighted one, rank= and "
        "world_size= for distributed training, and dataset.subset() for a part of the images."
    ),
    "batch_sampler": "batch_size=, shuffle=, drop_last= and weights= decide the batches.",
    "collate_fn": "Arrays and numbers are stacked, and other objects are put in lists.",
    "pin_memory": "Batches are NumPy arrays in shared memory, which is not pinned.",
    "pin_memory_device": "Batches are NumPy arrays in shared memory, which is not pinned.",
    "prefetch_factor": "DataLoader's batch_slots= sets how many batches are loaded ahead.",
    "worker_init_fn": "Each sample is seeded from seed=, so workers need no seeding.",
    "generator": "seed= decides the order and the augmentation.",
    "timeout": "DataLoader's sample_timeout= limits the seconds that one sample may take.",
    "in_order": "Batches always arrive in order.",
}

_Self = TypeVar("_Self", bound="BaseLoader")


def refuses_torch_arguments(init: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """Have an `__init__` explain PyTorch's arguments. Its signature in `help()` stays the same."""

    @functools.wraps(init)
    def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        if given := [name for name in kwargs if name in _ADVICE]:
            lines = (
                f"{name}= is an argument of PyTorch's loader, not of this one. {_ADVICE[name]}\n"
                for name in given
            )
            raise ArgumentError(
                f"{''.join(lines)}To keep PyTorch's arguments, use shmloader.torch.DataLoader."
            )
        init(*args, **kwargs)

    return checked


class BaseLoader:
    """The methods and properties of both core loaders."""

    _inline = False  # True loads in the calling thread
    _hidden_options: tuple[str, ...] = ()  # those that `stats()` leaves out
    _shares_blocks = False  # True continues a state of format 1, whose ranks share every block
    _weights: WeightedChoice | None = None

    def __init__(
        self, dataset: Any, options: Options, path_of: PathOf | None = None, weights: Any = None
    ) -> None:
        self._dataset, self._options, self._path_of = dataset, options, path_of
        self._runner = EpochRunner()
        self._runner.prepare(dataset, options)
        source = source_for(dataset)  # it raises DatasetError if this is not a dataset
        if weights is not None:
            self._set_weights(weights)
        elif options.num_samples:
            raise OptionError(
                "num_samples= is the number of draws by weights=, so it needs that too. To make "
                "all samples equally likely, pass weights=[1] * len(dataset)."
            )
        self._runner.show(self._parameters(source))
        self._tracker = EpochTracker(has_other_ranks=options.world_size > 1)
        if options.shuffle == "blocks":
            _warn_if_sorted_by_class(source, self._sampler(source))

    def __iter__(self) -> Iterator[Any]:
        """Start the next epoch, and return an iterator over its batches."""
        source = source_for(self._dataset, self._path_of, self._runner.loop)
        progress = self._tracker.upcoming()
        sampler = self._sampler(source, progress)
        progress.splits = sampler.splits
        sampler.batches_left(progress.position)  # it raises now if the ranks cannot share the epoch
        source.expect_order(is_sequential=self._options.shuffle is not True)
        pads = self._options.pad_last
        rows = sampler.batch_size if pads else min(sampler.batch_size, sampler.size)
        config = EpochConfig(
            sampler=sampler,
            source=source,
            batch_format=RowFormat(rows, pads=pads),
            options=self._options,
            progress=progress,
            inline=self._inline,
            on_startup=self._on_startup,
            weights=self._weights,
        )
        iterator = self._runner.start(config, self._parameters(source))
        self._tracker.start(progress)
        return iterator

    def __len__(self) -> int:
        """Return the number of batches in an epoch."""
        return self._sampler(source_for(self._dataset)).batches_left(0)

    @property
    def dataset(self) -> Any:
        """The dataset that the loader was given."""
        return self._dataset

    @property
    def batch_size(self) -> int:
        """The number of samples in a full batch."""
        return self._options.batch_size

    @property
    def errors(self) -> list[SampleError]:
        """One error for each sample that has failed so far in the latest epoch.

        A damaged shard or table that was left out has one error, whose `index` is -1.
        """
        return self._runner.errors_of(self._dataset)

    def stats(self) -> Stats:
        """Return where the time went in the latest epoch. `print(loader.stats())` shows it."""
        return self._runner.stats()

    def explain(self) -> str:
        """Return a text that says which work is native and why, and what the cache keeps."""
        from . import descriptions  # slow to import

        return descriptions.explain(source_for(self._dataset), self._options)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, counted from 0, that the next `iter()` starts.

        Raises OptionError if `epoch` is negative or no whole number.
        """
        self._tracker.set_epoch(whole_number("epoch", epoch, least=0))

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's progress as a small dict that JSON can hold.

        It counts the batches that were yielded, not those that were prefetched. The state of any
        rank can be loaded on all ranks.
        """
        state, progress = self._state_without_splits(), self._tracker.latest
        if self._weights:
            return state | {"version": states.WEIGHTS_VERSION, **self._state_of_weights()}
        if not self._has_own_blocks:
            return state
        earlier = splits.before(progress.splits, progress.position)
        return state | {"version": states.SPLITS_VERSION, "splits": list(map(list, earlier))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter()` continue from `state`, which `state_dict()` returned.

        The state's seed replaces the loader's. Raises DatasetError if the state is from another
        dataset, and OptionError if it is damaged or was saved with another `shuffle`, `weights` or
        `num_samples`.
        """
        own = self._state_without_splits()
        states.check(state, own, self._dataset, newest=states.WEIGHTS_VERSION)
        for name, value in (*self._state_of_weights().items(), ("shuffle", own["shuffle"])):
            if state.get(name) != value:
                raise OptionError(
                    f"The state was saved with {name}={state.get(name)!r}, and this loader has "
                    f"{name}={value!r}. Pass the same {name}, or call set_epoch() instead to "
                    "start an epoch from its beginning."
                )
        epoch, position = (whole_number(key, state[key], 0) for key in ("epoch", "position"))
        if position > self._epoch_size():
            raise OptionError(f"The state's position, {position}, is past the dataset's end")
        progress, has_splits = Progress(epoch, position), state["version"] == states.SPLITS_VERSION
        if has_splits:
            progress.splits = splits.parse(state.get("splits"), position, len(self._dataset))
        self._options = dataclasses.replace(self._options, seed=state["seed"])
        self._shares_blocks = not has_splits
        self._tracker.load(progress)

    def close(self) -> None:
        """Stop the workers and free the cache. `with loader:` calls this at its end.

        An unfinished iterator then raises ShmLoaderError. A new `iter()` starts new workers.
        """
        self._runner.close()

    def __repr__(self) -> str:
        values = vars(self._options) | {"path_of": self._path_of}
        from . import descriptions

        return descriptions.loader_repr(self, self._dataset, values)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _on_startup(self, seconds: float) -> None:
        """Receive the time that the workers took to start."""

    def _set_weights(self, weights: Any) -> None:
        options = self._options
        if options.shuffle == "blocks":
            raise OptionError(
                'weights= draws samples from all over the dataset, but shuffle="blocks" reads '
                "neighbours together. Remove one of the two."
            )
        self._weights = choice = weighted_choice(weights, self._dataset)
        self._options = dataclasses.replace(
            options,
            shuffle=True,  # the draw is random, whichever value was given
            weights=weights if isinstance(weights, str) else f"{choice.size} numbers",
            num_samples=options.num_samples or choice.size,
        )

    def _epoch_size(self) -> int:
        """Return the number of samples in an epoch, on all ranks together."""
        size = len(self._dataset)
        if self._weights and self._weights.size != size:
            raise OptionError(
                f"The weights are for {self._weights.size} samples, but the dataset now has "
                f"{size}. Make a new loader."
            )
        return self._options.num_samples or size

    def _state_of_weights(self) -> dict[str, Any]:
        weights = f"digest {self._weights.digest}" if self._weights else None
        return {"weights": weights, "num_samples": self._options.num_samples}

    def _parameters(self, source: SampleSource) -> dict[str, Any]:
        hidden = self._hidden_options + (() if self._weights else ("weights", "num_samples"))
        shown = {n: v for n, v in vars(self._options).items() if n not in hidden}
        return shown | {"engine": source.engine}

    @property
    def _has_own_blocks(self) -> bool:
        return self._options.shuffle == "blocks" and not self._shares_blocks

    def _state_without_splits(self) -> dict[str, Any]:
        source, options, progress = source_for(self._dataset), self._options, self._tracker.latest
        block = self._sampler(source).block
        return {
            **states.header("loader", states.describe_source(source)),
            "shuffle": states.describe_blocks(source, block) if block else options.shuffle,
            "seed": options.seed,
            "epoch": progress.epoch,
            "position": progress.position,
        }

    def _sampler(self, source: SampleSource, start: Progress | None = None) -> OrderSampler:
        options, table, start = self._options, source.file_table, start or Progress()
        continued = splits.continued(start.splits, start.position, options.world_size)
        return OrderSampler(
            size=self._epoch_size(),
            batch_size=options.batch_size,
            shuffle=bool(options.shuffle),
            drop_last=options.drop_last,
            seed=options.seed,
            block=block_length(source.mean_bytes) if options.shuffle == "blocks" else 0,
            stored_order=table.stored_order if table else lambda: None,
            rank=options.rank,
            world_size=options.world_size,
            splits=continued if self._has_own_blocks else (),
            weights=self._weights,
            may_be_empty=options.pad_last,
        )


def _warn_if_sorted_by_class(source: SampleSource, sampler: OrderSampler) -> None:
    labels = source.dataset._labels if source.file_table else np.empty(0)
    # One rank mixes two blocks fully. Several ranks each get a run of neighbouring samples.
    harmless = 2 * sampler.block if sampler.world_size == 1 else 0
    if labels.ndim != 1 or labels.dtype.kind not in "iUSO" or len(labels) <= harmless:
        return
    labels = labels if (stored := sampler.stored_order()) is None else labels[stored]
    changes = np.count_nonzero(labels[1:] != labels[:-1])
    # In random order, neighbours would differ about as often as samples that lie far apart.
    expected = max(np.count_nonzero(labels != np.roll(labels, len(labels) // n)) for n in (2, 3))
    if changes < expected / 4:
        warn(
            'The images are stored class by class, so with shuffle="blocks" each batch will hold '
            "only a few classes, which harms training. Mix them first: "
            "shmloader pack SOURCE OUT.zip"
        )
