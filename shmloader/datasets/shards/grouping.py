"""Groups the members of a shard into samples, by WebDataset's rule."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

from ...errors import DatasetError, printable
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
