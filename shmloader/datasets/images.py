"""The datasets of image files, ImageFolder and ImageList, and `decode_image`."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from types import EllipsisType
from typing import Any, overload

from numpy.typing import ArrayLike
from PIL import Image

from .. import migrations
from ..batch.records import Deferred
from ..cache.disk import DiskCache
from ..errors import PATH_NOTE, DamagedFile, DatasetError, OptionError
from ..imaging import context, engines, modes
from ..imaging.pillow import Data
from ..imaging.planned import PlannedImage
from ..memory.frozen import freeze
from ..options import flag, whole_number
from ..storage.filesystem import FileSystem
from ..transforms.compose import Transform, check_transform, transform_image
from .file_tables import FileTable
from .index import LazyList, PathTable
from .labels import class_list, folder_labels, label_array, label_at
from .roots import check_path, check_root, open_paths, open_root
from .splitting import Labels, part_sizes, split_groups, split_indices
from .subsets import Selection, index_array

PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Background = str | int | Sequence[int] | None

MAX_FILE_BYTES = 1 << 30

migrations.install()


def decode_image(
    data: Data,
    transform: Transform | None = None,
    *,
    mode: str = "RGB",
    background: Background = None,
) -> Any:
    """Decode an image file as ImageFolder does, and return the transformed image.

    The image is turned upright according to its EXIF orientation, and converted to `mode`.

    Args:
        data: The bytes of the file, in any format that Pillow can read.
        transform: A function or a Compose to apply to the image. With None, the result is a uint8
            array of shape (H, W, 3), (H, W, 4) or (H, W).
        mode: "RGB", "RGBA" to keep transparency, or "L" for one grey channel.
        background: The colour behind transparent pixels: a name such as "white", a grey level,
            or (red, green, blue). With None, "RGB" and "L" ignore transparency, as Pillow does.

    Raises:
        OptionError: `mode` or `background` is invalid.
        ImageError: The data is not an image, is damaged, or has too many pixels.

    Example:
        >>> from pathlib import Path
        >>> from shmloader import decode_image, transforms as T
        >>> data = Path("data/train/cat/0.jpg").read_bytes()
        >>> decode_image(data, T.Compose([T.CenterCrop(64), T.ToTensor()])).shape
        (3, 64, 64)
    """
    colour, data = modes.check(mode, background), memoryview(data).cast("B")
    engines.warn_if_missing()
    image = PlannedImage.open(data, exif_transpose=True, mode=mode, background=colour)
    return _computed(transform_image(image, transform))


def _computed(image: Any) -> Any:
    if type(image) is list and any(isinstance(view, Deferred | list) for view in image):
        return list(map(_computed, image))  # the views of MultiCrop
    return image.compute() if isinstance(image, Deferred) else image


class ImageList:
    """A dataset of `(image, label)` samples, from a list of paths that you provide.

    Args:
        paths: The paths or URLs of the images. They may point into archives, as in
            "train.zip/cat/0.jpg". If the first one does, all must.
        labels: One number, array or string for each path. With None, every label is 0.
        transform: A function or a Compose to apply to each image. With None, an image is a
            uint8 array of shape (H, W, 3), (H, W, 4) or (H, W).
        mode: "RGB", "RGBA" to keep transparency, or "L" for one grey channel.
        background: The colour behind transparent pixels: a name such as "white", a grey level,
            or (red, green, blue). With None, "RGB" and "L" ignore transparency, as Pillow does.
        engine: "auto" uses the native engine if it is built. "native" requires it, and "pillow"
            never uses it.
        exif_transpose: Whether to turn images upright according to their EXIF orientation.
        max_file_bytes: The size limit for one file. A larger file is a failed sample.
        storage_options: For URLs, the arguments of the fsspec file system, such as credentials.

    Raises:
        OptionError: An argument is invalid, or the numbers of paths and labels differ.
        DatasetError: An archive cannot be read, or does not contain one of the paths.
        ImageError: While loading a sample, its file is too large, damaged or not an image.

    Example:
        >>> from shmloader import ImageList, transforms as T
        >>> paths = ["data/train/cat/0.jpg", "data/train/cat/1.jpg"]
        >>> image, label = ImageList(paths, [3, 7], T.Compose([T.CenterCrop(64), T.ToTensor()]))[1]
        >>> image.shape, label
        ((3, 64, 64), 7)
    """

    _origin_attribute = "root"  # it has the paths or URLs that the repr shows
    _listed_at = math.inf  # the time at which it last read or wrote a listing in a cache
    _damaged: tuple[DamagedFile, ...] = ()  # the files that its listing has left out

    def __init__(
        self,
        paths: Iterable[PathLike],
        labels: ArrayLike | None = None,
        transform: Transform | None = None,
        *,
        mode: str = "RGB",
        background: Background = None,
        engine: str = "auto",
        exif_transpose: bool = True,
        max_file_bytes: int = MAX_FILE_BYTES,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(paths, str | bytes | os.PathLike):
            raise OptionError("ImageList takes a list of paths; for a folder, use ImageFolder")
        self._init_loading(transform, mode, background, engine, exif_transpose, max_file_bytes)
        with closing(FileSystem(storage_options)) as filesystem:
            self._files: FileTable = open_paths(PathTable(map(check_path, paths)), filesystem)
        self._labels = freeze(label_array(labels, len(self._paths)))

    def _init_loading(
        self,
        transform: Transform | None,
        mode: str,
        background: Background,
        engine: str,
        exif_transpose: bool,
        max_file_bytes: int,
    ) -> None:
        """Check and store the options that ImageList and ImageFolder share."""
        if transform is not None:
            check_transform(transform)
        self.transform = transform
        self._mode, self._background = mode, modes.check(mode, background)
        self._engine = engines.choose(engine)
        self._exif_transpose = flag("exif_transpose", exif_transpose)
        self._max_file_bytes = whole_number("max_file_bytes", max_file_bytes)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.dataset_attributes(state))
        if self._engine == "native" and not engines.HAS_KERNELS:  # pickled by another installation
            self._engine = engines.choose("auto")

    def __len__(self) -> int:
        return len(self._paths)

    def __repr__(self) -> str:
        from .display import summary  # the workers have no need of it

        return summary(self)

    @overload
    def __getitem__(self, index: int) -> tuple[Any, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> ImageSubset: ...
    def __getitem__(self, index: int | slice) -> tuple[Any, Any] | ImageSubset:
        """Read and decode a sample, and return `(image, label)`. A slice gives a subset."""
        if isinstance(index, slice):
            return ImageSubset(self, index_array(index, len(self)))
        path = self._paths[index]
        try:
            return self.decode(index, self.read(index))
        except Exception as error:
            vars(error)[PATH_NOTE] = path
            raise

    def read(self, index: int) -> bytes:
        """Return the bytes of a sample's file."""
        return bytes(self._files.read(index, self._max_file_bytes))

    def decode(self, index: int, data: Data) -> tuple[Any, Any]:
        """Return `(image, label)` for a sample, given the bytes that `read` returned."""
        file, label = self._split(index, data)
        with context.using(self._engine):
            image = _computed(transform_image(self._open(file), self.transform))
        return image, self._decode_label(index, label)

    def subset(
        self,
        indices: Iterable[int] | ArrayLike | slice,
        transform: Transform | EllipsisType | None = ...,
    ) -> ImageSubset:
        """Return a dataset of some of the samples. It loads them as fast as this one does.

        Args:
            indices: The samples, in the order wanted: a list, a range, a slice, an array, a tensor
                or a mask of booleans. An index may be negative, and may be repeated.
            transform: The subset's own transform, or None for none. The default is this dataset's.

        Raises:
            OptionError: An argument is invalid, or an index is out of range.

        Example:
            >>> from shmloader import ImageFolder, transforms as T
            >>> part = ImageFolder("data/train").subset([4, 0], T.CenterCrop(64))
            >>> len(part), part[0][0].shape
            (2, (64, 64, 3))
        """
        part = ImageSubset(self, index_array(indices, len(self)))
        if not isinstance(transform, EllipsisType):
            if transform is not None:
                check_transform(transform)
            part.transform = transform
        return part

    def split(
        self,
        fractions: Iterable[float],
        seed: int = 0,
        stratify: bool = True,
        *,
        groups: Iterable[Any] | None = None,
    ) -> list[ImageSubset]:
        """Divide the samples at random, and return a subset for each part.

        The same arguments and labels give the same parts in every process and release.

        Args:
            fractions: The share of each part, such as [0.8, 0.2], or its number of samples.
            seed: Another seed gives another split.
            stratify: Whether each part gets its share of every class. Equal labels form a class.
            groups: A value for each sample, such as its patient or video. Samples with one value
                go to one part, so the parts' sizes are only near the fractions.

        Raises:
            OptionError: An argument is invalid, or `fractions` add up to neither 1 nor the length.

        Example:
            >>> from shmloader import ImageFolder
            >>> train, validation = ImageFolder("data/train").split([0.8, 0.2])
            >>> len(train), len(validation)
            (4, 1)
        """
        seed, sizes = whole_number("seed", seed, least=None), part_sizes(fractions, len(self))
        if isinstance(stratify, Iterable):  # scikit-learn takes the labels here
            raise OptionError("stratify must be True or False. The dataset's own labels are used.")
        labels = self._class_labels() if flag("stratify", stratify) else None
        if groups is None:
            parts = split_indices(sizes, seed, labels)
        else:
            parts = split_groups(sizes, seed, labels, groups)
        return [ImageSubset(self, indices) for indices in parts]

    def preview(
        self, path: PathLike | None = None, *, count: int = 24, seed: int = 0
    ) -> Image.Image:
        """Return a picture of random samples after the transform. A notebook shows it.

        Args:
            path: An image file to write the picture to, such as "preview.png".
            count: The number of images to draw. Each view of a MultiCrop counts as one.
            seed: It chooses the samples and their augmentation.

        Raises:
            OptionError: An argument is invalid.
            DatasetError: No sample can be loaded, or the transform returns no image.

        Example:
            >>> from shmloader import ImageFolder, transforms as T
            >>> ImageFolder("data/train", T.RandomResizedCrop(128)).preview("preview.png").mode
            'RGB'
        """
        from .display import preview

        return preview(self, path, count, seed)

    @property
    def targets(self) -> Sequence[Any]:
        """The label of each sample, as a read-only list."""
        return LazyList(len(self), self._label)

    @property
    def samples(self) -> Sequence[tuple[str, Any]]:
        """The `(path, label)` of each sample, as a read-only list."""
        return LazyList(len(self), lambda index: (self._paths[index], self._label(index)))

    @property
    def _paths(self) -> Sequence[str]:
        return self._files.paths

    def _label(self, index: int) -> Any:
        return label_at(self._labels, index)

    def _class_labels(self) -> Labels:
        """Return the labels that say which class each sample has, as an array if that is free."""
        is_stock = type(self).targets is ImageList.targets and not self._has_own_length()
        return self._labels if is_stock else self.targets

    def _has_own_length(self) -> bool:
        """Return whether a subclass overrides `__len__`, so that an index may mean another file."""
        return type(self).__len__ is not ImageList.__len__

    def _use_cache(self, cache: DiskCache) -> None:
        """Take the cache of a loader. It is called before that loader needs any sample."""

    def _use_policy(self, on_error: str) -> None:
        """Take the `on_error` of a loader. It is called before that loader needs any sample."""
        if self._damaged and on_error == "raise":
            raise DatasetError(str(self._damaged[0]))

    def _split(self, index: int, data: Data) -> tuple[Data, Data]:
        """Split what `read` returned into the image file, and any bytes that hold the label."""
        return data, b""

    def _decode_label(self, index: int, data: Data) -> Any:
        """Return a sample's label, given the second part of `_split`."""
        return self._label(index)

    def _recipe(self) -> tuple[object, ...]:
        """Return the options that decide what `_split` and `_open` give, for the cache's keys."""
        return self._mode, self._background, self._exif_transpose, self._max_file_bytes

    def _open(self, data: Data) -> PlannedImage:
        return PlannedImage.open(
            data, exif_transpose=self._exif_transpose, mode=self._mode, background=self._background
        )


class ImageSubset(Selection, ImageList):
    """A part of an image dataset. `subset` and `split` return it, and describe it."""


class ImageFolder(ImageList):
    """A dataset of `(image, label)` samples, from a folder with one subfolder for each class.

    It holds every image below `root`, sorted by class, folder and name. Images directly in `root`
    form a last class, named ".". Hidden files and folders are ignored.

    Args:
        root: The path or URL of a folder or of a zip or tar archive. For several archives, pass a
            list or a pattern such as "train-*.tar".
        transform: A function or a Compose to apply to each image. With None, an image is a
            uint8 array of shape (H, W, 3), (H, W, 4) or (H, W).
        classes: The folder names in label order. None uses the subfolders of `root`, sorted. Pass
            the training set's classes to a validation set that lacks some of them.
        mode: "RGB", "RGBA" to keep transparency, or "L" for one grey channel.
        background: The colour behind transparent pixels: a name such as "white", a grey level,
            or (red, green, blue). With None, "RGB" and "L" ignore transparency, as Pillow does.
        engine: "auto" uses the native engine if it is built. "native" requires it, and "pillow"
            never uses it.
        exif_transpose: Whether to turn images upright according to their EXIF orientation.
        max_file_bytes: The size limit for one file. A larger file is a failed sample.
        storage_options: For URLs, the arguments of the fsspec file system, such as credentials.

    Attributes:
        classes: The class names. A label is an index into this list.
        class_to_idx: A dict from each class name to its label.

    Raises:
        OptionError: An argument is invalid.
        DatasetError: `root` cannot be read, has no images, or has images outside `classes`.
        ImageError: While loading a sample, its file is too large, damaged or not an image.

    Example:
        >>> from shmloader import ImageFolder, transforms as T
        >>> dataset = ImageFolder("data/train", T.Compose([T.CenterCrop(64), T.ToTensor()]))
        >>> image, label = dataset[0]
        >>> image.shape, dataset.classes[label]
        ((3, 64, 64), 'cat')
    """

    def __init__(
        self,
        root: PathLike | Sequence[PathLike],
        transform: Transform | None = None,
        *,
        classes: Iterable[str] | None = None,
        mode: str = "RGB",
        background: Background = None,
        engine: str = "auto",
        exif_transpose: bool = True,
        max_file_bytes: int = MAX_FILE_BYTES,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._init_loading(transform, mode, background, engine, exif_transpose, max_file_bytes)
        self.root = check_root(root)
        given = None if classes is None else class_list(classes)
        with closing(FileSystem(storage_options)) as filesystem:
            tree, self._files = open_root(self.root, filesystem, given or ())
        self.classes, labels = folder_labels(tree, self._paths, given)
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        self._labels = freeze(labels)
