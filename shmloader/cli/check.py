"""Decode every image in full. List those that fail, and count the classes, sizes and formats."""

from __future__ import annotations

import argparse
import copy
import functools
import warnings
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from ..datasets.images import ImageList
from ..errors import printable
from ..imaging import pillow
from ..loader import DataLoader
from .sources import add_source_arguments, open_dataset

_LINE = 100  # characters
_MOST_NAME = 60  # characters
_FEW_LABELS, _MOST_LABELS = 20, 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument(
        "--timeout", type=float, default=60.0, help="seconds allowed for one file (default: 60)"
    )


def run(arguments: argparse.Namespace) -> int:
    dataset = open_dataset(
        arguments.data, _size, labels=arguments.label_key, image=arguments.image_key
    )
    warnings.filterwarnings("ignore", r"In epoch|Starting the workers|\d+ of the dataset's files")
    counts = Counts(getattr(dataset, "classes", None) or ())
    loader = DataLoader(
        _with_facts(dataset), 32, on_error="skip", max_errors=1.0, sample_timeout=arguments.timeout
    )
    listed = 0
    with loader, tqdm(total=len(dataset), unit="image", leave=False) as progress:
        for facts, _ in loader:
            counts.add(facts)
            listed = _list_new_errors(loader, listed)
            progress.update(counts.images + listed - len(dataset._damaged) - progress.n)
        listed = _list_new_errors(loader, listed)
    files = len(dataset._damaged)
    verdict = f"{len(dataset)} images checked: {counts.images} good, {listed - files} bad."
    verdict += f" {files} damaged files could not be listed." if files else ""
    print(*counts.lines(), verdict, sep="\n", flush=True)
    return 1 if listed else 0


def _size(image: Image.Image) -> tuple[int, int]:
    """A transform that takes a PIL image forces the whole file to be decoded."""
    return image.size


def _with_facts(dataset: ImageList) -> ImageList:
    """Return a dataset that reads as this one does, and gives ImageFacts in place of each image."""
    dataset._use_policy("skip")
    len(dataset)  # it lists the samples now, so that the copy need not list them again
    inspected = copy.copy(dataset)
    vars(inspected)["decode"] = functools.partial(_decode_facts, dataset)
    return inspected


def _decode_facts(dataset: ImageList, index: int, data: bytes) -> tuple[ImageFacts, Any]:
    (width, height), label = dataset.decode(index, data)
    file, _ = dataset._split(index, data)
    with pillow.opened(file) as image:
        kind = f"{image.format} {image.mode}"
    # The label stays in the sample, because one that cannot be batched is a failure too.
    return ImageFacts(width, height, len(file), kind, ClassLabel(label)), label


def _list_new_errors(loader: DataLoader, listed: int) -> int:
    """Print the errors after the first `listed`, and return the total number of errors."""
    errors = loader.errors
    for error in errors[listed:]:
        tqdm.write(str(error))
    return len(errors)


class ImageFacts(NamedTuple):
    """What is known of one image. In a batch, each field has one value for each image."""

    width: Any
    height: Any
    file_bytes: Any
    kind: Any  # its format and mode
    label: Any  # a ClassLabel


class ClassLabel:
    """Holds a label that may name a class, or None. A batch keeps such objects as a list."""

    def __init__(self, label: Any) -> None:
        first = label[0] if isinstance(label, tuple) else label
        first = first.item() if isinstance(first, np.bool_ | np.integer) else first
        self.value = first if isinstance(first, int | str) else None


class Counts:
    """Collects ImageFacts, and describes them."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.images = 0
        self._classes = classes
        self._labels = Counter[int | str | None](dict.fromkeys(range(len(classes)), 0))
        self._kinds = Counter[str]()
        self._widths, self._heights, self._file_bytes = (array("q") for _ in range(3))

    def add(self, batch: ImageFacts) -> None:
        self.images += len(batch.kind)
        self._widths.extend(batch.width.tolist())
        self._heights.extend(batch.height.tolist())
        self._file_bytes.extend(batch.file_bytes.tolist())
        self._kinds.update(batch.kind)
        if len(self._labels) <= _MOST_LABELS + len(self._classes):
            self._labels.update(label.value for label in batch.label)

    def lines(self) -> Iterator[str]:
        if not self.images:
            return
        if self._has_classes():
            labels = sorted(self._labels, key=lambda label: (isinstance(label, str), label))
            counts = (f"{self._name(label)} ({self._labels[label]})" for label in labels)
            yield from _wrapped("Classes:", counts)
        yield from _wrapped("Formats:", (f"{kind} ({n})" for kind, n in self._kinds.most_common()))
        yield f"Width:     {_spread(self._widths, '{} px'.format)}"
        yield f"Height:    {_spread(self._heights, '{} px'.format)}"
        yield f"File size: {_spread(self._file_bytes, lambda n: tqdm.format_sizeof(n, 'B'))}"

    def _has_classes(self) -> bool:
        """Captions and serial numbers are not classes: most of them occur only once."""
        is_complete = self._labels.total() == self.images and None not in self._labels
        are_few = len(self._labels) <= max(_FEW_LABELS, self.images // 2)
        return is_complete and (are_few or bool(self._classes))

    def _name(self, label: object) -> str:
        is_named = isinstance(label, int) and 0 <= label < len(self._classes)
        return printable(str(self._classes[label] if is_named else label))[:_MOST_NAME]  # type: ignore[call-overload]


def _wrapped(heading: str, items: Iterable[str]) -> Iterator[str]:
    """Yield lines of items. textwrap would break a name that has spaces."""
    line = f"{heading:10}"
    for item in items:
        if len(line) + len(item) + 2 > _LINE:
            yield line
            line = " " * 10
        line += f" {item},"
    yield line.removesuffix(",")


def _spread(values: array[int], shown: Any) -> str:
    least, low, median, high, most = map(
        shown, np.percentile(values, [0, 5, 50, 95, 100], method="nearest").tolist()
    )
    if least == most:
        return f"all {least}"
    return f"{least} to {most}, median {median}, 90% within {low} to {high}"
