"""Expands the patterns that name shards, and refuses files that cannot be shards."""

from __future__ import annotations

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator

from braceexpand import braceexpand

from ...errors import DatasetError, OptionError, printable
from ...storage import archives
from ...storage.filesystem import FileSystem, is_url
from ..file_tables import without_query
from ..listed import each_intact
from ..roots import expand_glob
from ..series import warn_unless_one_series

_JOINT = re.compile(r"::(?![0-9a-fA-F:]*\])")  # WebDataset's, but not that in an IPv6 address


def find_shards(patterns: list[str], filesystem: FileSystem) -> list[str]:
    """Return the shards that these paths, URLs, globs and brace patterns name, in order."""
    found = [_existing(shard) for pattern in patterns for shard in _expand(pattern, filesystem)]
    if not found:
        raise OptionError("shards must name at least one tar file")
    [(commonest, count)] = Counter(found).most_common(1)
    if count > 1:
        raise OptionError(
            f"{printable(commonest)} is given {count} times. Name each shard only once."
        )
    return found


def check_formats(shards: list[str], patterns: list[str], filesystem: FileSystem) -> None:
    """Raise DatasetError if a shard is compressed, or all are damaged. It tries only one URL."""

    def check(shard: str) -> None:
        with archives.opened(filesystem, shard) as file:
            format = archives.format_of(file)
            if format == "compressed":
                source = patterns[0] if len(patterns) == 1 else "SHARDS"
                raise DatasetError(
                    f"{printable(shard)} is compressed as a whole, so its samples cannot be read "
                    "one by one. Decompress each shard, or convert them all to one zip and pass "
                    f"that to ImageShards: shmloader pack {printable(shlex.quote(source))} OUT.zip"
                )
            if format not in ("tar", "zip"):  # it raises, unless this is a tar with no members
                archives.contents(file, shard)

    for shard, _ in each_intact(check, sorted(shards, key=is_url)):
        if is_url(shard):
            break


def _expand(pattern: str, filesystem: FileSystem) -> Iterator[str]:
    if pattern.startswith("pipe:"):
        raise OptionError(
            "A pipe: command cannot be read in random order. Give the shards' paths or URLs, "
            'such as "s3://bucket/train-{000..099}.tar", and credentials as storage_options.'
        )
    if len(joined := _JOINT.split(pattern)) > 1 and not os.path.exists(pattern):
        yield from (shard for each in joined for shard in _expand(each, filesystem))
        return
    path = without_query(pattern)
    query = pattern[len(path) :]  # a signature may hold braces and stars
    try:
        choices = [path] if os.path.exists(path) else braceexpand(path, escape=False)
    except ValueError:
        raise OptionError(f"The braces in {printable(pattern)} do not match") from None
    for choice in choices:
        matches = [choice + query] if query else expand_glob(choice, filesystem)
        if len(matches) > 1:
            warn_unless_one_series(choice, matches)
        yield from matches


def _existing(shard: str) -> str:
    if is_url(shard) or os.path.isfile(shard):
        return shard
    if os.path.isdir(shard):
        raise DatasetError(
            f"{printable(shard)} is a folder. For the shards in it, pass "
            f'"{printable(os.path.join(shard, "*.tar"))}". For a folder of images, use ImageFolder.'
        )
    problem = "is not a regular file" if os.path.exists(shard) else "does not exist"
    raise DatasetError(f"The shard {printable(os.path.abspath(shard))} {problem}")
