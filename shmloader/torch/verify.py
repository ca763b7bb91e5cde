"""Loads a dataset's samples with and without the native engine, and compares them."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import numbers
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from ..datasets.images import ImageList
from ..diagnostics import decodes
from ..errors import DatasetError
from ..hooks import registry
from ..imaging import context
from ..options import whole_number
from ..rng.generators import UserGenerators
from ..rng.seeds import mix
from .batches.collation import bfloat16_arrays

_MOST_PRINTED = 10
_END = object()

# A sample's parts, by their place in it, such as "['image']". Each is an array or a text.
_Parts = dict[str, Any]


@dataclasses.dataclass(frozen=True, repr=False)
class Verification:
    """What `verify` found. It is true if samples loaded, and none of them differs."""

    samples: int
    differences: list[str]
    errors: list[str]
    gain: float
    native_share: float | None
    notes: list[str]

    def __bool__(self) -> bool:
        return not self.differences and len(self.errors) < self.samples

    def __repr__(self) -> str:
        lines = [f"{len(self.differences)} of {self.samples} samples differ."]
        lines += (f"  {line}" for line in self.differences[:_MOST_PRINTED])
        if self.errors:
            lines.append(f"{len(self.errors)} raised an error without the native engine:")
            lines += (f"  {line}" for line in self.errors[:_MOST_PRINTED])
        lines.append(f"With the native engine, a sample loads {self.gain:.1f} times as fast.")
        if self.native_share is not None:
            lines.append(f"It decoded {self.native_share:.0%} of the images.")
        return "\n".join(lines + self.notes)


def verify(dataset: Any, samples: int = 64) -> Verification:
    """Load samples with and without the native engine, from the same seeds, and compare them.

    It runs in this thread, and restores all random generators, the dataset's own included.

    Args:
        dataset: A dataset with `__getitem__` and `__len__`, an `IterableDataset`, or a loader.
            A loader's samples also go through its `collate_fn`, each as a batch of one.
        samples: How many to load. They are spread over a dataset, or are the first ones that a
            stream or a loader's sampler gives.

    Returns:
        A result to print. It is true if the samples are the same. Its `differences` and `errors`
        are lists of sentences, and `gain` is the CPU time without the engine over that with it.

    Raises:
        OptionError: If `samples` is not a positive integer.
        DatasetError: If `dataset` is neither a dataset nor a loader.

    Example:
        >>> from torchvision import datasets, transforms
        >>> from shmloader.torch import verify
        >>> verify(datasets.ImageFolder("data/train", transforms.RandomResizedCrop(32))).differences
        []
    """
    count, threads = whole_number("samples", samples), torch.get_num_threads()
    dataset = _dataset_of(dataset)
    torch.set_num_threads(1)  # as in a worker
    try:
        with UserGenerators(dataset).preserved():
            if type(dataset) is _Collated:
                dataset.choose_keys(count)
            for natively in (False, True):  # a first sample imports modules, and makes generators
                _load(dataset, 1, UserGenerators(dataset), natively)
            generators = UserGenerators(dataset)
            with generators.preserved():
                return _compare(functools.partial(_load, dataset, count, generators))
    finally:
        torch.set_num_threads(threads)


class _Collated:
    """The dataset of a PyTorch loader, whose samples also go through its `collate_fn`."""

    def __init__(self, loader: Any) -> None:
        self.dataset, self.collate_fn = loader.dataset, loader.collate_fn
        self._is_batched = loader.batch_sampler is not None
        self._keys: Any = None
        self._sampler = loader.batch_sampler if self._is_batched else loader.sampler

    def choose_keys(self, count: int) -> None:
        keys = itertools.chain.from_iterable(self._sampler) if self._is_batched else self._sampler
        self._keys = list(itertools.islice(keys, count))

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: int) -> Any:
        key = self._keys[index]
        if self._is_batched and getattr(self.dataset, "__getitems__", None):
            with bfloat16_arrays:
                return self.collate_fn(self.dataset.__getitems__([key]))
        return self.collate(self.dataset[key])

    def collate(self, sample: Any) -> Any:
        with bfloat16_arrays:
            return self.collate_fn([sample] if self._is_batched else sample)


class _CollatedStream(_Collated, IterableDataset):  # type: ignore[misc]
    def __iter__(self) -> Iterator[Any]:
        return map(self.collate, self.dataset)


def _dataset_of(given: Any) -> Any:
    """Return what is to be loaded for a dataset, a loader, or a framework's wrapper of a loader."""
    if isinstance(given, DataLoader) and not isinstance(given.dataset, ImageList):
        is_stream = isinstance(given.dataset, IterableDataset)
        return _CollatedStream(given) if is_stream else _Collated(given)
    kind = type(given)
    is_indexed = hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    if isinstance(given, IterableDataset) or (is_indexed and not isinstance(given, str | bytes)):
        return given
    for name in ("dataset", "loader"):
        if hasattr(given, name):
            return _dataset_of(getattr(given, name))
    raise DatasetError(f"verify takes a dataset or a loader, and {kind.__name__} is neither")


class _Run(NamedTuple):
    samples: dict[int, _Parts]
    seconds: float
    decodes: decodes.Decodes


def _compare(load: Callable[[bool], _Run]) -> Verification:
    plain, native = load(False), load(True)
    differences, notes = _differences(plain, native), registry.explain()
    if differences and _differences(plain, load(False)):
        notes.append(
            "The samples also differ between two runs without the native engine. So the dataset "
            "keeps a state or has a generator that cannot be seeded, and cannot be compared."
        )
    errors = [
        f"Sample {index}: {parts[' error']}"
        for index, parts in plain.samples.items()
        if " error" in parts
    ]
    decoded = native.decodes.native + native.decodes.pillow
    share = native.decodes.native / decoded if decoded else None
    gain = plain.seconds / native.seconds if native.seconds else 1.0
    return Verification(len(plain.samples), differences, errors, gain, share, notes)


def _load(dataset: Any, count: int, generators: UserGenerators, natively: bool) -> _Run:
    if isinstance(dataset, ImageList) and not natively:
        dataset = copy.copy(dataset)
        dataset._engine = "pillow"
    samples, seconds = {}, 0.0
    decodes.take()
    hooks = registry.Hooks()
    with hooks.installed() if natively else context.changed(is_native=False):
        for index, load in _loaders(dataset, count):
            generators.seed(mix(index))
            started = time.thread_time()
            parts = hooks.call(_parts_from, load) if natively else _parts_from(load)
            seconds += time.thread_time() - started
            if parts is None:
                break
            samples[index] = copy.deepcopy(parts)  # the dataset may use its arrays again
    return _Run(samples, seconds, decodes.take())


def _loaders(dataset: Any, count: int) -> Iterator[tuple[int, Callable[[], Any]]]:
    """Yield the number of each sample, and a function that returns the sample."""
    if isinstance(dataset, IterableDataset):
        stream = (sample for source in [dataset] for sample in source)  # `next` calls `__iter__`
        yield from enumerate(itertools.repeat(functools.partial(next, stream, _END), count))
        return
    size = len(dataset)
    for number in range(count := min(count, size)):
        index = number * size // count
        yield index, functools.partial(dataset.__getitem__, index)


def _parts_from(load: Callable[[], Any]) -> _Parts | None:
    """Return a sample's parts, or its error as the only part. Returns None at a stream's end."""
    try:
        return None if (sample := load()) is _END else dict(_parts(sample, ""))
    except Exception as error:
        return {" error": f"{type(error).__name__}: {str(error).partition(' at 0x')[0]}"}


def _parts(value: Any, place: str) -> Iterator[tuple[str, Any]]:
    yield f"{place} type", type(value).__name__
    if isinstance(value, torch.Tensor):
        yield f"{place} dtype", str(value.dtype)
        value = value.detach().cpu().to_dense()
        yield place, (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    elif isinstance(value, Image.Image):
        yield f"{place} mode", value.mode
        yield f"{place} palette", str(value.getpalette() if value.palette else None)
        yield place, np.asarray(value)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield f"{place} dtype", str(value.dtype)
        yield place, value
    elif isinstance(value, Mapping | list | tuple | np.ndarray):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _parts(item, f"{place}[{key!r}]")
    elif isinstance(value, str | bytes | numbers.Number | np.generic):
        yield place, repr(value)
    elif place.count(".") < 3:  # objects may refer to each other
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        for name in [field.name for field in fields] or list(getattr(value, "__dict__", ())):
            yield from _parts(getattr(value, name), f"{place}.{name}")


def _differences(plain: _Run, native: _Run) -> list[str]:
    """Return a sentence about the first difference in each sample that has any."""
    found = []
    for index in plain.samples | native.samples:
        theirs, ours = plain.samples.get(index, {}), native.samples.get(index, {})
        for place in sorted(theirs | ours, key=lambda place: place != " error"):
            if how := _difference(theirs.get(place, "none"), ours.get(place, "none")):
                found.append(f"Sample {index}{place}: {how}.")
                break
    return found


def _difference(theirs: Any, ours: Any) -> str | None:
    if isinstance(theirs, np.ndarray) and isinstance(ours, np.ndarray):
        if theirs.shape != ours.shape:
            return f"the shape {theirs.shape} became {ours.shape}"
        if theirs.tobytes() == ours.tobytes():
            return None
        if theirs.dtype.kind in "biuf":
            return f"the values differ by up to {np.abs(theirs.astype(float) - ours).max():.3g}"
    elif type(theirs) is type(ours) and theirs == ours:
        return None
    return f"{theirs!s:.100} became {ours!s:.100}"
