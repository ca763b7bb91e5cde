"""The dataset ImageTable."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ...cache.disk import DiskCache
from ...errors import DatasetError, OptionError
from ...memory.frozen import freeze
from ...storage.filesystem import FileSystem
from ...transforms.compose import Transform
from ..images import MAX_FILE_BYTES, Background, PathLike
from ..labels import label_at
from ..listed import ListedImages, OnDamage, each_intact
from ..roots import path_list
from ..splitting import Labels
from .files import find_files
from .reading import RowTable

if TYPE_CHECKING:
    from .joining import Listed


class ImageTable(ListedImages):
    """A dataset of `(image, label)` samples, from the rows of a Parquet, Arrow or pandas table.

    It needs pyarrow, which is in the extra shmloader[tables].

    Args:
        table: The path or URL of a Parquet or Arrow file or of a folder of them, a pattern such as
            "train-*.parquet", or a list of those. It may also be a `datasets.Dataset`, a pandas
            DataFrame or an Arrow table.
        transform: A function or a Compose to apply to each image. With None, an image is a
            uint8 array of shape (H, W, 3), (H, W, 4) or (H, W).
        image: The column of images. It holds bytes, paths, or structs of `bytes` and `path`.
        label: The column of labels. It holds numbers, strings, or lists of numbers that have one
            shape. A tuple of columns gives a tuple of labels. With None, every label is 0.
        mode: "RGB", "RGBA" to keep transparency, or "L" for one grey channel.
        background: The colour behind transparent pixels: a name such as "white", a grey level,
            or (red, green, blue). With None, "RGB" and "L" ignore transparency, as Pillow does.
        engine: "auto" uses the native engine if it is built. "native" requires it, and "pillow"
            never uses it.
        exif_transpose: Whether to turn images upright according to their EXIF orientation.
        max_file_bytes: The size limit for one image. A larger one is a failed sample.
        storage_options: For URLs, the arguments of the fsspec file system, such as credentials.
        cache_dir: A folder that keeps the files' listings and unpacked images for other ranks and
            later runs. With None, the loader's `cache_dir` is used.

    Attributes:
        classes: The class names of the first label from the table's metadata, or None.
        class_to_idx: A dict from each class name to its label, or None.

    Raises:
        OptionError: An argument is invalid.
        DatasetError: pyarrow is missing, or the table cannot be read, lacks a column or mixes
            splits. The constructor examines the first file, and the first use examines the others.
        ImageError: While loading a sample, its image is null, too large, damaged or not an image.

    Example:
        >>> import pyarrow, pyarrow.parquet
        >>> from pathlib import Path
        >>> from shmloader import ImageTable, transforms as T
        >>> rows = {"image": [Path("data/train/cat/0.jpg").read_bytes()], "label": [7]}
        >>> pyarrow.parquet.write_table(pyarrow.table(rows), "train.parquet")
        >>> image, label = ImageTable("train.parquet", T.CenterCrop(64))[0]
        >>> image.shape, label
        ((64, 64, 3), 7)
    """

    _origin_attribute = "_locations"
    _further_labels: tuple[NDArray[Any], ...] = ()  # of the columns after the first
    _nulls: tuple[NDArray[np.bool_] | None, ...] = ()  # which rows are null, in each such column

    def __init__(
        self,
        table: Any,
        transform: Transform | None = None,
        *,
        image: str = "image",
        label: str | Sequence[str] | None = "label",
        mode: str = "RGB",
        background: Background = None,
        engine: str = "auto",
        exif_transpose: bool = True,
        max_file_bytes: int = MAX_FILE_BYTES,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: PathLike | None = None,
    ) -> None:
        self._init_loading(transform, mode, background, engine, exif_transpose, max_file_bytes)
        self._columns = image, tuple(label) if isinstance(label, list) else label
        names = image, *(labels := self._label_columns)
        are_names = all(isinstance(name, str) and name for name in names)
        if not are_names or len(set(names)) < len(names) or (label is not None and not labels):
            raise OptionError(
                "image must be the name of a column, and label that of another or a tuple of "
                f"others, not {image!r} and {label!r}"
            )
        _require_pyarrow()
        from . import joining, listing

        self._init_cache(cache_dir)
        with closing(FileSystem(storage_options)) as self._filesystem:
            if in_memory := _as_arrow(table, image, labels):
                self._keep(joining.list_table(*in_memory, self._filesystem, image, labels))
                return
            self._locations = find_files(_given_paths(table), self._filesystem)
            lister = listing.Lister(self._filesystem, image, labels, None)
            self._set_classes(next(each_intact(lister.check_file, self._locations))[1])

    @property
    def _label_columns(self) -> tuple[Any, ...]:
        label = self._columns[1]
        return label if isinstance(label, tuple) else () if label is None else (label,)

    def _list(self, cache: DiskCache | None, on_damage: OnDamage) -> None:
        from .joining import list_files

        columns = self._columns[0], self._label_columns
        with closing(self._filesystem) as filesystem:
            self._keep(list_files(self._locations, filesystem, *columns, cache, on_damage))

    def _label(self, index: int) -> Any:
        """Return the label for `targets`, where a null is None and raises no error."""
        labels = [label_at(column, index) for column in (self._labels, *self._further_labels)]
        for number, is_null in enumerate(self._nulls):
            if is_null is not None and is_null[index]:
                labels[number] = None
        return tuple(labels) if isinstance(self._columns[1], tuple) else labels[0]

    def _class_labels(self) -> Labels:
        labels = super()._class_labels()
        if labels is not self._labels or not self._nulls or self._nulls[0] is None:
            return labels
        if labels.ndim > 1:
            return self.targets
        return np.where(self._nulls[0], np.array(None), labels)

    def _use_cache(self, cache: DiskCache) -> None:
        super()._use_cache(cache)
        if isinstance(rows := vars(self).get("_files"), RowTable) and rows.row_groups:
            rows.row_groups.cache = cache

    def _keep(self, listed: Listed) -> None:
        self._files, self._labels = listed.rows, freeze(listed.labels[0])
        self._further_labels = tuple(map(freeze, listed.labels[1:]))
        self._nulls = tuple(None if nulls is None else freeze(nulls) for nulls in listed.nulls)
        self._set_classes(listed.classes)

    def _set_classes(self, classes: list[str] | None) -> None:
        self.classes = classes
        self.class_to_idx = classes and {name: label for label, name in enumerate(classes)}


def column_names(source: str) -> list[str]:
    """Return the columns of the first file that a path, URL or pattern names."""
    _require_pyarrow()
    from .listing import Lister

    with closing(FileSystem(None)) as filesystem:
        lister, locations = Lister(filesystem, "", (), None), find_files([source], filesystem)
        return list(next(each_intact(lister.schema, locations))[1].names)


def _require_pyarrow() -> None:
    try:
        import pyarrow.parquet  # noqa: F401
    except ImportError as error:
        raise DatasetError(
            f"ImageTable needs the extra shmloader[tables] ({error}). To install it, run: "
            "pip install pyarrow"
        ) from None


def _given_paths(table: Any) -> list[str]:
    return path_list(
        table,
        "table must be a path, a URL, a list of those, a datasets.Dataset, a pandas DataFrame or "
        f"an Arrow table, not this {type(table).__name__}",
    )


def _is_a(value: object, module: str, name: str) -> bool:
    """Like `isinstance`, without importing a library that the caller has not imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _as_arrow(table: Any, image: str, labels: tuple[str, ...]) -> tuple[Any, Any] | None:
    """Return an Arrow table and the indices of the wanted rows, or None if `table` is no table."""
    import pyarrow as pa

    from . import columns

    if isinstance(table, Mapping):
        raise OptionError(
            f"This {type(table).__name__} has the entries {', '.join(map(repr, table))}. Pass one "
            'split, such as table["train"]. For a dict of columns, pass pyarrow.table(table).'
        )
    if _is_a(table, "datasets", "IterableDataset"):
        raise OptionError(
            "An IterableDataset cannot be read by index. Pass the paths or URLs of its files, or "
            "load it without streaming=True."
        )
    if _is_a(table, "datasets", "Dataset"):
        # `select`, `shuffle` and `filter` leave the data alone, and have no public record.
        indices = None if table._indices is None else table._indices.column(0)
        schema = table.features.arrow_schema  # the table's own metadata may be out of date
        return table.data.table.replace_schema_metadata(schema.metadata), indices
    if _is_a(table, "pandas", "DataFrame"):
        columns.check_names(table.columns, image, labels, "The table")
        wanted = {name: table[name] for name in (image, *labels)}
        wanted[image] = table[image].map(lambda v: os.fspath(v) if hasattr(v, "__fspath__") else v)
        try:
            return pa.table(wanted), None
        except pa.ArrowException as error:
            raise DatasetError(
                f"The columns {list(wanted)} must each hold values of one type, and the images "
                f"must be bytes or paths: {error}"
            ) from None
    if isinstance(table, pa.Table):
        return table, None
    return (pa.table(table), None) if hasattr(table, "__arrow_c_stream__") else None
