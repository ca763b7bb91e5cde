"""The labels of the image datasets: those that the user gives, and those that folders imply."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import DatasetError, OptionError, printable, warn
from .series import SPLIT_NAME
from .tree import LOOSE, FolderTree, composed

_IMAGENET_CLASS = re.compile(r"n\d{8}")
_SPLIT = re.compile(r"((train(ing)?|val(id(ation)?)?|test|data|images|batch|of)[\W\d_]*)+", re.I)
_SHARD_WORD = re.compile(r"(?<![a-z])(shard|part|chunk)s?(?![a-z])", re.I)
_SHARD_NUMBER = re.compile(r"(?<!\d)0\d{4}")  # as WebDataset and img2dataset write it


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


def what_archives_are(names: Collection[str]) -> Literal["classes", "shards", "unclear"]:
    """Judge archives that have no class folders by their names, without the suffixes."""
    if len(names := set(names)) < 2:
        return "shards"
    if all(map(_IMAGENET_CLASS.fullmatch, names)):
        return "classes"
    if all(map(_SPLIT.fullmatch, names)):
        return "shards"
    have_shard_words = all(map(_SHARD_WORD.search, names))
    if len({re.sub(r"\d+", "", name) for name in names}) == len(names):  # they differ in words
        return "unclear" if have_shard_words else "classes"
    return "shards" if have_shard_words or all(map(_SHARD_NUMBER.search, names)) else "unclear"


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
    if given is None and not omissions and (doubt := _why_meaningless(tree, len(paths))):
        warn(f"In {tree.title}, {doubt} If you want these labels, pass classes={_shown(classes)}.")
    if LOOSE in classes[1:] and given is None:
        warn(
            f"{counts[-1]} images lie directly in {tree.title}, "
            f'beside the class folders. They form a last class, "{LOOSE}".'
        )
    if given is None:
        for surprise in _surprising_orders([name for name in classes if name != LOOSE]):
            warn(f"In {tree.title}, {surprise}")
    return classes, np.repeat(np.array(labels, np.int64), counts)


def _why_meaningless(tree: FolderTree, images: int) -> str | None:
    """Return why the top-level folders are probably not the classes, or None."""
    classes, inside = tree.classes, tree.subfolders_with_images()
    if classes == [LOOSE] and images > 1 and not tree.in_archive:
        return (
            "there are no class folders, so all images have the label 0. To give them labels, use "
            "ImageList."
        )
    splits = [name for name in classes if SPLIT_NAME.fullmatch(name)]
    shared = [
        name for name, count in Counter(itertools.chain(*inside.values())).items() if count > 1
    ]
    is_alike = len(shared) > 1 and not tree.has_warned_of_wrappers
    if len(splits) > 1 or is_alike or (splits and len(inside[splits[0]]) > 1):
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
