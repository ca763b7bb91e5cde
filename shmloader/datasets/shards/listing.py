"""Finds the shards that a pattern names, and lists their samples. The cache keeps each listing."""

from __future__ import annotations

import itertools
import marshal
import os
import re
import shlex
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from typing import IO, NamedTuple

import numpy as np
from braceexpand import braceexpand
from numpy.typing import NDArray

from ...cache.disk import DiskCache
from ...cache.store import key_of
from ...errors import DatasetError, ImageError, OptionError, printable, warn
from ...memory.frozen import FrozenBuilder
from ...storage import archives
from ...storage.extents import Contents, Extent, extract
from ...storage.filesystem import FileSystem, is_url, without_query
from ..file_tables import COLUMNS, CONTAINER, ExtentTable
from ..index import PathTable
from ..listed import OnDamage, each_intact
from ..roots import expand_glob
from ..series import warn_unless_one_series
from ..tree import image_suffixes
from .samples import decode_member, group, is_integer, split_name

NO_CLASS = -1  # the target of a sample whose integer label is missing or not valid

_RECORD_FORMAT = "shard listing 3"
_MOST_INTEGER_BYTES = 1024
_ENOUGH_TO_JUDGE = 1000  # if a member is in none of the first samples, its name is a mistake
_DOTS = (
    "a key ends at the first dot of a file's name. Write the shard again with keys that have no "
    "dot. If such images are not wanted, pass the extension of the others as image=."
)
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


class _Member(NamedTuple):
    name: str
    extent: Extent
    number: int  # its value, if it is the integer label


class _Listing(NamedTuple):
    """The samples of one shard, in types that `marshal` can store."""

    extents: bytes  # the rows for an ExtentTable, with 0 as the container
    targets: bytes
    names: bytes  # of the images, each after a zero byte
    extensions: set[str]  # all that the samples have
    unused: str | None  # an image that seems to be a lost sample


class ShardLister:
    """Finds each sample's image and labels. With `image=None`, any image extension will do."""

    def __init__(
        self,
        filesystem: FileSystem,
        image: str | None,
        labels: tuple[str, ...],
        cache: DiskCache | None,
    ) -> None:
        self._filesystem, self._cache = filesystem, cache
        self._image, self._labels = image, labels
        self._any_image = {suffix[1:] for suffix in image_suffixes()}
        self._images = {image} if image else self._any_image - set(labels)
        self._integer = next(filter(is_integer, labels), None)
        self._choices = repr((sorted(self._any_image), image, labels))

    def samples(
        self, shards: list[str], on_damage: OnDamage
    ) -> tuple[ExtentTable, NDArray[np.int64]]:
        """Return the table of samples, and the first integer label of each, or else zeros."""
        shape, intact = (-1, 1 + len(self._labels), COLUMNS), list[str]()
        with ExitStack() as stack:
            # These grow, so that no listing has to be kept.
            builders = [stack.enter_context(closing(FrozenBuilder())) for _ in range(4)]
            extents, targets, paths, path_lengths = builders
            listings = stack.enter_context(closing(each_intact(self._listing, shards, on_damage)))
            for shard, listing in self._checked(listings):
                rows = np.frombuffer(listing.extents, np.int64).reshape(shape).copy()
                rows[:, :, CONTAINER] = len(intact)
                intact.append(shard)
                extents.append(rows.tobytes())
                targets.append(listing.targets)
                prefix = os.fsencode(without_query(shard) + "/")
                paths.append(listing.names.replace(b"\0", prefix))
                zeros = np.flatnonzero(np.frombuffer(listing.names + b"\0", np.uint8) == 0)
                path_lengths.append((np.diff(zeros) - 1 + len(prefix)).astype(np.int64).tobytes())
            table = ExtentTable(
                self._filesystem,
                PathTable.from_encoded(paths.array(np.uint8), path_lengths.array(np.int64)),
                intact,
                extents.array(np.int64).reshape(shape),
                (self._image, *self._labels),
            )
            return table, targets.array(np.int64)

    def _checked(self, listings: Iterator[tuple[str, _Listing]]) -> Iterator[tuple[str, _Listing]]:
        """Pass the listings on, and raise as soon as they show that an extension is a mistake."""
        shards, extensions, count = list[str](), set[str](), 0
        unused: dict[str, str] = {}
        for shard, listing in listings:
            yield shard, listing
            if listing.unused:
                unused[shard] = listing.unused
            if count < _ENOUGH_TO_JUDGE:
                shards.append(shard)
                extensions |= listing.extensions
                count += listing.names.count(0)
                if count >= _ENOUGH_TO_JUDGE:
                    self._check(shards, extensions)
        self._check(shards, extensions)
        if unused:
            shard, name = min(unused.items())
            warn(f"In {printable(shard)}, images such as {name} are not loaded, because {_DOTS}")

    def _check(self, shards: Sequence[str], found: set[str]) -> None:
        """Raise DatasetError unless each wanted member is in at least one sample."""
        where = printable(shards[0]) + (" and the shards after it" if len(shards) > 1 else "")
        have = f"The members' extensions are: {', '.join(map(printable, sorted(found)[:20]))}."
        if not found:
            raise DatasetError(f"No samples in {where}. A member must be named KEY.EXTENSION.")
        if not found & self._images:
            wanted = f"a .{printable(self._image)} member" if self._image else "an image"
            raise DatasetError(
                f"No sample in {where} has {wanted}. {have} An extension starts at the first dot "
                "of a file's name. Pass that of the image as image=."
            )
        for label in self._labels:
            if label not in found:
                raise DatasetError(
                    f"No sample in {where} has a .{printable(label)} member. {have} Pass one of "
                    "them as label=, or pass label=None. If folders are the classes, use "
                    "ImageFolder."
                )

    def _listing(self, shard: str) -> _Listing:
        with archives.naming_errors(shard):
            version = self._filesystem.version(shard) if self._cache else None
        if not self._cache or not version:
            return self._scan(shard)
        key = key_of(_RECORD_FORMAT, version, self._choices)
        if (record := self._cache.get(key)) is not None:
            return _Listing(*marshal.loads(record))
        listing = self._scan(shard)
        self._cache.put(key, [marshal.dumps(tuple(listing))])
        return listing

    def _scan(self, shard: str) -> _Listing:
        with archives.opened(self._filesystem, shard) as file:
            samples = [members for _, members in group(self._members(file, shard), shard)]
        counts = Counter(itertools.chain.from_iterable(samples))
        unused = None if self._image else self._dotted_key(shard, samples, counts)
        rows, targets, names = array("q"), array("q"), [b""]
        for members in samples:
            image, first = self._image_of(members, shard), next(iter(members.values()))
            if not image and self._is_stray(members):
                continue
            names.append(os.fsencode((image or first).name))
            integer = members.get(self._integer) if self._integer else None
            targets.append(integer.number if integer else NO_CLASS if self._integer else 0)
            for member in (image, *map(members.get, self._labels)):
                rows.extend((0, *(member.extent if member else _nothing_at(first.extent.start))))
        return _Listing(rows.tobytes(), targets.tobytes(), b"\0".join(names), set(counts), unused)

    def _dotted_key(
        self, shard: str, samples: list[dict[str, _Member]], counts: Counter[str]
    ) -> str | None:
        """Return an image such as "a.1.jpg", which the first dot makes an unused member of "a"."""
        unused = {
            extension: extension.rpartition(".")[0]
            for extension in counts.keys() - self._labels
            if "." in extension and extension.rpartition(".")[2] in self._any_image
        }
        has_images = not self._images.isdisjoint(counts)  # if not, `_check` says so
        found = None
        for members in samples if unused and has_images else ():
            for extension in sorted(unused.keys() & members.keys()):
                name = printable(members[extension].name)
                if any(f"{unused[extension]}.{label}" in members for label in self._labels):
                    raise DatasetError(
                        f"In {printable(shard)}, {name} has a label of its own, but is no sample, "
                        f"because {_DOTS}"
                    )
                if counts[extension] < len(samples) and not self._images.isdisjoint(members):
                    found = found or name
        return found

    def _is_stray(self, members: dict[str, _Member]) -> bool:
        """Return whether members with no image are a file such as README.md, and not a sample."""
        [extension, *others] = members
        is_image = extension.rpartition(".")[2] in self._any_image
        return not (others or is_image or extension in self._labels)

    def _image_of(self, members: dict[str, _Member], shard: str) -> _Member | None:
        images = self._images.intersection(members)
        if len(images) > 1:
            names = " and ".join(sorted(printable(members[image].name) for image in images))
            raise DatasetError(
                f"A sample in {printable(shard)} has several images: {names}. Choose one by its "
                f'extension, as in image="{min(images)}".'
            )
        return members[images.pop()] if images else None

    def _members(self, file: IO[bytes], shard: str) -> Iterator[tuple[str, _Member]]:
        found, suffix = Contents(), f".{self._integer}"
        for name, extent in archives.entries(file, shard, found):
            is_wanted = self._integer and name.lower().endswith(suffix)
            yield name, _Member(name, extent, _integer(file, extent) if is_wanted else NO_CLASS)
        refuse_unusable(shard, found)


def refuse_unusable(shard: str, found: Contents) -> None:
    """Raise DatasetError if a member of any sample cannot be read."""
    for name in filter(split_name, found.unusable):
        raise archives.unusable(shard, name, found.unusable[name])


def _integer(file: IO[bytes], extent: Extent) -> int:
    """Return an integer member's value. One that is not valid fails later, as a sample."""
    if max(extent.size, extent.stored_size) <= _MOST_INTEGER_BYTES:
        file.seek(extent.start)
        with suppress(ImageError):
            data = extract(extent, memoryview(file.read(extent.stop - extent.start)))
            return int(decode_member("cls", bytes(data)))
    return NO_CLASS


def _nothing_at(offset: int) -> Extent:
    return Extent(offset, offset, 0, 0, 0, 0)
