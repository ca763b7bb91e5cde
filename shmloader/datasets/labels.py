"""The labels of the image datasets: those that the user gives, and those that folders imply."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import DatasetError, OptionError, printable, warn
from .series import SPLIT_NAME
from .tree import LOOSE, FolderTree, composed


def label_array(labels: ArrayLike | None, count: int) -> NDArray[Any]:
    """Check the labels, and return them as a new array with one row for each path."""
    if labels is None:
        return np.zeros(count, np.int64)
    if callable(labels):
        raise OptionError("ImageList's second argument is the labels: write transform=...")
    try:
        # An array of strings would pad each label to the longest, and turn numbers into text.
        is_text = isinstance(labels, Sequence) and _has_text(labels)
        array = np.array(labels, object) if is_text else np.asarray(labels).copy()
        if is_text and set(map(type, array.flat)) & {list, tuple, np.ndarray}:
            raise ValueError("some are longer than others")
    except ValueError as error:
        raise OptionError(f"labels must all have one shape: {error}") from None
    if array.shape[:1] != (count,):
        given = len(array) if array.ndim else repr(labels)
        raise OptionError(f"There are {count} paths, so there must be {count} labels, not {given}")
    if array.dtype.kind in "US" and isinstance(labels, Sequence):
        return np.array(labels, object)  # each label is an array of strings
    whole = array.ndim == 1 and array.dtype.kind in "iu" and np.can_cast(array.dtype, np.int64)
    return array.astype(np.int64) if whole else array


def label_at(labels: NDArray[Any], index: int) -> Any:
    """Return one of the labels that `label_array` has returned, as a sample has it."""
    label = labels[index]
    if isinstance(label, np.ndarray):
        return label.copy()
    return label.item() if labels.dtype.kind in "iUS" else label


def _has_text(labels: Sequence[Any]) -> bool:
    """Return whether there is a string among the labels, or in the lists among them."""
    kinds = set(map(type, labels))
    if any(issubclass(kind, str | bytes) for kind in kinds):
        return True
    if not any(issubclass(kind, list | tuple) for kind in kinds):
        return False
    rows = (label for label in labels if isinstance(label, list | tuple))
    return _has_text(list(itertools.chain.from_iterable(rows)))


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
    numbers = {composed(name): label for label, name in enumerate(classes)}
    numbers |= {name: label for label, name in enumerate(classes)}  # it may have both forms
    labels: list[int] = []
    counts: list[int] = []
    for name, _, listing in tree.listings():
        if (label := numbers.get(name, numbers.get(composed(name)))) is None:
            raise DatasetError(
                f"{printable(paths[sum(counts)])} belongs to class {name!r}, which is "
                "not in classes=. Add it there, or choose the files yourself with ImageList."
            )
        labels.append(label)
        counts.append(len(listing.numbers))
    omissions = list(tree.omissions())
    for omission in omissions:
        warn(omission)
    if given is None:
        for doubt in _doubts(tree, counts, has_omissions=bool(omissions)):
            warn(doubt)
    return classes, np.repeat(np.array(labels, np.int64), counts)


def _doubts(tree: FolderTree, counts: list[int], *, has_omissions: bool) -> Iterator[str]:
    """Yield a warning for each sign that the labels are not those that the user expects."""
    classes, inside = tree.classes, tree.subfolders_with_images()
    subfolders = Counter(itertools.chain(*inside.values()))
    shared = sum(count > 1 for count in subfolders.values())  # the names that several classes have
    if shared and tree.wrappers == len(classes):
        yield (
            f"The classes are {', '.join(map(printable, classes[:3]))} and so on, but their "
            "subfolders have the same names. If the subfolders are the real classes, name each "
            'archive with its wrapper folder: ["a.zip/a", "b.zip/b"].'
        )
    elif not has_omissions and (why := _why_meaningless(tree, sum(counts), inside, shared)):
        yield f"In {tree.title}, {why} If you want these labels, pass classes={_shown(classes)}."
    if LOOSE in classes[1:]:
        yield (
            f"{counts[-1]} images lie directly in {tree.title}, "
            f'beside the class folders. They form a last class, "{LOOSE}".'
        )
    for surprise in _surprising_orders([name for name in classes if name != LOOSE]):
        yield f"In {tree.title}, {surprise}"


def _why_meaningless(
    tree: FolderTree, images: int, inside: dict[str, set[str]], shared: int
) -> str | None:
    """Return why the top-level folders are probably not the classes, or None."""
    classes = list(inside)
    if classes == [LOOSE] and images > 1 and not tree.in_archive:
        return (
            "there are no class folders, so all images have the label 0. To give them labels, use "
            "ImageList."
        )
    splits = [name for name in classes if SPLIT_NAME.fullmatch(name)]
    if len(splits) > 1 or shared > 1 or (splits and len(inside[splits[0]]) > 1):
        names = " and ".join(f'"{printable(name)}"' for name in (splits or classes)[:2])
        return (
            f"folders such as {names} are taken for the classes, but the layout looks like one "
            "with splits. The root must be the folder of one split, with a folder for each class."
        )
    if len(classes) == 1 and len(inside[classes[0]]) > 1 and not tree.in_archive:
        return (
            f'"{printable(classes[0])}" is the only class, so all images have the label 0. If its '
            "subfolders are the classes, make it the root."
        )
    return None


def _shown(classes: list[str]) -> str:
    names = [f'"{printable(name)}"' for name in classes[:3]]
    return f"[{', '.join(names + ['...'] * (len(classes) > 3))}]"


def _surprising_orders(classes: list[str]) -> Iterator[str]:
    """Yield a warning if the order is not the expected one. Trained models need it to stay."""
    if all(map(str.isdecimal, classes)) and classes != (by_number := sorted(classes, key=int)):
        label = next(label for label, name in enumerate(classes) if name != by_number[label])
        yield (
            f'the numbered classes are sorted as text, as torchvision does, so "{classes[label]}" '
            f"has label {label}. To sort them by number, pass "
            "classes=sorted(dataset.classes, key=int). To keep this order, pass it as classes=."
        )
    if (names := list(map(composed, classes))) != sorted(set(names)):
        yield (
            "class names are in decomposed Unicode, as macOS writes them, so the labels differ "
            "from those of a copy with composed names. For the same labels in both, pass "
            'classes=sorted({unicodedata.normalize("NFC", name) for name in dataset.classes}).'
        )
