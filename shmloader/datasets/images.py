"""Datasets of image files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..batch.records import Deferred
from ..errors import PATH_NOTE, DatasetError, OptionError, printable, warn
from ..imaging import engines
from ..imaging.pillow import Data
from ..imaging.planned import PlannedImage
from ..memory.frozen import freeze
from ..options import flag, whole_number
from ..storage.filesystem import FileSystem
from ..transforms.compose import Transform, check_transform, transform_image
from .file_tables import FileTable
from .index import LazyList, PathTable
from .old_pickles import renamed
from .roots import open_paths, open_root
from .tree import LOOSE, FolderTree

PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes]

MAX_FILE_BYTES = 1 << 30


def decode_image(data: Data, transform: Transform | None = None) -> Any:
    """Decode a file's bytes as ImageFolder does: upright, RGB, and then through `transform`.

    With no transform the result is a uint8 (H, W, 3) array.
    """
    image = PlannedImage.open(memoryview(data).cast("B"), exif_transpose=True)
    return _computed(transform_image(image, transform))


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
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(paths, str | bytes | os.PathLike):
            raise OptionError("ImageList takes a list of paths; for a folder, use ImageFolder")
        self._init_loading(transform, engine, exif_transpose, max_file_bytes)
        with closing(FileSystem(storage_options)) as filesystem:
            self._files: FileTable = open_paths(PathTable(map(_text, paths)), filesystem)
        self._labels = freeze(_label_array(labels, len(self._paths)))

    def _init_loading(
        self, transform: Transform | None, engine: str, exif_transpose: bool, max_file_bytes: int
    ) -> None:
        """All but the source and the labels, which each kind of dataset listener in its own way."""
        if transform is not None:
            check_transform(transform)
        engines.check(engine)
        self.transform = transform
        self._engine = "native" if engines.HAS_KERNELS and engine != "pillow" else "pillow"
        self._exif_transpose = flag("exif_transpose", exif_transpose)
        self._max_file_bytes = whole_number("max_file_bytes", max_file_bytes)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(renamed(state, _source="_files"))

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
        return bytes(self._files.read(index, self._max_file_bytes))

    def decode(self, index: int, data: Data) -> tuple[Any, Any]:
        with engines.using(self._engine):
            return _computed(transform_image(self._open(data), self.transform)), self._label(index)

    @property
    def targets(self) -> Sequence[Any]:
        return LazyList(len(self), self._label)

    @property
    def samples(self) -> Sequence[tuple[str, Any]]:
        return LazyList(len(self), lambda index: (self._paths[index], self._label(index)))

    @property
    def _paths(self) -> Sequence[str]:
        return self._files.paths

    def _label(self, index: int) -> Any:
        label = self._labels[index]
        if isinstance(label, np.ndarray):
            return label.copy()
        return label.item() if self._labels.dtype.kind in "iUS" else label

    def _open(self, data: Data) -> PlannedImage:
        return PlannedImage.open(data, exif_transpose=self._exif_transpose)


def _text(path: PathLike) -> str:
    return os.path.expanduser(os.fsdecode(path))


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
        root: PathLike | Sequence[PathLike],
        transform: Transform | None = None,
        *,
        classes: Iterable[str] | None = None,
        engine: str = "auto",
        exif_transpose: bool = True,
        max_file_bytes: int = MAX_FILE_BYTES,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._init_loading(transform, engine, exif_transpose, max_file_bytes)
        self.root = _root(root)
        given = None if classes is None else _class_list(classes)
        with closing(FileSystem(storage_options)) as filesystem:
            tree, self._files = open_root(self.root, filesystem, given or ())
        if not len(self._paths):
            raise tree.nothing_found()
        self.classes = tree.classes if given is None else given
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        self._labels = freeze(self._labels_from(tree))
        for omission in tree.omissions():
            warn(omission)
        if LOOSE in self.classes[1:] and given is None:
            warn(
                f"{len(tree.listings()[-1][2].numbers)} images lie directly in {tree.title}, "
                f'beside the class folders. They form a last class, "{LOOSE}".'
            )

    def _labels_from(self, tree: FolderTree) -> NDArray[np.int64]:
        labels: list[int] = []
        counts: list[int] = []
        for name, _, listing in tree.listings():
            if name not in self.class_to_idx:
                raise DatasetError(
                    f"{printable(self._paths[sum(counts)])} belongs to class {name!r}, which is "
                    "not in classes=. Add it there, or choose the files yourself with ImageList."
                )
            labels.append(self.class_to_idx[name])
            counts.append(len(listing.numbers))
        return np.repeat(np.array(labels, np.int64), counts)


def _root(root: object) -> Any:
    if isinstance(root, str | bytes | os.PathLike):
        return _text(root)
    if isinstance(root, Iterable):
        with suppress(TypeError):
            return [_text(archive) for archive in root]
    raise OptionError(
        f"root must be a path, a URL or a list of archives, not {type(root).__name__}"
    )


def _class_list(classes: Iterable[str]) -> list[str]:
    if isinstance(classes, str | set | frozenset | dict) or not isinstance(classes, Iterable):
        raise OptionError(f"classes must be a list of folder names in order, not {classes!r}")
    names = list(classes)
    if len(set(names)) != len(names) or not all(isinstance(name, str) for name in names):
        raise OptionError("classes must be folder names, each given once")
    return names
