"""Finds stock torchvision ImageFolders in a dataset, and loads their samples natively."""

from __future__ import annotations

import bisect
import inspect
import os
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from .. import fallbacks
from ..datasets.images import MAX_FILE_BYTES, ImageList
from ..datasets.index import LazyList
from ..datasets.sources import Files
from ..imaging import engines, native, pillow
from ..imaging.picture import Picture
from ..storage.places import Places
from ..transforms.compose import Transform
from .rules import Unknown, is_patched
from .translation import Translation, for_them


def folders_in(dataset: Any) -> Iterator[Any]:
    """Raises Unknown unless every sample comes from one."""
    kind, module = type(dataset), sys.modules.get("torchvision.datasets.folder")
    stock = (Subset, ConcatDataset, *([module.ImageFolder] if module else []))
    if kind not in stock and not _only_builds_differently(kind, module):
        raise Unknown(f"{kind.__name__} is not torchvision's ImageFolder, or loads in its own way")
    bases = (base for base in kind.__mro__ if base.__module__.startswith("torch"))
    if any(map(is_patched, bases)) or "__getitems__" in vars(dataset):
        raise Unknown(f"a method of {kind.__name__} has been replaced")
    if kind is Subset:
        yield from folders_in(dataset.dataset)
    elif kind is ConcatDataset:
        for part in dataset.datasets:
            yield from folders_in(part)
    elif not _loads_with_pillow(dataset.loader, module):
        raise Unknown("it has a loader of its own")
    else:
        yield dataset


def _only_builds_differently(kind: type, module: Any) -> bool:
    """As torchvision's ImageNet does, or a subclass that overrides find_classes."""
    names = ("__getitem__", "__getitems__", "__len__", "__getattribute__", "__getattr__")
    return (
        module is not None
        and issubclass(kind, module.DatasetFolder)
        and all(getattr(kind, n, None) is getattr(module.DatasetFolder, n, None) for n in names)
    )


def _loads_with_pillow(loader: Any, module: Any) -> bool:
    ours = (loader, module.pil_loader)
    return (
        loader in (module.default_loader, module.pil_loader)
        and all(inspect.isfunction(f) and f.__globals__ is vars(module) for f in ours)
        and sys.modules["torchvision"].get_image_backend() == "PIL"
    )


def locate(dataset: Any, index: Any) -> tuple[Any, Any]:
    """The folder that holds a sample, and the sample's index there."""
    while True:
        if type(dataset) is Subset:
            dataset, index = dataset.dataset, dataset.indices[index]
        elif type(dataset) is ConcatDataset:
            index = range(len(dataset))[index]
            part = bisect.bisect_right(dataset.cumulative_sizes, index)
            before = dataset.cumulative_sizes[part - 1] if part else 0
            dataset, index = dataset.datasets[part], index - before
        else:
            return dataset, index


class _PictureWithInfo(Picture):
    """For users' steps, which may look at an image's EXIF data."""

    info: dict[Any, Any]

    def to_pil(self) -> Any:
        image = super().to_pil()
        image.info.update(self.info)
        return image


class NativeFolders(ImageList):
    """The dataset as one of ours. Like torchvision, it looks each sample up when it is wanted."""

    def __init__(self, dataset: Any) -> None:
        self._init_loading(None, "auto", exif_transpose=False, max_file_bytes=MAX_FILE_BYTES)
        self.original = dataset
        self.folders = list({id(folder): folder for folder in folders_in(dataset)}.values())
        self._source = Files(Places(None), LazyList(len(dataset), self._path))
        self.translations = [Translation(folder.transform) for folder in self.folders]
        self._steps = [found.steps() for found in self.translations]

    def leave_as_bytes(self) -> None:
        """The last step, to floats, is then the device's."""
        self._steps = [found.steps(as_bytes=True) for found in self.translations]

    def sample(self, index: Any) -> tuple[Any, Any]:
        """What the original's `__getitem__` gives."""
        with engines.using(self._engine):
            picture = self._open(index, self.read(index))
            image = for_them(self._steps[self._number(index)]._apply(picture))
        change, label = locate(self.original, index)[0].target_transform, self._label(index)
        return image, label if change is None else change(label)

    def _number(self, index: int) -> int:
        folder, _ = locate(self.original, index)
        return next(number for number, known in enumerate(self.folders) if known is folder)

    def _path(self, index: int) -> str:
        folder, index = locate(self.original, index)
        return os.fsdecode(folder.samples[index][0])

    def _label(self, index: int) -> Any:
        folder, index = locate(self.original, index)
        return folder.samples[index][1]

    def _transforms(self) -> list[Transform | None]:
        return list(self._steps)

    def _transform_of(self, index: int) -> Transform:
        return self._steps[self._number(index)]

    def _open(self, index: int, data: pillow.Data) -> Picture:
        file = native.recognise(data, exif_transpose=False) if engines.native.get() else None
        if not file:  # theirs, since it clips 16-bit images where ours scales them
            fallbacks.note()
            return Picture(locate(self.original, index)[0].loader(self._path(index)))
        if not self.translations[self._number(index)].has_users_code:
            return Picture(file)
        picture = _PictureWithInfo(file)
        with pillow.opened(data) as header:
            picture.info = header.info
        return picture
