"""The dataset ImageTable."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

from ...errors import DatasetError, OptionError
from ...memory.disk_cache import DiskCache
from ...memory.frozen import freeze
from ...storage.filesystem import FileSystem
from ...transforms.compose import Transform
from ..display.summary import title
from ..images import MAX_FILE_BYTES, Background, PathLike
from ..listed import ListedImages
from ..roots import expand_path
from .rows import TableRows
from .table_files import find_files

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
            length. With None, every label is 0.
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
        classes: The class names from the table's metadata, or None if it has none.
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

    def __init__(
        self,
        table: Any,
        transform: Transform | None = None,
        *,
        image: str = "image",
        label: str | None = "label",
        mode: str = "RGB",
        background: Background = None,
        engine: str = "auto",
        exif_transpose: bool = True,
        max_file_bytes: int = MAX_FILE_BYTES,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: PathLike | None = None,
    ) -> None:
        self._init_loading(transform, mode, background, engine, exif_transpose, max_file_bytes)
        if not isinstance(image, str) or not isinstance(label, str | None) or label in (image, ""):
            raise OptionError(
                f"image and label must be the names of two columns, not {image!r} and {label!r}"
            )
        _require_pyarrow()
        from . import joining, listing

        self._init_cache(cache_dir)
        self._columns, self._filesystem = (image, label), FileSystem(storage_options)
        with closing(self._filesystem) as filesystem:
            if in_memory := _as_arrow(table, image, label):
                self._keep(joining.list_table(*in_memory, filesystem, image, label))
                return
            self._locations = find_files(_given_paths(table), filesystem)
            lister = listing.Lister(filesystem, image, label, None)
            self._set_classes(lister.check_file(self._locations[0]))

    def _list(self, cache: DiskCache | None) -> None:
        from . import joining

        with closing(self._filesystem) as filesystem:
            self._keep(joining.list_files(self._locations, filesystem, *self._columns, cache))

    def _use_cache(self, cache: DiskCache) -> None:
        super()._use_cache(cache)
        if isinstance(rows := vars(self).get("_files"), TableRows) and rows.row_groups:
            rows.row_groups.cache = cache

    def _repr_title(self) -> str:
        return title(self, getattr(self, "_locations", None))

    def _keep(self, listed: Listed) -> None:
        self._files, self._labels = listed.rows, freeze(listed.labels)
        self._set_classes(listed.classes)

    def _set_classes(self, classes: list[str] | None) -> None:
        self.classes = classes
        self.class_to_idx = classes and {name: label for label, name in enumerate(classes)}


def column_names(source: str) -> list[str]:
    """Return the columns of the first file that a path, URL or pattern names."""
    _require_pyarrow()
    from .listing import Lister

    with closing(FileSystem(None)) as filesystem:
        first = find_files([source], filesystem)[0]
        return list(Lister(filesystem, "", None, None).schema(first).names)


def _require_pyarrow() -> None:
    try:
        import pyarrow.parquet  # noqa: F401
    except ImportError as error:
        raise DatasetError(
            f"ImageTable needs the extra shmloader[tables] ({error}). To install it, run: "
            "pip install pyarrow"
        ) from None


def _given_paths(table: Any) -> list[str]:
    paths = [table] if isinstance(table, str | bytes) or not isinstance(table, Iterable) else table
    try:
        return list(map(expand_path, paths))
    except TypeError:
        raise OptionError(
            "table must be a path, a URL, a list of those, a datasets.Dataset, a pandas DataFrame "
            f"or an Arrow table, not this {type(table).__name__}"
        ) from None


def _is_a(value: object, module: str, name: str) -> bool:
    """Like `isinstance`, without importing a library that the caller has not imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _as_arrow(table: Any, image: str, label: str | None) -> tuple[Any, Any] | None:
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
        columns.check_names(table.columns, image, label, "The table")
        wanted = {name: table[name] for name in (image, label) if name}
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
