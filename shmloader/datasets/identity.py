"""What a saved state records of a dataset and of the order of its samples."""

from __future__ import annotations

import zlib
from urllib.parse import unquote

from .. import states
from ..storage.places import is_http
from .access import Access


def describe(access: Access) -> str:
    if not (source := access.source):
        return states.describe(access.dataset, None)
    if source.description is None:
        labels = access.dataset._labels.tolist()
        samples = zip(map(_plain, source.paths), labels, strict=True)
        source.description = states.describe(access.dataset, samples)
    return source.description


def describe_shuffle(access: Access, shuffle: bool | str, block: int) -> bool | str:
    if not block:
        return shuffle
    if (source := access.source) and source.layout is None:
        stored = source.stored_order()
        source.layout = 0 if stored is None else zlib.crc32(stored.astype("<i8").data)
    return f"blocks of {block} in layout {source.layout if source else 0:08x}"


def _plain(path: str) -> str:
    return unquote(path.partition("?")[0], errors="surrogateescape") if is_http(path) else path
