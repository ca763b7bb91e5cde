"""What all saved states share: their header, and how they identify a dataset and its order.

A change of the format needs a new `VERSION`.
"""

from __future__ import annotations

import hashlib
import os
import zlib
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

from ..datasets.source import SampleSource
from ..errors import DatasetError, OptionError
from ..storage.filesystem import is_http

VERSION = 1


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
    digest = hashlib.blake2b(digest_size=8)
    for path, label in samples:
        digest.update(os.fsencode(f"{path.rpartition('/')[2]}/{label}/"))
    return f"{size} files with digest {digest.hexdigest()}"


def describe_source(source: SampleSource) -> str:
    if not (table := source.file_table):
        return describe(source.dataset, None)
    if table.description is None:
        samples = zip(map(_plain, table.paths), source.dataset._labels.tolist(), strict=True)
        table.description = describe(source.dataset, samples)
    return table.description


def _plain(path: str) -> str:
    return unquote(path.partition("?")[0], errors="surrogateescape") if is_http(path) else path


def describe_blocks(source: SampleSource, block: int) -> str:
    """Return text that identifies shuffle="blocks", whose order depends on how files are stored."""
    if (table := source.file_table) and table.order_checksum is None:
        stored = table.stored_order()
        table.order_checksum = 0 if stored is None else zlib.crc32(stored.astype("<i8").data)
    return f"blocks of {block} in layout {table.order_checksum if table else 0:08x}"


def header(kind: str, dataset: str) -> dict[str, Any]:
    return {"shmloader": kind, "version": VERSION, "dataset": dataset}


def check(state: object, like: Mapping[str, Any]) -> None:
    """Raise unless `state` has the kind, format and dataset of `like`, the loader's own state."""
    if not isinstance(state, Mapping) or state.get("shmloader") != like["shmloader"]:
        raise OptionError("This is not a state_dict() of this kind of loader")
    if state.get("version") != VERSION:
        raise OptionError(
            f"The state has format {state.get('version')!r}, and this release of shmloader reads "
            f"format {VERSION}. Upgrade it."
        )
    if missing := like.keys() - state.keys():
        raise OptionError(f"The state is incomplete: it lacks {', '.join(sorted(missing))}")
    if state["dataset"] != like["dataset"]:
        raise DatasetError(
            f"The state is from another dataset: {state['dataset']}, not {like['dataset']}"
        )
