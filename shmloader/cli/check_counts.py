"""Counts the classes, sizes and formats of the images that `shmloader check` has decoded."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from ..errors import printable

_LINE = 100  # characters
_MOST_NAME = 60  # characters
_FEW_LABELS, _MOST_LABELS = 20, 100_000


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
