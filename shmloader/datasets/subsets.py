"""A part of an image dataset: the indices that choose it, and the methods that load it."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..cache.disk import DiskCache
from ..errors import OptionError, hide_secrets
from ..imaging.pillow import Data
from ..memory.frozen import freeze
from ..transforms.compose import Transform
from ..transforms.values import is_tensor
from .file_tables import FileTable
from .index import LazyList
from .splitting import Labels

_Self = TypeVar("_Self", bound="Selection")

# These do not depend on an index. Any other attribute of a subclass may, so a subset lacks it.
_SHARED = (
    *("classes", "class_to_idx", "root", "shards"),
    *("_mode", "_background", "_exif_transpose", "_max_file_bytes", "_listed_at", "_damaged"),
)


class Selection:
    """The methods of a subset. Its table of files selects rows, and the rest maps the index.

    `_whole` is a shallow copy of the original dataset, and holds the subset's transform. It still
    has all its samples, so the methods and attributes of a user's subclass keep their meaning.
    """

    _files: FileTable
    _labels: NDArray[Any]

    def __init__(self, parent: Any, indices: NDArray[np.int64]) -> None:
        is_nested = isinstance(parent, Selection)
        self._whole: Any = copy.copy(parent._whole if is_nested else parent)
        self._indices: NDArray[np.int64] = freeze(
            parent._indices[indices] if is_nested else indices
        )
        vars(self).update({n: getattr(parent, n) for n in _SHARED if hasattr(parent, n)})
        whole = self._whole
        if not whole._has_own_length():
            self._files = whole._files.select(self._indices)
            self._labels = freeze(whole._labels[self._indices])
        else:
            self._labels = np.zeros(len(indices), np.int64)

    def __copy__(self: _Self) -> _Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _whole=copy.copy(self._whole))  # for a transform of its own
        return twin

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return type(self)(self, index_array(index, len(self)))
        return self._whole[self._in_whole(index)]

    @property
    def indices(self) -> NDArray[np.int64]:
        """The index that each sample has in the original dataset, as a read-only array."""
        view = self._indices.view()
        view.flags.writeable = False
        return view

    @property
    def transform(self) -> Transform | None:
        """The subset's own transform. Setting it changes no other dataset."""
        return self._whole.transform  # type: ignore[no-any-return]

    @transform.setter
    def transform(self, transform: Transform | None) -> None:
        self._whole.transform = transform

    @property
    def targets(self) -> Sequence[Any]:
        """The label of each sample, as a read-only list."""
        return self._selected(self._whole.targets)

    @property
    def samples(self) -> Sequence[tuple[str, Any]]:
        """The `(path, label)` of each sample, as a read-only list."""
        return self._selected(self._whole.samples)

    def read(self, index: int) -> bytes:
        """Return the bytes of a sample's file."""
        return self._whole.read(self._in_whole(index))  # type: ignore[no-any-return]

    def decode(self, index: int, data: Data) -> tuple[Any, Any]:
        """Return `(image, label)` for a sample, given the bytes that `read` returned."""
        return self._whole.decode(self._in_whole(index), data)  # type: ignore[no-any-return]

    @property
    def _engine(self) -> str:
        return self._whole._engine  # type: ignore[no-any-return]

    @_engine.setter
    def _engine(self, engine: str) -> None:
        self._whole._engine = engine

    @functools.cached_property
    def _digest(self) -> str:
        """Text that identifies the indices, for saved states."""
        import hashlib  # slow to import

        return hashlib.blake2b(self._indices.astype("<i8").data, digest_size=8).hexdigest()

    def _label(self, index: int) -> Any:
        return self._whole._label(self._in_whole(index))

    def _class_labels(self) -> Labels:
        labels = self._whole._class_labels()
        return labels[self._indices] if isinstance(labels, np.ndarray) else self._selected(labels)

    def _split(self, index: int, data: Data) -> tuple[Data, Data]:
        return self._whole._split(self._in_whole(index), data)  # type: ignore[no-any-return]

    def _decode_label(self, index: int, data: Data) -> Any:
        return self._whole._decode_label(self._in_whole(index), data)

    def _recipe(self) -> tuple[object, ...]:
        return self._whole._recipe()  # type: ignore[no-any-return]

    def _use_cache(self, cache: DiskCache) -> None:
        self._whole._use_cache(cache)

    def _in_whole(self, index: int) -> int:
        return self._indices.item(operator.index(index))

    def _selected(self, items: Sequence[Any]) -> Sequence[Any]:
        return LazyList(len(self), lambda index: items[self._in_whole(index)])


def index_array(indices: Any, size: int) -> NDArray[np.int64]:
    """Return a new array of indices from 0 to `size` - 1, or raise OptionError."""
    if isinstance(indices, slice):
        try:
            return np.arange(*indices.indices(size), dtype=np.int64)
        except (TypeError, ValueError, OverflowError) as error:
            raise OptionError(f"Cannot take {indices} of a dataset: {error}") from None
    array = _as_array(indices)
    if array.ndim != 1:
        raise OptionError(
            f"indices must have one axis, not the shape {array.shape}. Flatten them first."
        )
    if array.dtype == bool:
        if len(array) != size:
            raise OptionError(
                f"A mask needs one value for each of the {size} samples, but it has {len(array)}"
            )
        return np.flatnonzero(array).astype(np.int64)
    if not len(array):
        return np.empty(0, np.int64)
    if array.dtype.kind not in "iu":
        raise OptionError(
            f"indices must be whole numbers or a mask of booleans, not {_shown(array[:3].tolist())}"
        )
    for index in (int(array.min()), int(array.max())):
        if not -size <= index < size:
            raise OptionError(f"Index {index} is out of range for a dataset of {size} samples")
    return array.astype(np.int64) % size


def _as_array(indices: Any) -> NDArray[Any]:
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step)
    if isinstance(indices, Set):
        raise OptionError("indices cannot be a set, which has no order. Pass sorted(indices).")
    if isinstance(indices, str | bytes | Mapping) or not isinstance(indices, Iterable):
        raise OptionError(
            f"indices must be a list, a range, a slice, an array or a mask, not {_shown(indices)}. "
            "For the first n samples, pass range(n). For a share of them, use split()."
        )
    given: Any = indices
    try:
        if is_tensor(given):
            return np.asarray(given.detach().cpu())
        return np.asarray(given if hasattr(given, "__array__") else list(given))
    except (TypeError, ValueError) as error:
        raise OptionError(f"indices must be a flat list of whole numbers: {error}") from None


def _shown(value: object) -> str:
    return hide_secrets(repr(value))[:80]
