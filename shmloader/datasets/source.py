"""The interface that says where a sample comes from, and its implementations for datasets."""

from __future__ import annotations

import functools
import inspect
import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

from ..batch.records import BatchRequest
from ..errors import DatasetError, name_sample
from ..event_loop import EventLoop
from ..imaging import context
from ..imaging.pillow import Data
from ..imaging.planned import PlannedImage
from ..imaging.program import Program
from ..storage.filesystem import ProtocolSettings
from ..transforms.compose import Transform, calls_pillow, is_builtin, program_of, transform_image
from .file_tables import FileTable
from .images import ImageList, ImageSubset
from .positions import PositionLock
from .readers import (
    AsyncReader,
    FileReader,
    MethodReader,
    PathOf,
    PrefetchReader,
    Reader,
    check_path_of,
    given_paths,
)


class Traits(NamedTuple):
    """All that the pipeline must know of a source's code to schedule and run it."""

    runs_user_code: bool = True  # if not, no generator has to be seeded, and spawning is quick
    calls_pillow: bool = True  # whether it needs lazy images to run natively
    loads_batches: bool = False  # whether one task loads and collates a whole batch
    # True: what a worker gives depends on what it has loaded before. So no sample is seeded, the
    # workers take the batches in turn, no task is dropped, and no worker can be replaced.
    is_stateful: bool = False
    is_exact: bool = False  # whether workers must refuse what PyTorch's cannot unpickle
    has_own_file_positions: bool = True  # whether a forked decoder gets its own in each open file


class SampleSource:
    """How the pipeline gets samples from a dataset. This base class calls `dataset[i]`.

    `SplitSource` decodes the bytes that its reader gets, and `ImageSource` does so with an engine.
    """

    def __init__(
        self,
        dataset: Any,
        traits: Traits,
        *,
        reader: Reader | None = None,
        path_of: PathOf | None = None,
        file_table: FileTable | None = None,
        engine: str | None = None,
    ) -> None:
        """With no other `reader`, the files that `path_of` names are prefetched."""
        check_path_of(path_of)
        self.dataset = dataset
        self.traits = traits
        self.reader = reader or (None if path_of is None else PrefetchReader(path_of))
        self.file_table = file_table  # the samples' files, if they are known
        self.engine = engine  # "native" or "pillow", if one of them decodes
        self._path_of = path_of
        self._position_lock = PositionLock(dataset)

    @property
    def direct_files(self) -> FileTable | None:
        """The table that the reader reads, unless it calls a user's `read`."""
        return self.reader.table if isinstance(self.reader, FileReader) else None

    @property
    def local_paths(self) -> PathOf | None:
        """What gives a sample's own files on this machine, unless that has to be learnt."""
        if (table := self.direct_files) and table.kind == "files":
            return lambda index: table.filesystem.local(table.paths[index])
        return self._path_of

    @property
    def opens_unknown_files(self) -> bool:
        """Whether the dataset's code may open files that no reader knows of."""
        return self.traits.runs_user_code and self.reader is None

    def keys_of(self, request: BatchRequest) -> Sequence[Any]:
        """Return the key of each sample of a batch."""
        return request.indices.tolist()  # type: ignore[no-any-return]

    @property
    def size(self) -> int:
        """The number of samples."""
        return len(self.dataset)

    @functools.cached_property
    def steps(self) -> object:
        """A value that differs from an earlier source's if our dataset has another transform."""
        if not isinstance(self.dataset, ImageList):
            return None
        transform = getattr(self.dataset, "transform", None)
        return repr(transform), None if is_builtin(transform) else transform

    @property
    def protocols(self) -> ProtocolSettings:
        """What fsspec must know to read the samples."""
        paths = self.file_table.paths if self.file_table else ()
        return ProtocolSettings([paths[0], paths[len(paths) - 1]] if len(paths) else [])

    def expect_order(self, *, is_sequential: bool) -> None:
        """Learn, in the training process, whether the epoch reads its samples in storage order."""
        if isinstance(self.reader, FileReader):
            table = self.reader.table.for_order(is_sequential=is_sequential)
            self.reader = FileReader(table, self.reader.max_file_bytes)

    def for_feeder(self) -> SampleSource:
        """Return a source that can read and name the samples. It need not be able to decode."""
        return self

    def start_worker(self, worker_id: int) -> None:
        """Prepare a decoder, before it loads anything."""

    def stop_worker(self) -> None:
        """Clean up in a decoder that ends without being killed."""

    def decode(self, index: int, data: Any) -> Any:
        """Return a sample. Our image sources only plan the work here, and return a Deferred array.

        Its pixels are decoded from `data` later, when the batch format writes it to its row.
        """
        return self._position_lock.call(operator.getitem, self.dataset, index)

    def path(self, index: int) -> str | None:
        if self._path_of:
            with suppress(Exception):  # the path is wanted for another error, which matters more
                return os.fsdecode(given_paths(self._path_of, index)[0])
        return self.file_table.paths[index] if self.file_table else None

    def name(self, index: int) -> str:
        """Return the words for a sample in an error message."""
        return name_sample(index, self.path(index))

    @property
    def storage(self) -> str | None:
        """One of "files", "archives" and "URLs", or None if the dataset does its own reading."""
        return self.direct_files.kind if self.direct_files else None

    @property
    def mean_bytes(self) -> float | None:
        """The mean size of a file, if the files are in archives."""
        return self.file_table.mean_bytes if self.file_table else None

    def disconnect(self) -> None:
        """Close any network connections. They open again when they are needed."""
        if self.file_table:
            self.file_table.filesystem.close()

    def connections_kept(self) -> AbstractContextManager[None]:
        """Within this block, another loader on the same dataset cannot `disconnect` it."""
        return self.file_table.filesystem.kept_open() if self.file_table else nullcontext()


class BatchSource(SampleSource):
    """A source whose task is a whole batch. A task's index is that of the batch's first sample."""

    def name(self, index: int) -> str:
        return f"the batch that starts with {super().name(index)}"


class SplitSource(SampleSource):
    """A dataset with `read(i)` and `decode(i, data)`."""

    def decode(self, index: int, data: Any) -> Any:
        return self.dataset.decode(index, bytes(data))  # a copy, as the dataset may keep it


class ImageSource(SplitSource, ABC):
    """Samples `(image, label)` whose stages are known, so that the cache can keep the pixels."""

    engine: str
    transforms: list[Transform | None]  # all that `transform_of` can return
    transposes = False  # whether `open_image` applies the EXIF orientation

    @property
    def needs_metadata(self) -> bool:
        """Whether a user's code may be given a PIL image, and so may read its EXIF data."""
        return not all(map(is_builtin, self.transforms))

    @property
    @abstractmethod
    def recipe(self) -> object:
        """A value whose `repr` covers the options that decide what `open_image` gives."""

    def split(self, index: int, data: Data) -> tuple[Data, Data]:
        """Split what `read` returned into the image file, and any bytes that hold the label."""
        return data, b""

    def program(self) -> Program | None:
        """Return what is done to every JPEG's RGB pixels, if the native engine can do all of it."""
        programs = set(map(program_of, self.transforms))
        return programs.pop() if len(programs) == 1 else None

    @abstractmethod
    def open_image(self, index: int, data: Data) -> PlannedImage: ...

    @abstractmethod
    def transform_of(self, index: int) -> Transform | None: ...

    @abstractmethod
    def label(self, index: int, data: Data = b"") -> Any:
        """Return a sample's label, given the second part of `split`."""

    def decode(self, index: int, data: Any) -> Any:
        file, label = self.split(index, data)
        with context.using(self.engine):
            image = transform_image(self.open_image(index, file), self.transform_of(index))
        return image, self.label(index, label)


class _ImageListSource(ImageSource):
    """One of our own image datasets.

    It does not call their `decode`, which would compute the pixels into an array of their own.
    """

    def __init__(self, dataset: Any, traits: Traits, **parts: Any) -> None:
        super().__init__(dataset, traits, **parts)
        self.transforms = [dataset.transform]
        self.transposes = dataset._exif_transpose

    @property
    def recipe(self) -> object:
        return self.dataset._recipe()

    def split(self, index: int, data: Data) -> tuple[Data, Data]:
        return self.dataset._split(index, data)  # type: ignore[no-any-return]

    def program(self) -> Program | None:
        return program_of(self.dataset.transform) if self.dataset._mode == "RGB" else None

    def open_image(self, index: int, data: Data) -> PlannedImage:
        return self.dataset._open(data)  # type: ignore[no-any-return]

    def transform_of(self, index: int) -> Transform | None:
        return self.dataset.transform  # type: ignore[no-any-return]

    def label(self, index: int, data: Data = b"") -> Any:
        return self.dataset._decode_label(index, data)


def source_for(
    dataset: Any, path_of: PathOf | None = None, loop: EventLoop | None = None
) -> SampleSource:
    """Return the source that fits a dataset. Any method that a subclass overrides is called."""
    whole = dataset._whole if isinstance(dataset, ImageSubset) else dataset  # it has the methods
    is_split = _has_read_and_decode(whole)
    engine = dataset._engine if _is_stock(dataset, "decode") else None
    # With another length, indices may mean other files.
    table = dataset._files if _is_stock(dataset, "__len__") else None
    kind, traits = SampleSource, Traits()
    reader: Reader | None = None
    if is_split:
        kind = _ImageListSource if engine else SplitSource
        if table is not None and _is_stock(dataset, "read"):
            reader = FileReader(table, dataset._max_file_bytes)
        elif inspect.iscoroutinefunction(whole.read):
            reader = AsyncReader(dataset, loop or EventLoop())
        else:
            reader = MethodReader(dataset, loop or EventLoop())
    is_ours = type(whole).__module__.startswith(f"{__package__}.")
    is_built_in = is_ours and engine and isinstance(reader, FileReader)
    if is_built_in and path_of is None and is_builtin(dataset.transform):
        traits = Traits(runs_user_code=False, calls_pillow=calls_pillow(dataset.transform))
    return kind(dataset, traits, reader=reader, path_of=path_of, file_table=table, engine=engine)


def _is_stock(dataset: object, name: str) -> bool:
    if isinstance(dataset, ImageSubset):
        return name not in vars(dataset) and _is_stock(dataset._whole, name)
    method = getattr(dataset, name, None) if isinstance(dataset, ImageList) else None
    return getattr(method, "__func__", None) is getattr(ImageList, name)


def _has_read_and_decode(dataset: object) -> bool:
    kind = type(dataset)
    if isinstance(dataset, str | bytes) or hasattr(kind, "__fspath__"):
        raise DatasetError(f"A loader takes a dataset, not a path: use ImageFolder({dataset!r})")
    # Looked up on the class: a wrapper's __getattr__ would offer the methods of what it wraps.
    read, decode, getitem = (_depth(kind, name) for name in ("read", "decode", "__getitem__"))
    if not hasattr(kind, "__len__") or (getitem is None and None in (read, decode)):
        raise DatasetError(
            f"{kind.__name__} is not a dataset. It needs __len__, and either __getitem__(i) or "
            "both read(i) and decode(i, data)."
        )
    if read is None or decode is None:
        return False
    # A subclass that overrides __getitem__ expects it to run.
    if getitem is not None and getitem < max(read, decode):
        return False
    # Nor is a helper that happens to be called decode, as on a tokenizer, part of the protocol.
    return getitem is None or (_takes(dataset, "decode", 2) and not _takes(dataset, "decode", 1))


def _depth(kind: type, name: str) -> int | None:
    """Return how far up the class's bases `name` is defined, or None."""
    return next((depth for depth, base in enumerate(kind.__mro__) if name in vars(base)), None)


def _takes(dataset: object, name: str, arguments: int) -> bool:
    try:
        inspect.signature(getattr(dataset, name)).bind(*range(arguments))
    except (TypeError, ValueError):
        return False
    return True
