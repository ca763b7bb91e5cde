"""The drop-in's saved state: where it is in an epoch, and how its sampler can repeat that epoch."""

from __future__ import annotations

import base64
import itertools
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import data

from ..epoch.states import length_of
from ..errors import OptionError, warn
from ..options import whole_number
from .arguments import Arguments

_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_STOCK = (*_RANDOM, data.SequentialSampler, data.DistributedSampler, list, tuple, range)


def unwrapped(sampler: Any) -> Any:
    """Return the batch sampler within the wrappers that Lightning and Accelerate add."""
    while _is_accelerates(sampler):
        sampler = sampler.batch_sampler
    is_wrapper = type(sampler).__name__ == "_IndexBatchSamplerWrapper"
    return sampler._batch_sampler if is_wrapper else sampler


def _share(sampler: Any) -> str:
    """Describe which of the inner sampler's batches Accelerate's wrappers pass on."""
    if not _is_accelerates(sampler):
        return ""
    names = ("skip_batches", "num_processes", "split_batches")
    own = "".join(f", {name}={vars(sampler)[name]}" for name in names if vars(sampler).get(name))
    return _share(sampler.batch_sampler) + own


def _is_accelerates(sampler: Any) -> bool:
    is_theirs = type(sampler).__module__ == "accelerate.data_loader"
    return is_theirs and type(sampler).__name__ in ("BatchSamplerShard", "SkipBatchSampler")


class SamplerSetup:
    """A loader's samplers and generators."""

    def __init__(self, loader: Arguments) -> None:
        self.sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self.is_batched = loader.batch_sampler is not None
        self.dataset = loader.dataset
        self._inner, sizes = unwrapped(self.sampler), []
        while type(self._inner) is data.BatchSampler:
            sizes.append(self._inner.batch_size)
            self._inner = self._inner.sampler
        self.is_stock = type(self._inner) in _STOCK
        # With no workers, a sampler may want to see each step before it gives the next batch.
        self.may_peek = loader.num_workers > 0 or (self.is_stock and not loader.is_exact)
        ranks = getattr(self._inner, "num_replicas", 1)
        self.shape = f"{type(self._inner).__name__}, batches of {sizes}, {ranks} ranks"
        if type(self._inner) is data.DistributedSampler:
            self.shape += f", seed {self._inner.seed}"
        self.shape += _share(self.sampler)
        own = getattr(self._inner, "generator", None) if self.is_stock else None
        self._generators = {"loader": loader.generator, "sampler": own}
        if type(self._inner) in _RANDOM and own is None:
            self._generators["global"] = torch.default_generator

    @property
    def inner_length(self) -> int | None:
        """The number of keys that stock BatchSamplers group, if it is known."""
        if _is_accelerates(self.sampler):  # it may repeat keys, or pass some over
            return None
        return None if self._inner is unwrapped(self.sampler) else length_of(self._inner)

    @property
    def _size(self) -> int:
        return length_of(self.dataset) or 0

    @property
    def covers_dataset(self) -> bool:
        """Whether the sampler is known to draw from the whole dataset."""
        if type(self._inner) in (data.RandomSampler, data.SequentialSampler):
            return len(self._inner.data_source) == self._size
        return (
            type(self._inner) is data.DistributedSampler and len(self._inner.dataset) == self._size
        )

    def estimate_samples(self, largest_batch: int) -> int:
        """Return how many samples an epoch has. An estimate errs towards too many."""
        if (batches := length_of(self.sampler)) is None:
            return self._size
        most = batches * largest_batch
        return min(most, self.inner_length or most)

    @property
    def epoch(self) -> int | None:
        """The epoch that was given to the sampler's `set_epoch`, if it has such a method."""
        epoch = getattr(self._inner, "epoch", None)
        return epoch if isinstance(epoch, int) and hasattr(self._inner, "set_epoch") else None

    def set_epoch(self, epoch: int | None) -> None:
        if epoch is not None and self.epoch is not None:
            self._inner.set_epoch(epoch)

    def states(self, *, with_global: bool) -> dict[str, str]:
        return {
            name: _saved(generator)
            for name, generator in self._generators.items()
            if generator is not None and (with_global or name != "global")
        }

    def note(self, state: EpochState) -> None:
        state.sampler, state.sampler_epoch = self.shape, self.epoch
        state.generators = self.states(with_global=True)

    def noting_first_draw(self, keys: Iterator[Any] | None, state: EpochState) -> Iterator[Any]:
        """Give `keys`, and note the generators at the first one: the order is fixed only then.

        With no `keys`, the sampler is started at that moment.
        """

        def next_key(number: int) -> Any:
            nonlocal keys
            if not number:
                self.note(state)
            keys = iter(self.sampler) if keys is None else keys
            return next(keys)

        # A generator would end at the sampler's first error, and `for` would call `__iter__` again.
        return map(next_key, itertools.count())

    @contextmanager
    def rewound(self, states: Mapping[str, str]) -> Iterator[None]:
        """Set the generators to saved states. The global one is restored after the block."""
        # If it has the saved state already, the program restored it, and the draws are still due.
        must_restore = "global" in states and states["global"] != _saved(torch.default_generator)
        with torch.random.fork_rng(devices=[], enabled=must_restore):
            for name, text in states.items():
                if (generator := self._generators.get(name)) is not None:
                    _restore(generator, text)
            yield

    def check(self, state: EpochState) -> None:
        """Raise OptionError unless a state that was saved with this sampler is whole."""
        for name, text in state.generators.items():
            try:
                _restore(
                    torch.Generator(getattr(self._generators.get(name), "device", "cpu")), text
                )
            except (TypeError, ValueError, RuntimeError, zlib.error):
                raise OptionError(f"The state's generator {name!r} is damaged") from None
        if state.batches is None or state.sampler != self.shape:
            return
        if self.states(with_global=True).keys() - state.generators.keys():
            raise OptionError(
                "The state lacks a generator that this loader has. It is damaged, or it was saved "
                "with another generator= argument."
            )
        if self.is_stock and state.batches > len(self.sampler):
            raise OptionError(
                f"The state is after batch {state.batches}, but an epoch has {len(self.sampler)}"
            )


def _saved(generator: Any) -> str:
    return base64.b64encode(zlib.compress(generator.get_state().numpy().tobytes())).decode()


def _restore(generator: Any, text: str) -> None:
    raw = bytearray(zlib.decompress(base64.b64decode(text)))
    generator.set_state(torch.frombuffer(raw, dtype=torch.uint8))


@dataclass
class EpochState:
    """The fields of a saved state that follow its header."""

    seed: int | None = None  # of the augmentation; None until it has been drawn
    epoch: int = 0  # counts the epochs under that seed
    batches: int | None = None  # delivered; None between epochs
    sampler_epoch: int | None = None
    sampler: str = ""
    generators: dict[str, str] = field(default_factory=dict)  # as they were when the epoch began

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> EpochState:
        state = cls(**{name: saved[name] for name in cls.__dataclass_fields__})
        required = ("epoch",) if state.batches is None else ("epoch", "seed")
        for name in ("seed", "epoch", "batches", "sampler_epoch"):
            if saved[name] is not None or name in required:
                whole_number(
                    f"The state's {name}", saved[name], None if name == "sampler_epoch" else 0
                )
        if not isinstance(state.generators, Mapping) or not isinstance(state.sampler, str):
            raise OptionError(
                "The state is damaged: its generators or its sampler have a wrong type"
            )
        return state

    def can_resume(self, setup: SamplerSetup) -> bool:
        """Return whether this sampler can continue the epoch. It warns if that is not exact."""
        if self.batches is None:
            return True
        if self.sampler_epoch != setup.epoch:  # the script has chosen another epoch
            return False
        if self.batches and self.sampler != setup.shape:
            warn(
                f"The loader's state was saved with {self.sampler}, not {setup.shape}. Its epoch "
                "starts afresh."
            )
            return False
        if self.batches and not setup.is_stock:
            warn(
                f"The loader's state cannot restore this sampler. Its first {self.batches} batches "
                "are passed over, which is exact only if it gives the same order again."
            )
        return True
