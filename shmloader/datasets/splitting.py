"""Divides a dataset's indices into random parts that keep the proportions of the classes.

A split depends only on the sizes, the seed and which labels are equal. Users rely on that to keep
their validation samples out of training, so no release may change a result of this module.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import OptionError, warn
from ..rng.seeds import SPLIT, sort_keys

Labels = NDArray[Any] | Sequence[Any]


def part_sizes(fractions: Any, size: int) -> list[int]:
    """Return the number of samples in each part, or raise OptionError."""
    values = _numbers(fractions)
    if all(isinstance(value, int) for value in values) and sum(values) == size:
        return list(map(int, values))
    if not math.isclose(sum(values), 1, abs_tol=1e-6):
        raise OptionError(
            f"fractions must add up to 1, or be whole numbers that add up to the {size} samples. "
            f"{values} add up to {sum(values):g}."
        )
    from fractions import Fraction  # slow to import

    exact = [Fraction(value).limit_denominator(10**9) for value in values]  # 0.7 becomes 7/10
    shares = [value * size / sum(exact) for value in exact]
    sizes = list(map(math.floor, shares))
    by_remainder = sorted(range(len(sizes)), key=lambda part: sizes[part] - shares[part])
    for part in by_remainder[: size - sum(sizes)]:
        sizes[part] += 1
    if any(value and not count for value, count in zip(values, sizes, strict=True)):
        warn(f"{size} samples are too few for the fractions {values}: the parts have {sizes}.")
    return sizes


def _numbers(fractions: Any) -> list[float]:
    values = _as_list(fractions)
    if not values or not all(map(_is_amount, values)):
        raise OptionError(
            "fractions must be a list with a number of at least 0 for each part, such as "
            f"[0.8, 0.2], not {fractions!r}"
        )
    return [int(v) if isinstance(v, numbers.Integral) else float(v) for v in values]


def _as_list(given: Any) -> list[Any] | None:
    """Return the items of a list, an array or any other ordered collection, or else None."""
    values = given.tolist() if hasattr(given, "tolist") else given
    is_list = isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping | Set)
    return list(values) if is_list else None


def _is_amount(value: object) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_number and 0 <= value < math.inf  # type: ignore[operator]


def split_indices(sizes: list[int], seed: int, labels: Labels | None) -> list[NDArray[np.int64]]:
    """Return the ascending indices of each part. With `labels`, the split is stratified.

    The samples are lined up class by class, in random order. Each part then takes samples at even
    distances along that line. So it gets its exact size, and its share of every class.
    """
    keys = sort_keys(sum(sizes), SPLIT, seed)
    firsts = None if labels is None else _first_of_class(labels)
    line = np.lexsort((keys,) if firsts is None else (keys, keys[firsts]))
    marks = np.concatenate([(np.arange(size) + 0.5) / max(size, 1) for size in sizes])
    parts = np.empty(len(line), np.int64)
    parts[line] = np.repeat(np.arange(len(sizes)), sizes)[np.argsort(marks, kind="stable")]
    return [np.flatnonzero(parts == part).astype(np.int64) for part in range(len(sizes))]


def split_groups(
    sizes: list[int], seed: int, labels: Labels | None, groups: Any
) -> list[NDArray[np.int64]]:
    """Return the ascending indices of each part. The samples of a group stay together.

    The groups are lined up as samples are in `split_indices`, by their commonest class. Each then
    goes to the part that is furthest behind its share.
    """
    total = sum(sizes)
    firsts, members, counts = np.unique(
        _first_of_group(groups, total), return_inverse=True, return_counts=True
    )
    keys = sort_keys(total, SPLIT, seed)
    classes = None if labels is None else _first_of_class(labels)
    by_class = () if classes is None else (keys[_commonest(classes, members)],)
    line = np.lexsort((keys[firsts], *by_class)).tolist()
    parts, filled = np.empty(len(line), np.int64), dict.fromkeys(np.flatnonzero(sizes).tolist(), 0)
    for left, group in zip(range(len(line), 0, -1), line, strict=True):
        empty = [part for part, count in filled.items() if not count]
        placed = sum(filled.values()) + int(counts[group])
        behind = {part: sizes[part] * placed - filled[part] * total for part in filled}
        parts[group] = part = max(empty if len(empty) >= left else behind, key=behind.__getitem__)
        filled[part] += int(counts[group])
    if len(line) < len(filled):
        warn(f"{len(line)} groups are too few for {len(filled)} parts, so a part is empty.")
    return [np.flatnonzero(parts[members] == part).astype(np.int64) for part in range(len(sizes))]


def _first_of_group(groups: Any, total: int) -> NDArray[Any]:
    """For each sample, return the index of the first sample of its group. Raises OptionError."""
    values = _as_list(groups)
    if values is None or len(values) != total:
        raise OptionError(f"groups must be a list with one value for each of the {total} samples")
    seen: dict[Hashable, int] = {}
    try:
        keys = (_key(list(value) if isinstance(value, tuple) else value) for value in values)
        found = [seen.setdefault(key, index) for index, key in enumerate(keys)]
    except TypeError as error:
        raise OptionError(
            f"Each of groups must be a number, a string or a tuple: {error}"
        ) from None
    if None in seen:
        raise OptionError(f"The group of sample {seen[None]} is None or NaN. Give each sample one.")
    return np.array(found, np.int64)


def _commonest(classes: NDArray[Any], members: NDArray[Any]) -> NDArray[Any]:
    """Return the commonest class in each group. `members` has the group of each sample."""
    pairs, counts = np.unique(members * len(classes) + classes, return_counts=True)
    groups, found = np.divmod(pairs, max(1, len(classes)))
    order = np.lexsort((-counts, groups))
    return np.take(found[order], np.unique(groups[order], return_index=True)[1])


def _first_of_class(labels: Labels) -> NDArray[Any] | None:
    """For each sample, return the index of the first sample with an equal label."""
    if isinstance(labels, np.ndarray) and labels.ndim == 1 and labels.dtype.kind in "biuUS":
        _, firsts, classes = np.unique(labels, return_index=True, return_inverse=True)
        return np.take(firsts, classes)
    seen: dict[Hashable, int] = {}
    try:
        found = [seen.setdefault(_key(labels[index]), index) for index in range(len(labels))]
    except (TypeError, IndexError):  # labels such as dicts, or a subclass with more samples
        return None
    return np.array(found, np.int64)


def _key(label: Any) -> Any:
    """Return a value that is equal for equal labels. Of a tuple, only the first item counts."""
    if isinstance(label, tuple) and label:
        return _key(label[0])
    if hasattr(label, "__array__"):
        array = np.asarray(label)
        if array.ndim and not array.dtype.hasobject:
            return array.tobytes()
        label = array.tolist()
    if isinstance(label, list):
        return tuple(map(_key, label))
    return None if label != label else label  # NaN is not equal to itself
