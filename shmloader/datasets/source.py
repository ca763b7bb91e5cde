"""The interface that says where a sample comes from, and its implementations for datasets."""

from __future__ import annotations

import functools
import inspect
import operator
import os
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from ..errors import DatasetError, OptionError, name_sample
from ..event_loop import EventLoop
from ..imaging import engines
from ..imaging.pillow import Data
from ..imaging.planned import PlannedImage
from ..imaging.runs.program import Program
from ..rng.seeds import WeightedChoice
from ..storage import files
from ..storage.protocols import ProtocolSettings
from ..transforms.compose import Transform, calls_pillow, is_builtin, program_of, transform_image
from .file_tables import FileTable
from .images import MAX_FILE_BYTES, ImageList, ImageSubset
from .positions import PositionLock

PathOf = Callable[[int], Any]  # returns a sample's path, several paths, or None


def check_path_of(path_of: object) -> None:
    if path_of is not None and not callable(path_of):
        raise OptionError(
            "path_of must be a function from an index to a path, such as paths.__getitem__"
        )


class SampleSource:
    """How the pipeline gets samples from a dataset. This base class calls `dataset[i]`.

    `SplitSource` adds a separate read stage, and `ImageSource` decodes with our image engines.
    """

    reads_separately = False  # True: `read` and then `decode`. False: `decode` does both.
    is_async = False  # whether the readers are coroutines, and call `read_async`
    runs_user_code = True  # if not, no generator has to be seeded, and spawning is quick
    steps_call_pillow = False  # whether a built-in step needs lazy images to run natively
    # True: what a worker gives depends on what it has loaded before. So no sample is seeded, the
    # workers take the batches in turn, no task is dropped, and no worker can be replaced.
    is_stateful = False
    is_exact = False  # whether no hook may change a level, not even by one
    has_own_file_positions = True  # whether a forked decoder gets its own in each open file
    engine: str | None = None  # "native" or "pillow", if one of them decodes
    file_table: FileTable | None = None  # the samples' files, if they are known
    direct_files: FileTable | None = None  # the same, if no `read` of the user's must be called
    max_file_bytes = MAX_FILE_BYTES  # for `direct_files`
    replacements: WeightedChoice | None = None  # for failed samples; None makes all equally likely

    def __init__(
        self, dataset: Any, path_of: PathOf | None = None, loop: EventLoop | None = None
    ) -> None:
        check_path_of(path_of)
        self.dataset = dataset
        self.loop = loop or EventLoop()
        # With `path_of`, the readers only bring files into the page cache.
        self.uses_readers = self.reads_separately or path_of is not None
        self._path_of = path_of
        self._position_lock = PositionLock(dataset)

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
        if self.direct_files:
            self.direct_files = self.direct_files.for_order(is_sequential=is_sequential)

    def for_feeder(self) -> SampleSource:
        """Return a source that can read and name the samples. It need not be able to decode."""
        return self

    def start_worker(self, worker_id: int) -> None:
        """Prepare a decoder, before it loads anything."""

    def stop_worker(self) -> None:
        """Clean up in a decoder that ends without being killed."""

    def read(self, index: int) -> memoryview:
        """Return the bytes of a sample, if `reads_separately`. Many threads call it at once."""
        if self.direct_files:
            return memoryview(self.direct_files.read(index, self.max_file_bytes))
        if self.is_async:
            return self.loop.run(lambda: self.read_async(index))
        data = self._position_lock.call(self.dataset.read, index)
        # A decorator may hide that the method is async.
        return _as_bytes(self.loop.run(lambda: data) if inspect.isawaitable(data) else data)

    async def read_async(self, index: int) -> memoryview:
        return _as_bytes(await self.dataset.read(index))

    def read_into(self, index: int, buffer: memoryview) -> int | memoryview:
        """Read a sample into `buffer` and return its length, or else return its bytes.

        A length above that of `buffer` means that the sample was not read.
        """
        if not self.direct_files:
            return self.read(index)
        result = self.direct_files.read_into(index, buffer, self.max_file_bytes)
        return result if isinstance(result, int) else memoryview(result)

    def read_many_into(
        self, indices: Sequence[int], buffer: memoryview, lengths: array[int]
    ) -> int:
        """Read as many of the first samples as one call can, as a FileTable does."""
        if not self.direct_files:
            return 0
        return self.direct_files.read_many_into(indices, buffer, self.max_file_bytes, lengths)

    def read_together(self, indices: Sequence[int]) -> Iterator[memoryview]:
        """Yield as many of the first samples as one request can fetch, which may be none."""
        if self.direct_files:
            for data in self.direct_files.read_together(indices, self.max_file_bytes):
                yield memoryview(data)

    def decode(self, index: int, data: Any) -> Any:
        """Return a sample. Our image sources only plan the work here, and return a Deferred array.

        Its pixels are decoded from `data` later, when the batch format writes it to its row.
        """
        return self._position_lock.call(operator.getitem, self.dataset, index)

    def prefetch_files(self, keys: Iterable[Any]) -> int:
        """Bring the files that `path_of` names into the page cache, and count their bytes."""
        return sum(files.pull(path) for key in keys for path in self._given_paths(key))

    def path(self, index: int) -> str | None:
        if self._path_of:
            with suppress(Exception):  # the path is wanted for another error, which matters more
                return os.fsdecode(self._given_paths(index)[0])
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

    def _given_paths(self, key: Any) -> list[str | bytes]:
        assert self._path_of
        if (given := self._path_of(key)) is None:
            return []
        return list(map(os.fspath, given if isinstance(given, list | tuple) else [given]))


class BatchSource(SampleSource):
    """A source whose task is a whole batch. A task's index is that of the batch's first sample."""

    def name(self, index: int) -> str:
        return f"the batch that starts with {super().name(index)}"


class SplitSource(SampleSource):
    """A dataset with `read(i)` and `decode(i, data)`."""

    reads_separately = True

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
        with engines.using(self.engine):
            image = transform_image(self.open_image(index, file), self.transform_of(index))
        return image, self.label(index, label)


class _ImageListSource(ImageSource):
    """One of our own image datasets.

    It does not call their `decode`, which would compute the pixels into an array of their own.
    """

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
    source: SampleSource
    whole = dataset._whole if isinstance(dataset, ImageSubset) else dataset  # it has the methods
    if not _has_read_and_decode(whole):
        source = SampleSource(dataset, path_of, loop)
    elif _is_stock(dataset, "decode"):
        source = _ImageListSource(dataset, path_of, loop)
        source.transforms, source.transposes = [dataset.transform], dataset._exif_transpose
        source.steps_call_pillow = calls_pillow(dataset.transform)
    else:
        source = SplitSource(dataset, path_of, loop)
    source.is_async = source.reads_separately and inspect.iscoroutinefunction(whole.read)
    if _is_stock(dataset, "decode"):
        source.engine = dataset._engine
    if _is_stock(dataset, "__len__"):  # with another length, indices may mean other files
        source.file_table = dataset._files
        if source.reads_separately and _is_stock(dataset, "read"):
            source.direct_files, source.max_file_bytes = dataset._files, dataset._max_file_bytes
    is_ours = type(whole).__module__.startswith(f"{__package__}.")
    if is_ours and source.engine and source.direct_files:
        source.runs_user_code = path_of is not None or not is_builtin(dataset.transform)
    return source


def _as_bytes(data: Any) -> memoryview:
    try:
        return memoryview(data).cast("B")
    except TypeError:
        raise TypeError(f"read() must return bytes, not {type(data).__name__}") from None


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
