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

from .. import migrations
from ..datasets.file_tables import ExtentTable
from ..datasets.images import ImageSubset
from ..datasets.source import SampleSource, source_for
from ..errors import DatasetError, OptionError
from ..storage.filesystem import is_http, without_query

VERSION = 1
SPLITS_VERSION = 2  # it adds "splits", for shuffle="blocks"
WEIGHTS_VERSION = 3  # it adds "weights" and "num_samples" to version 1

_CHUNK = 4096  # samples that are hashed together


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
    import hashlib  # slow to import

    digest = hashlib.blake2b(digest_size=8)
    records = (f"{path.rpartition('/')[2]}/{label}/" for path, label in samples)
    while some := "".join(itertools.islice(records, _CHUNK)):
        digest.update(os.fsencode(some))
    return f"{size} files with digest {digest.hexdigest()}"


def describe_source(source: SampleSource) -> str:
    """Return what `describe` gives for a source. A table of files keeps the result."""
    if isinstance(part := source.dataset, ImageSubset):
        # Names and labels would not tell two subsets apart: other folders may have the same names.
        whole = describe_source(source_for(part._whole))
        return f"subset {part._digest} with {len(part)} of {whole}"
    if not (table := source.file_table):
        return describe(source.dataset, None)
    if table.description is None:
        paths = map(_plain, table.paths) if table.may_quote_paths else table.paths
        table.description = _describe_files(source.dataset, paths)
    return table.description


def _describe_files(dataset: Any, paths: Iterable[str]) -> str:
    labels = dataset._labels
    chunks = (labels[start : start + _CHUNK].tolist() for start in range(0, len(labels), _CHUNK))
    return describe(dataset, zip(paths, itertools.chain.from_iterable(chunks), strict=True))


def _plain(path: str) -> str:
    return unquote(without_query(path), errors="surrogateescape") if is_http(path) else path


def _old_descriptions(dataset: Any) -> Iterator[str]:
    """Yield the other descriptions that an earlier release may have saved for this dataset."""
    table = getattr(dataset, "_files", None)
    if type(table) is ExtentTable and not isinstance(dataset, ImageSubset):
        for paths in migrations.paths_in_old_states(table):
            yield _describe_files(dataset, map(_plain, paths))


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
