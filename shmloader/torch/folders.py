"""Finds stock torchvision ImageFolders in a dataset, and loads their samples natively."""

from __future__ import annotations

import bisect
import inspect
import os
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from ..datasets.file_tables import LooseFiles
from ..datasets.images import MAX_FILE_BYTES
from ..datasets.index import LazyList
from ..datasets.readers import FileReader
from ..datasets.source import ImageSource, Traits
from ..diagnostics import decodes, timing
from ..hooks import registry
from ..hooks.patches import is_patched
from ..hooks.translation import NotNative, Translation, final_value
from ..imaging import context, engines, native, pillow
from ..imaging.planned import PlannedImage
from ..rng.reseeding import reseeding_calls
from ..storage.filesystem import FileSystem


def folders_in(dataset: Any) -> Iterator[Any]:
    """Yield the ImageFolders in a dataset. Raises NotNative if it has any other samples."""
    kind, module = type(dataset), sys.modules.get("torchvision.datasets.folder")
    stock = (Subset, ConcatDataset, *([module.ImageFolder] if module else []))
    if kind not in stock and not _only_builds_differently(kind, module):
        raise NotNative(
            f"{kind.__name__} is not torchvision's ImageFolder, or loads in its own way"
        )
    bases = (base for base in kind.__mro__ if base.__module__.startswith("torch"))
    if any(map(is_patched, bases)) or "__getitems__" in vars(dataset):
        raise NotNative(f"a method of {kind.__name__} has been replaced")
    if kind is Subset:
        yield from folders_in(dataset.dataset)
    elif kind is ConcatDataset:
        for part in dataset.datasets:
            yield from folders_in(part)
    elif not _loads_with_pillow(dataset.loader, module):
        raise NotNative("it has a loader of its own")
    else:
        yield dataset


def _only_builds_differently(kind: type, module: Any) -> bool:
    """Return whether a subclass, such as torchvision's ImageNet, loads samples as its base does."""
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
    """Return the ImageFolder that holds a sample, and the sample's index there."""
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


class FolderSource(ImageSource):
    """A dataset made of stock ImageFolders. Like torchvision, it looks up each sample when needed.

    Raises NotNative for any other dataset.
    """

    recipe = "torchvision's loader"

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.folders = list({id(folder): folder for folder in folders_in(dataset)}.values())
        engines.warn_if_missing()
        if not engines.HAS_KERNELS:
            raise NotNative("the native engine is not built")
        table = LooseFiles(FileSystem(None), LazyList(len(dataset), self.path))
        self._files = FileReader(table, MAX_FILE_BYTES)
        super().__init__(dataset, Traits(), reader=self._files, file_table=table, engine="native")
        self.translations = [Translation(folder.transform) for folder in self.folders]
        self.transforms = [translation.steps() for translation in self.translations]

    @property
    def needs_metadata(self) -> bool:
        return any(translation.needs_metadata for translation in self.translations)

    def sample(self, index: Any) -> tuple[Any, Any]:
        """Return what `dataset[index]` returns."""
        with context.using(self.engine):
            image = self.open_image(index, self._files.read(index))
            result = final_value(self.transform_of(index)._apply(image))
        change, label = locate(self.dataset, index)[0].target_transform, self.label(index)
        return result, label if change is None else change(label)

    def path(self, index: int) -> str:
        folder, index = locate(self.dataset, index)
        return os.fsdecode(folder.samples[index][0])

    def label(self, index: int, data: pillow.Data = b"") -> Any:
        folder, index = locate(self.dataset, index)
        return folder.samples[index][1]

    def transform_of(self, index: int) -> Any:
        return self.transforms[self._folder_number(index)]

    @timing.timed(timing.DECODING)
    def open_image(self, index: int, data: pillow.Data) -> PlannedImage:
        if not (file := native.recognise(data, exif_transpose=False)):
            with context.using("pillow"):  # this loader clips 16-bit images, where ours scales them
                image = locate(self.dataset, index)[0].loader(self.path(index))
            decodes.note_pillow()
            return PlannedImage(image)
        decodes.note_native()
        if not self.translations[self._folder_number(index)].needs_metadata:
            return PlannedImage(file)
        return PlannedImage(file, info=lambda: _info_in_rgb(file.info()))

    def _folder_number(self, index: int) -> int:
        folder, _ = locate(self.dataset, index)
        return next(number for number, known in enumerate(self.folders) if known is folder)


def native_source(dataset: Any) -> FolderSource:
    """Return a source that gives this dataset's samples, or raise NotNative."""
    source = FolderSource(dataset)
    if reason := registry.why_replaced():
        raise NotNative(reason)
    # Our steps draw from another generator than torchvision's, and would not follow a new seed.
    for folder in source.folders:
        for function, call in reseeding_calls(folder.transform):
            raise NotNative(f"{function} calls {call}()")
    return source


def _info_in_rgb(info: pillow.Info) -> pillow.Info:
    """Return a file's metadata as it is after the `convert("RGB")` in torchvision's loader."""
    is_grey = isinstance(info.get("transparency"), int)
    return pillow.pixel_with("L", info).convert("RGB").info if is_grey else info
