"""ImageShards, the dataset of WebDataset tars."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

from ...cache.disk import DiskCache
from ...errors import ImageError, OptionError, warn
from ...imaging.pillow import Data
from ...memory.frozen import freeze
from ...storage.filesystem import FileSystem
from ...transforms.compose import Transform
from ..file_tables import ExtentTable
from ..images import MAX_FILE_BYTES, Background, PathLike
from ..listed import ListedImages, OnDamage
from ..roots import path_list
from ..splitting import Labels
from .samples import decode_member, is_integer

_QUICK_TO_READ = 10_000  # labels, each with a read of its own


class ImageShards(ListedImages):
    """A dataset of `(image, label)` samples, from WebDataset tar files.

    The members of a shard whose names are equal up to the first dot form a sample, such as
    "7.jpg" and "7.cls". The samples are read by index, so they can be shuffled fully.

    Args:
        shards: The path or URL of an uncompressed tar or of a zip, a pattern such as "train-*.tar"
            or "train-{000..099}.tar", or a list of these.
        transform: A function or a Compose to apply to each image. With None, an image is a
            uint8 array of shape (H, W, 3), (H, W, 4) or (H, W).
        label: The extension of the member that is the label. "cls" gives an int, "txt" a string,
            "json" its value, "npy" an array, and an unknown one bytes. A tuple of extensions gives
            a tuple of labels. With None, every label is 0.
        image: The extension of the member that is the image, such as "left.jpg". With None, it
            is the sample's only member with an image's extension, such as "jpg" or "png".
        cache_dir: A folder that keeps the shards' listings for later runs. A loader's `cache_dir`
            does the same, unless `len()` or a sample is needed before the loader is made.
        mode: "RGB", "RGBA" to keep transparency, or "L" for one grey channel.
        background: The colour behind transparent pixels: a name such as "white", a grey level,
            or (red, green, blue). With None, "RGB" and "L" ignore transparency, as Pillow does.
        engine: "auto" uses the native engine if it is built. "native" requires it, and "pillow"
            never uses it.
        exif_transpose: Whether to turn images upright according to their EXIF orientation.
        max_file_bytes: The size limit for one member. A larger member makes its sample fail.
        storage_options: For URLs, the arguments of the fsspec file system, such as credentials.

    Attributes:
        shards: The path or URL of each shard.

    Raises:
        OptionError: An argument is invalid.
        DatasetError: A shard is missing or compressed. When the samples are first needed: a shard
            is cut off, no sample has the label or an image, or it is unclear which is the image.
        ImageError: While loading a sample, a member is missing, too large or damaged.

    Example:
        >>> from shmloader import ImageShards, transforms as T
        >>> crop = T.Compose([T.CenterCrop(64), T.ToTensor()])
        >>> image, label = ImageShards("data/shards/train-{000..001}.tar", crop)[3]
        >>> image.shape, label
        ((3, 64, 64), 3)
    """

    _files: ExtentTable
    _origin_attribute = "shards"

    def __init__(
        self,
        shards: PathLike | Iterable[PathLike],
        transform: Transform | None = None,
        *,
        label: str | Sequence[str] | None = "cls",
        image: str | None = None,
        cache_dir: PathLike | None = None,
        mode: str = "RGB",
        background: Background = None,
        engine: str = "auto",
        exif_transpose: bool = True,
        max_file_bytes: int = MAX_FILE_BYTES,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        from .listing import check_formats, find_shards  # late, because tarfile is slow

        self._init_loading(transform, mode, background, engine, exif_transpose, max_file_bytes)
        self._image_extension = None if image is None else _extension("image", image)
        self._is_tuple = isinstance(label, tuple | list)
        given = label if isinstance(label, tuple | list) else () if label is None else (label,)
        self._label_extensions = tuple(_extension("label", each) for each in given)
        if self._is_tuple and not given:
            raise OptionError("label must name at least one extension, or be None")
        self._is_label_listed = not self._is_tuple and all(map(is_integer, self._label_extensions))
        self._init_cache(cache_dir)
        wanted = "a path, a URL, a pattern or a list of these"
        patterns = path_list(shards, f"shards must be {wanted}, not {shards!r}")
        with closing(FileSystem(storage_options)) as self._filesystem:
            self.shards = find_shards(patterns, self._filesystem)
            check_formats(self.shards, patterns, self._filesystem)

    def _list(self, cache: DiskCache | None, on_damage: OnDamage) -> None:
        from .listing import ShardLister

        with closing(self._filesystem) as filesystem:
            lister = ShardLister(filesystem, self._image_extension, self._label_extensions, cache)
            files, labels = lister.samples(self.shards, on_damage)
        self._files, self._labels = files, freeze(labels)

    def _label(self, index: int) -> Any:
        """Return the label for `targets`, where a member that cannot be used raises no error."""
        if self._is_label_listed:
            return self._labels.item(index)
        members = self._files.read_labels(index, self._max_file_bytes)
        return self._as_label(list(map(_value_or_none, self._label_extensions, members)))

    def _class_labels(self) -> Labels:
        labels = super()._class_labels()
        if labels is not self._labels or all(map(is_integer, self._label_extensions[:1])):
            return labels
        if len(self) > _QUICK_TO_READ:
            warn(
                "To find the classes, each label is read from its shard, which is slow. If the "
                "labels are not classes, pass stratify=False to split()."
            )
        return self.targets

    def _split(self, index: int, data: Data) -> tuple[Data, Data]:
        view, size = memoryview(data), self._files.part_sizes(index)[0]
        return view[:size], view[size:]

    def _decode_label(self, index: int, data: Data) -> Any:
        values, start = [], 0
        sizes = self._files.part_sizes(index)[1:]
        for extension, size in zip(self._label_extensions, sizes, strict=True):
            values.append(decode_member(extension, bytes(data[start : start + size])))
            start += size
        return self._as_label(values)

    def _as_label(self, values: list[Any]) -> Any:
        return tuple(values) if self._is_tuple else values[0] if values else 0

    def _recipe(self) -> tuple[object, ...]:
        return (*super()._recipe(), self._image_extension, self._label_extensions)


def _value_or_none(extension: str, data: bytes | None) -> Any:
    with suppress(ImageError):
        return None if data is None else decode_member(extension, data)
    return None


def _extension(name: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip(".") or set(value) & set("/;, "):
        several = ', or a tuple such as ("cls", "txt")' if name == "label" else ""
        raise OptionError(f"{name} must be a member's extension{several}, not {value!r}")
    return value.lower().removeprefix(".")
