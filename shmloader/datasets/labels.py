"""The labels of the image datasets: those that the user gives, and those that folders imply."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import DatasetError, OptionError, printable, warn
from .tree import LOOSE, FolderTree


def label_array(labels: ArrayLike | None, count: int) -> NDArray[Any]:
    """Check the labels, and return them as a new array with one row for each path."""
    if labels is None:
        return np.zeros(count, np.int64)
    if callable(labels):
        raise OptionError("ImageList's second argument is the labels: write transform=...")
    try:
        array = np.asarray(labels).copy()
    except ValueError as error:
        raise OptionError(f"labels must all have one shape: {error}") from None
    if array.shape[:1] != (count,):
        given = len(array) if array.ndim else repr(labels)
        raise OptionError(f"There are {count} paths, so there must be {count} labels, not {given}")
    if array.dtype.kind in "US" and isinstance(labels, Sequence):
        return np.array(labels, object)  # NumPy would turn numbers among strings into strings
    whole = array.ndim == 1 and array.dtype.kind in "iu" and np.can_cast(array.dtype, np.int64)
    return array.astype(np.int64) if whole else array


def class_list(classes: Iterable[str]) -> list[str]:
    if isinstance(classes, str | set | frozenset | dict) or not isinstance(classes, Iterable):
        raise OptionError(f"classes must be a list of folder names in order, not {classes!r}")
    names = list(classes)
    if len(set(names)) != len(names) or not all(isinstance(name, str) for name in names):
        raise OptionError("classes must be folder names, each given once")
    return names


def folder_labels(
    tree: FolderTree, paths: Sequence[str], given: list[str] | None
) -> tuple[list[str], NDArray[np.int64]]:
    """Return the classes and each sample's label. `given` is the user's `classes=`."""
    if not len(paths):
        raise tree.nothing_found()
    classes = tree.classes if given is None else given
    numbers = {name: label for label, name in enumerate(classes)}
    labels: list[int] = []
    counts: list[int] = []
    for name, _, listing in tree.listings():
        if name not in numbers:
            raise DatasetError(
                f"{printable(paths[sum(counts)])} belongs to class {name!r}, which is "
                "not in classes=. Add it there, or choose the files yourself with ImageList."
            )
        labels.append(numbers[name])
        counts.append(len(listing.numbers))
    for omission in tree.omissions():
        warn(omission)
    if LOOSE in classes[1:] and given is None:
        warn(
            f"{counts[-1]} images lie directly in {tree.title}, "
            f'beside the class folders. They form a last class, "{LOOSE}".'
        )
    return classes, np.repeat(np.array(labels, np.int64), counts)
