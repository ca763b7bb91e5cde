"""What all saved states share: their header, and how they identify a dataset and its order.

A change of the format needs a new version. A state has the lowest version that can hold it, so that
earlier releases read all the states that they would resume correctly, and refuse the others.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from .. import migrations
from ..datasets.file_tables import ExtentTable
from ..datasets.images import ImageSubset
from ..datasets.index import PathTable
from ..datasets.source import SampleSource, source_for
from ..errors import DatasetError, OptionError
from ..storage.filesystem import is_http, without_query

VERSION = 1
SPLITS_VERSION = 2  # it adds "splits", for shuffle="blocks"
WEIGHTS_VERSION = 3  # it adds "weights" and "num_samples" to version 1

_CHUNK = 4096  # samples that are hashed together
_SLASH = ord("/")


def length_of(dataset: Any) -> int | None:
    """Return the length or None. In PyTorch, a dataset needs none if there is a sampler."""
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


def describe(dataset: Any, samples: Iterable[tuple[str, Any]] | None) -> str:
    """Return text that identifies a dataset. It covers file names and labels, but not folders."""
    size = length_of(dataset)
    if samples is None:
        return f"{type(dataset).__name__} of {size} samples"
    return _description(size, _records(samples))


def describe_source(source: SampleSource) -> str:
    """Return what `describe` gives for a source. It is quick for millions of files."""
    if isinstance(part := source.dataset, ImageSubset):
        # Names and labels would not tell two subsets apart: other folders may have the same names.
        whole = describe_source(source_for(part._whole))
        return f"subset {part._digest} with {len(part)} of {whole}"
    if not (table := source.file_table):
        return describe(source.dataset, None)
    if table.description is None:
        assert isinstance(table.paths, PathTable)
        labels = source.dataset._labels
        records = _table_records(table.paths, labels, may_be_quoted=table.may_quote_paths)
        table.description = _description(len(table.paths), records)
    return table.description


def _description(size: int | None, records: Iterable[bytes]) -> str:
    import hashlib  # slow to import

    digest = hashlib.blake2b(digest_size=8)
    for some in records:
        digest.update(some)
    return f"{size} files with digest {digest.hexdigest()}"


def _records(samples: Iterable[tuple[str, Any]]) -> Iterator[bytes]:
    """Yield the bytes that are hashed, which are "name/label/" for each sample."""
    records = (f"{path.rpartition('/')[2]}/{label}/" for path, label in samples)
    while some := "".join(itertools.islice(records, _CHUNK)):
        yield os.fsencode(some)


def _table_records(
    paths: PathTable, labels: NDArray[Any], *, may_be_quoted: bool
) -> Iterator[bytes]:
    """Yield the bytes that `_records` would, without making a string of each path."""
    for start in range(0, len(paths), _CHUNK):
        text, offsets = paths.encoded(start, start + _CHUNK)
        some, raw = labels[start : start + _CHUNK], text.tobytes()
        if may_be_quoted and (b"?" in raw or b"%" in raw) and b"://" in raw:
            urls = (os.fsdecode(raw[a:b]) for a, b in itertools.pairwise(offsets.tolist()))
            yield from _records(zip(map(_plain, urls), some.tolist(), strict=True))
            continue
        after_slashes = np.append(0, np.flatnonzero(text == _SLASH) + 1)
        last = after_slashes[after_slashes.searchsorted(offsets[1:], "right") - 1]
        label_text, label_starts, label_stops = _encoded_labels(some)
        # Each row has the bounds of a name and of its label, in the two texts joined together.
        starts = np.column_stack([np.maximum(last, offsets[:-1]), label_starts + len(text)]).ravel()
        stops = np.column_stack([offsets[1:], label_stops + len(text)]).ravel()
        lengths = stops - starts
        places = np.repeat(stops - lengths.cumsum(), lengths)
        places += np.arange(len(places))
        yield np.frombuffer(raw + label_text, np.uint8).take(places).tobytes()


def _encoded_labels(labels: NDArray[Any]) -> tuple[bytes, NDArray[Any], NDArray[Any]]:
    """Return bytes that hold "/label/" for each label, and where each of those starts and stops."""
    if labels.ndim == 1 and labels.dtype.kind == "i":
        values, rows = np.unique(labels, return_inverse=True)
        text = b"/%d/" * len(values) % tuple(values.tolist())
        slashes = np.flatnonzero(np.frombuffer(text, np.uint8) == _SLASH)
        return text, slashes[2 * rows], slashes[2 * rows + 1] + 1
    texts = [f"/{label}/" for label in labels.tolist()]
    joined = "".join(texts)
    encoded = texts if joined.isascii() else list(map(os.fsencode, texts))
    offsets = np.append(0, np.fromiter(map(len, encoded), np.int64).cumsum())
    return os.fsencode(joined), offsets[:-1], offsets[1:]


def _plain(path: str) -> str:
    return unquote(without_query(path), errors="surrogateescape") if is_http(path) else path


def _old_descriptions(dataset: Any) -> Iterator[str]:
    """Yield the other descriptions that an earlier release may have saved for this dataset."""
    table = getattr(dataset, "_files", None)
    if type(table) is ExtentTable and not isinstance(dataset, ImageSubset):
        labels = dataset._labels.tolist()
        for paths in migrations.paths_in_old_states(table):
            yield describe(dataset, zip(map(_plain, paths), labels, strict=True))


def describe_blocks(source: SampleSource, block: int) -> str:
    """Return text that identifies shuffle="blocks", whose order depends on how files are stored."""
    if (table := source.file_table) and table.order_checksum is None:
        table.stored_order()  # it sets the checksum, if the files have such an order
    return f"blocks of {block} in layout {(table and table.order_checksum) or 0:08x}"


def header(kind: str, dataset: str) -> dict[str, Any]:
    return {"shmloader": kind, "version": VERSION, "dataset": dataset}


def check(state: object, like: Mapping[str, Any], dataset: Any, newest: int = VERSION) -> None:
    """Raise unless `state` has the kind, keys and dataset of `like`, and a known version."""
    if not isinstance(state, Mapping) or state.get("shmloader") != like["shmloader"]:
        raise OptionError("This is not a state_dict() of this kind of loader")
    if state.get("version") not in range(VERSION, newest + 1):
        raise OptionError(
            f"The state has format {state.get('version')!r}, and this release of shmloader reads "
            f"no format above {newest}. Upgrade it."
        )
    if missing := like.keys() - state.keys():
        raise OptionError(f"The state is incomplete: it lacks {', '.join(sorted(missing))}")
    if state["dataset"] != like["dataset"] and state["dataset"] not in _old_descriptions(dataset):
        raise DatasetError(
            f"The state is from another dataset: {state['dataset']}, not {like['dataset']}"
        )
