"""WebDataset's rules: which members of a shard form a sample, and how a label is decoded."""

from __future__ import annotations

import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from ...batch.records import UncollatedDict, UncollatedList
from ...errors import DatasetError, ImageError, printable
from ..tree import is_system_folder

Member = TypeVar("Member")

_METADATA = re.compile(r"__[^/]*__($|/)")


def split_name(name: str) -> tuple[str, str] | None:
    """Split "v1.0/7.seg.PNG" into ("v1.0/7", "seg.png"). Returns None if it is no sample's."""
    folder, slash, file = name.rpartition("/")
    stem, dot, extension = file.partition(".")
    if not stem or not dot or _METADATA.match(name):
        return None
    if folder and any(map(is_system_folder, folder.split("/"))):
        return None
    return folder + slash + stem, extension.lower()


def group(members: Iterable[tuple[str, Member]], shard: str) -> list[tuple[str, dict[str, Member]]]:
    """Return the key of each sample, and its members by extension, given (name, member) pairs.

    Neighbours with one key form a sample. If no name is repeated, so do members that lie apart,
    as they do after `tar -c` without `--sort=name`.
    """
    runs: list[tuple[str, dict[str, Member]]] = []
    last_key, run = None, dict[str, Member]()
    for name, member in members:
        if not (parts := split_name(name)):
            continue
        key, extension = parts
        if key != last_key:
            last_key, run = key, {}
            runs.append((key, run))
        elif extension in run:
            raise DatasetError(
                f"{printable(shard)} has {printable(name)} twice in one sample. Write the shard "
                "again, with a different key for each sample."
            )
        run[extension] = member
    return runs if len(dict(runs)) == len(runs) else _joined(runs)


def _joined(runs: list[tuple[str, dict[str, Member]]]) -> list[tuple[str, dict[str, Member]]]:
    """Join the runs of each key, unless the shard uses a key for several samples."""
    names = Counter((key, extension) for key, run in runs for extension in run)
    if max(names.values()) > 1:
        return runs
    samples: dict[str, dict[str, Member]] = {}
    for key, run in runs:
        samples.setdefault(key, {}).update(run)
    return list(samples.items())


def _integer(data: bytes) -> int:
    if not -(2**63) <= (number := int(data)) < 2**63:
        raise ValueError("the number does not fit in 64 bits")
    return number


def _json(data: bytes) -> Any:
    value = json.loads(data)
    if isinstance(value, dict):
        return UncollatedDict(value)
    return UncollatedList(value) if isinstance(value, list) else value


def _array(data: bytes) -> Any:
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


# WebDataset also unpickles, which would run any code that a shard holds.
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), _integer),
    **dict.fromkeys(("txt", "text", "transcript"), bytes.decode),
    **dict.fromkeys(("json", "jsn"), _json),
    "npy": _array,
}


def _decoder(extension: str) -> Callable[[bytes], Any] | None:
    return _DECODERS.get(extension.rpartition(".")[2])


def is_decoded(extension: str) -> bool:
    return _decoder(extension) is not None


def is_integer(extension: str) -> bool:
    return _decoder(extension) is _integer


def decode_member(extension: str, data: bytes) -> Any:
    """Return a member's value, or its bytes if the extension is unknown. Raises ImageError."""
    try:
        return (_decoder(extension) or bytes)(data)
    except Exception as error:  # NumPy's parser raises errors of several kinds
        raise ImageError(f"its .{printable(extension)} member is not valid: {error}") from None
