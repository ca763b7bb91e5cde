"""Decides how a PyTorch loader's batches are made, and can say why."""

from __future__ import annotations

from typing import Any

from torch.utils.data import BatchSampler, default_collate

from .. import transforms as T
from ..datasets.access import Access
from ..datasets.images import ImageFolder, ImageList
from ..imaging import engines
from ..imaging.plan import Output
from ..transforms import fixed
from .folders import NativeFolders
from .rules import Unknown

_SHAPES_DIFFER = "its samples may differ in shape"


class Route:
    def __init__(self, loader: Any) -> None:
        self.native: NativeFolders | None = None
        self._why_not_native = (
            "native=False" if engines.HAS_KERNELS else "the native engine is not built"
        )
        if loader._extras.native and engines.HAS_KERNELS:
            try:
                self.native = NativeFolders(loader.dataset)
            except Unknown as reason:
                self._why_not_native = str(reason)
        self._is_ours = type(loader.dataset) in (ImageFolder, ImageList)
        self.why_not_by_row = self._obstacle(loader)
        self.by_row = self.why_not_by_row is None
        self.floats_on_device = (
            self._floats() if self.by_row and loader._extras.device is not None else None
        )
        if self.native and self.floats_on_device:
            self.native.leave_as_bytes()

    def _obstacle(self, loader: Any) -> str | None:
        """Rows need a shape and a number of them that are known beforehand."""
        if not self.native and not self._is_ours:
            return "the dataset runs as it is"
        if type(loader.batch_sampler) is not BatchSampler:
            return "it has no stock BatchSampler"
        if loader.collate_fn is not default_collate:
            return "it has a collate_fn"
        if loader.worker_init_fn is not None:
            return "its worker_init_fn might change the dataset"
        if not self.native:
            return None if _gives_one_shape(loader.dataset) else _SHAPES_DIFFER
        for folder in self.native.folders:
            labels = {type(sample[1]) for sample in folder.samples}
            if folder.target_transform is not None or labels - {int}:
                return "its labels are not plain integers"
        found = self.native.translations
        alike = len({repr(folder.transform) for folder in self.native.folders}) == 1
        return None if alike and all(each.gives_one_shape for each in found) else _SHAPES_DIFFER

    def _floats(self) -> Output | None:
        found = {each.floats for each in self.native.translations} if self.native else {None}
        return found.pop() if len(found) == 1 else None

    def explain(self) -> str:
        if self.native:
            lines = ["Dataset: torchvision's ImageFolder, decoded natively."]
            reports = dict.fromkeys(tuple(each.report) for each in self.native.translations)
            for report in reports:
                lines += ["Transform:", *(f"  {name}: {how}" for name, how in report)]
        elif self._is_ours:
            lines = ["Dataset: shmloader's own."]
        else:
            lines = [f"Dataset: runs as it is, since {self._why_not_native}."]
        if self.by_row:
            lines.append("Batches: made by row, straight from the files.")
        else:
            lines.append(f"Batches: made whole, since {self.why_not_by_row}.")
        if self.floats_on_device:
            lines.append("Device: it is sent uint8, and makes the floats itself.")
        return "\n".join(lines)


def _gives_one_shape(dataset: ImageList) -> bool:
    if not Access(dataset).is_builtin or dataset._labels.dtype.kind not in "biuf":
        return False
    sizing = (T.Resize, T.CenterCrop, T.RandomCrop, T.RandomResizedCrop)
    sizes = [step.size for step in fixed.flattened(dataset.transform) if isinstance(step, sizing)]
    return bool(sizes) and not isinstance(sizes[-1], int)
