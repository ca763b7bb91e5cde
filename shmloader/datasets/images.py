"""Datasets of image files."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..checks import flag, whole_number
from ..deferred import Deferred
from ..errors import PATH_NOTE, DatasetError, OptionError, printable
from ..imaging import engines
from ..imaging.picture import Picture
from ..imaging.pillow import Data
from ..memory.frozen import freeze
from ..transforms.compose import Transform, check_transform, transform_picture
from . import files
from .index import LazyList, PathTable
from .scan import LOOSE, Scan

PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes]

MAX_FILE_BYTES = 1 << 30


def decode_image(data: Data, transform: Transform | None = None) -> Any:
    """Decode a file's bytes as ImageFolder does: upright, RGB, and then through `transform`.

    With no transform the result is a uint8 (H, W, 3) array.
    """
    picture = Picture.open(memoryview(data).cast("B"), exif_transpose=True)
    return _computed(transform_picture(picture, transform))


def _computed(image: Any) -> Any:
    return image.compute() if isinstance(image, Deferred) else image


class ImageList:
    """Samples `(image, label)` from paths that you already have. Labels default to 0."""

    def __init__(
        self,
        paths: Iterable[PathLike],
        labels: ArrayLike | None = None,
        transform: Transform | None = None,
        *,
        engine: str = "auto",
        exif_transpose: bool = True,
        max_file_bytes: int = MAX_FILE_BYTES,
    ) -> None:
        if isinstance(paths, str | bytes | os.PathLike):
            raise OptionError("ImageList takes a list of paths; for a folder, use ImageFolder")
        if transform is not None:
            check_transform(transform)
        engines.check(engine)
        self.transform = transform
        self._engine = "native" if engines.HAS_KERNELS and engine != "pillow" else "pillow"
        self._exif_transpose = flag("exif_transpose", exif_transpose)
        self._max_file_bytes = whole_number("max_file_bytes", max_file_bytes)
        self._paths = PathTable(os.path.expanduser(os.fsencode(path)) for path in paths)
        self._labels = freeze(_label_array(labels, len(self._paths)))
        self._folder = os.getcwd()  # relative paths outlive a later chdir

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        path = self._paths[index]
        try:
            return self.decode(index, self.read(index))
        except Exception as error:
            vars(error)[PATH_NOTE] = path
            raise

    def read(self, index: int) -> bytes:
        return files.read(self._location(index), self._max_file_bytes)

    def decode(self, index: int, data: Data) -> tuple[Any, Any]:
        image, label = self._decode_deferred(index, data)
        return _computed(image), label

    @property
    def targets(self) -> Sequence[Any]:
        return LazyList(len(self), self._label)

    @property
    def samples(self) -> Sequence[tuple[str, Any]]:
        return LazyList(len(self), lambda index: (self._paths[index], self._label(index)))

    def _location(self, index: int) -> str:
        return os.path.join(self._folder, self._paths[index])

    def _label(self, index: int) -> Any:
        label = self._labels[index]
        if isinstance(label, np.ndarray):
            return label.copy()
        return label.item() if self._labels.dtype.kind in "iUS" else label

    def _read_into(self, index: int, buffer: memoryview) -> int:
        return files.read_into(self._location(index), buffer, self._max_file_bytes)

    def _decode_deferred(self, index: int, data: Data) -> tuple[Any, Any]:
        token = engines.native.set(self._engine == "native")
        try:
            picture = Picture.open(data, exif_transpose=self._exif_transpose)
            return transform_picture(picture, self.transform), self._label(index)
        finally:
            engines.native.reset(token)


def _label_array(labels: ArrayLike | None, count: int) -> NDArray[Any]:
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


class ImageFolder(ImageList):
    """Every image below `root`, in sorted order, labelled by its first-level folder."""

    def __init__(
        self,
        root: PathLike,
        transform: Transform | None = None,
        *,
        classes: Iterable[str] | None = None,
        engine: str = "auto",
        exif_transpose: bool = True,
        max_file_bytes: int = MAX_FILE_BYTES,
    ) -> None:
        if not isinstance(root, str | bytes | os.PathLike):
            raise OptionError(f"root must be a path, not {type(root).__name__}; see ImageList")
        self.root = os.path.expanduser(os.fsdecode(root))
        scan = Scan(self.root)
        self.classes = scan.classes if classes is None else _class_list(classes)
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        counts: dict[str, int] = {}
        paths = self._counted_paths(scan, counts)
        super().__init__(
            paths,
            None,
            transform,
            engine=engine,
            exif_transpose=exif_transpose,
            max_file_bytes=max_file_bytes,
        )
        if not counts:
            raise scan.nothing_found()
        labels = np.array([self.class_to_idx[name] for name in counts], np.int64)
        self._labels = freeze(np.repeat(labels, list(counts.values())))
        for omission in scan.omissions():
            warnings.warn(omission, stacklevel=2)
        if LOOSE in counts and len(scan.classes) > 1 and classes is None:
            warnings.warn(
                f"{counts[LOOSE]} images lie directly in {printable(self.root)}, beside the "
                f'class folders. They form a last class, "{LOOSE}".',
                stacklevel=2,
            )

    def _counted_paths(self, scan: Scan, counts: dict[str, int]) -> Iterator[str]:
        for name in scan.classes:
            for path in scan.images(name):
                if name not in self.class_to_idx:
                    raise DatasetError(
                        f"{printable(path)} belongs to class {name!r}, which is not in classes=. "
                        "Add it there, or choose the files yourself with ImageList."
                    )
                counts[name] = counts.get(name, 0) + 1
                yield path


def _class_list(classes: Iterable[str]) -> list[str]:
    if isinstance(classes, str | set | frozenset | dict) or not isinstance(classes, Iterable):
        raise OptionError(f"classes must be a list of folder names in order, not {classes!r}")
    names = list(classes)
    if len(set(names)) != len(names) or not all(isinstance(name, str) for name in names):
        raise OptionError("classes must be folder names, each given once")
    return names
