"""Finds out which keys a PyTorch sampler will give, without reading it."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import CodeType, SimpleNamespace
from typing import Any

from torch.utils import data

from ..epoch.states import length_of
from ..ranks import local_ranks
from .state import unwrapped

_LEAST_SHARE = 0.5  # of the dataset, for all of it to count as used
_STOCK: tuple[type, ...] = (data.RandomSampler, data.SequentialSampler, data.DistributedSampler)
_STOCK += (data.SubsetRandomSampler, data.WeightedRandomSampler)
_COUNTING = {"ceil", "floor", "int", "items", "len", "math", "max", "min", "sum", "values"}


def keys_used(sampler: Any, dataset: Any, batch_size: int) -> Sequence[Any] | None:
    """Return keys of which all ranks together load most in an epoch, or None if none are known."""
    sampler = unwrapped(sampler)
    while type(sampler) is data.BatchSampler:
        sampler, batch_size = sampler.sampler, 1
    with suppress(Exception):
        if type(sampler) is data.SubsetRandomSampler:
            return list(sampler.indices)
        if type(sampler) in (list, tuple, range):
            is_flat = isinstance(sampler[0], numbers.Integral | str)
            return sampler if is_flat else [key for batch in sampler for key in batch]
        keys: Sequence[Any] = range(length_of(dataset) or 0)
        if type(sampler) is data.WeightedRandomSampler:
            keys = sampler.weights.nonzero()[:, 0].tolist()
        elif type(sampler) in (data.RandomSampler, data.SequentialSampler):
            keys = range(len(sampler.data_source))
        ranks = vars(sampler).get("num_replicas") or local_ranks()
        if _length(sampler, dataset) * batch_size * ranks >= _LEAST_SHARE * len(keys):
            return keys
    return None


def _length(sampler: Any, dataset: Any) -> int:
    """Return `len(sampler)`, or raise if that is not safe. Some draw their batches to count them.

    A user's `__len__` is run on a stand-in that has only data, and may only count.
    """
    if sampler is dataset or type(sampler) in _STOCK:
        return len(sampler)
    method, stand_in = type(sampler).__len__, SimpleNamespace()
    for name in set(_names_in(method.__code__)) - _COUNTING:
        value = vars(sampler)[name]
        is_data = type(value).__module__ in ("builtins", "collections", "numpy", "torch")
        if callable(value) or isinstance(value, Iterator):
            raise TypeError(f"{name} may do anything")
        setattr(stand_in, name, value if is_data else range(_length(value, dataset)))
    return int(method(stand_in))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
