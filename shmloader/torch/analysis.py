"""Examines a PyTorch loader, to choose the fastest source and batch format that are safe for it."""

from __future__ import annotations

from typing import Any

from torch.utils.data import BatchSampler, IterDataPipe, MapDataPipe, default_collate

from ..datasets.images import ImageList
from ..datasets.source import SampleSource, source_for
from ..epoch import descriptions
from ..errors import OptionError
from ..imaging.plan import Conversion
from ..transforms.compose import output_of
from .arguments import Arguments
from .internals import NeedsPyTorch
from .state import unwrapped
from .translation.folders import FolderSource, native_source
from .translation.rules import NotNative

_SHAPES_DIFFER = "its samples may differ in shape"


class Analysis:
    """The choices for one epoch, with their reasons.

    `native` is set if our engine can decode the dataset. `by_row` says whether the samples can be
    written to fixed rows. `floats_on_device` is set if the device is to convert uint8 images.
    """

    def __init__(self, loader: Arguments) -> None:
        self.native: FolderSource | None = None
        self._loader, self._why_not_native = loader, "native=False"
        if loader.is_exact:
            self._why_not_native = "it is an IterableDataset" if loader.is_stream else "exact=True"
        elif loader.extras.options.native:
            try:
                self.native = native_source(loader.dataset)
            except NotNative as reason:
                self._why_not_native = str(reason)
        self._is_ours = _is_ours(loader.dataset)
        self.why_not_by_row = self._obstacle(loader)
        self.by_row = self.why_not_by_row is None
        self.floats_on_device = (
            self._floats() if self.by_row and loader.extras.device is not None else None
        )
        if self.native and self.floats_on_device:
            self.native.leave_as_bytes()

    def _obstacle(self, loader: Arguments) -> str | None:
        """Return why fixed rows cannot be used, or None. Their shape and number must be known."""
        if loader.is_exact:
            return "the workers take turns, as PyTorch's do"
        if not self.native and not self._is_ours:
            return "the dataset runs as it is"
        if type(unwrapped(loader.batch_sampler)) is not BatchSampler:
            return "it has no stock BatchSampler"
        if loader.collate_fn is not default_collate:
            return "it has a collate_fn"
        if loader.worker_init_fn is not None and not _only_seeds(loader.worker_init_fn):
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

    def _floats(self) -> Conversion | None:
        found = {each.floats for each in self.native.translations} if self.native else {None}
        return found.pop() if len(found) == 1 else None

    def check_cache(self) -> None:
        options = self._loader.extras.options
        if options.has_cache and not options.native and not self.by_row:
            raise OptionError(
                "cache= and cache_dir= keep what the dataset decodes, but native=False leaves its "
                "code as it is"
            )

    def explain(self) -> str:
        options, source = self._loader.extras.options, self._row_source()
        if self.native:
            lines = ["Dataset: torchvision's ImageFolder, decoded natively."]
            reports = dict.fromkeys(tuple(each.report) for each in self.native.translations)
            for report in reports:
                lines += ["Transform:", *(f"  {name}: {how}" for name, how in report)]
        elif self._is_ours:
            lines = descriptions.dataset_lines(source_for(self._loader.dataset), options)
        else:
            lines = [f"Dataset: runs as it is, since {self._why_not_native}."]
        lines += descriptions.pillow_lines(options)
        if self.by_row:
            lines.append("Batches: all workers share each batch, which is made by row.")
        else:
            lines.append(f"Batches: one worker loads each batch, since {self.why_not_by_row}.")
        if self.floats_on_device:
            lines.append("Device: it is sent uint8, and makes the floats itself.")
        return "\n".join([*lines, descriptions.cache_line(source, options)])

    def _row_source(self) -> SampleSource | None:
        return (self.native or source_for(self._loader.dataset)) if self.by_row else None


def check_can_serve(loader: Arguments) -> None:
    """Raise NeedsPyTorch if our pipeline would not give this loader's batches."""
    if not loader.is_exact:
        return
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        raise NeedsPyTorch("it is a DataPipe, which PyTorch shards itself")
    if loader.is_stream and loader.num_workers > 1 and not loader.in_order:
        # A replica may have nothing to give for long.
        raise NeedsPyTorch("it is a stream with in_order=False")


def _is_ours(dataset: Any) -> bool:
    """Return whether this is one of our image datasets, and not a user's subclass of one."""
    return isinstance(dataset, ImageList) and type(dataset).__module__.startswith("shmloader.")


def _only_seeds(function: Any) -> bool:
    """Return whether this is Lightning's worker_init_fn. Each sample is seeded anyway."""
    function = getattr(function, "func", function)
    return getattr(function, "__name__", "") == "pl_worker_init_function"


def _gives_one_shape(dataset: ImageList) -> bool:
    if source_for(dataset).traits.runs_user_code or dataset._labels.dtype.kind not in "biuf":
        return False
    return output_of(dataset.transform).size is not None
