"""Lists the samples of shards, and keeps each shard's listing in the cache."""

from __future__ import annotations

import itertools
import os
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import DatasetError, ImageError, printable, warn
from ...memory.cache import key_of
from ...memory.disk_cache import DiskCache
from ...memory.frozen import FrozenBuilder
from ...storage import archives
from ...storage.contents import Extent
from ...storage.filesystem import FileSystem, is_url
from ..file_tables import without_query
from ..index import PathTable
from ..listed import OnDamage, each_intact
from ..tree import image_suffixes
from .decoding import decode_member, is_integer
from .grouping import group, split_name
from .table import ShardMembers

NO_CLASS = -1  # the target of a sample whose integer label is missing or not valid

_RECORD_FORMAT = "shard listing 2"
_FIELDS = len(Extent._fields)
_URL_THREADS = 16
_MOST_INTEGER_BYTES = 1024
_ENOUGH_TO_JUDGE = 1000  # if a member is in none of the first samples, its name is a mistake
_DOTS = (
    "a key ends at the first dot of a file's name. Write the shard again with keys that have no "
    "dot. If such images are not wanted, pass the extension of the others as image=."
)


class _Member(NamedTuple):
    name: str
    extent: Extent
    number: int  # its value, if it is the integer label


class _Listing(NamedTuple):
    """The samples of one shard."""

    rows: NDArray[np.int64]  # the target, the name's length, and an Extent for each wanted member
    names: bytes  # of the images, each after a zero byte
    extensions: bytes  # all that the samples have, each after a zero byte

    def record(self) -> list[bytes]:
        counts = np.array([len(self.rows), len(self.names)], np.int64)
        return [counts.tobytes(), self.rows.tobytes(), self.names, self.extensions]

    @classmethod
    def from_record(cls, record: memoryview, columns: int) -> _Listing:
        count, name_bytes = np.frombuffer(record, np.int64, 2).tolist()
        rows = np.frombuffer(record, np.int64, count * columns, 16).reshape(count, columns)
        text = record[16 + rows.nbytes :]
        return cls(rows, bytes(text[:name_bytes]), bytes(text[name_bytes:]))


class _Joined:
    """The columns of all shards' listings. They grow, so that no listing has to be kept."""

    def __init__(self) -> None:
        self.count = 0
        self._columns = [FrozenBuilder() for _ in range(5)]
        self.paths, self.path_lengths, self.targets, self.images, self.labels = self._columns

    def close(self) -> None:
        for column in self._columns:
            column.close()

    def add(self, number: int, shard: str, listing: _Listing) -> None:
        rows, prefix = listing.rows, os.fsencode(without_query(shard) + "/")
        images = rows[:, 1 : 2 + _FIELDS].copy()
        images[:, 0] = number
        self.count += len(rows)
        self.paths.append(listing.names.replace(b"\0", prefix))
        self.path_lengths.append((rows[:, 1] + len(prefix)).tobytes())
        self.targets.append(rows[:, 0].tobytes())
        self.images.append(images.tobytes())
        self.labels.append(rows[:, 2 + _FIELDS :].tobytes())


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
        self._columns = 2 + _FIELDS * (1 + len(labels))
        self._choices = repr((sorted(self._any_image), image, labels))
        self._unused: dict[str, str] = {}  # by shard: an image that seems to be a lost sample

    def samples(
        self, shards: list[str], on_damage: OnDamage
    ) -> tuple[ShardMembers, NDArray[np.int64]]:
        """Return the table of samples, and the first integer label of each, or else zeros."""
        with closing(_Joined()) as joined:
            intact = self._join(shards, joined, on_damage)
            table = ShardMembers(
                self._filesystem,
                PathTable.from_encoded(
                    joined.paths.array(np.uint8), joined.path_lengths.array(np.int64)
                ),
                intact,
                joined.images.array(np.int64).reshape(joined.count, 1 + _FIELDS),
                joined.labels.array(np.int64).reshape(joined.count, len(self._labels), _FIELDS),
                (self._image, *self._labels),
            )
            return table, joined.targets.array(np.int64)

    def _join(self, shards: list[str], joined: _Joined, on_damage: OnDamage) -> list[str]:
        """Add the listing of each shard that is not damaged, and return those shards."""
        intact, extensions, pool = list[str](), set[bytes](), ThreadPoolExecutor(_URL_THREADS)
        try:
            # For local shards, threads would only wait for each other's GIL.
            each = pool.map if is_url(shards[0]) else map
            for shard, listing in each_intact(self._listing, shards, on_damage, each):
                is_judged = joined.count >= _ENOUGH_TO_JUDGE
                joined.add(len(intact), shard, listing)
                intact.append(shard)
                if not is_judged:
                    extensions.update(listing.extensions.split(b"\0")[1:])
                    if joined.count >= _ENOUGH_TO_JUDGE:
                        self._check(intact, extensions)
        finally:
            pool.shutdown(cancel_futures=True)
        self._check(intact, extensions)
        if self._unused:
            shard, name = min(self._unused.items())
            warn(f"In {printable(shard)}, images such as {name} are not loaded, because {_DOTS}")
        return intact

    def _check(self, shards: Sequence[str], extensions: set[bytes]) -> None:
        """Raise DatasetError unless each wanted member is in at least one sample."""
        found = set(map(os.fsdecode, extensions))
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
            return _Listing.from_record(record, self._columns)
        listing = self._scan(shard)
        if shard not in self._unused:  # a later run must warn too
            self._cache.put(key, listing.record())
        return listing

    def _scan(self, shard: str) -> _Listing:
        with archives.opened(self._filesystem, shard) as file:
            samples = group(self._members(file, shard), shard)
        rows, names = array("q"), [b""]
        counts = Counter(itertools.chain.from_iterable(members for _, members in samples))
        extensions = {"", *counts}
        if not self._image:
            self._look_for_dotted_keys(shard, [members for _, members in samples], counts)
        for _, members in samples:
            image, first = self._image_of(members, shard), next(iter(members.values()))
            if not image and self._is_stray(members):
                continue
            names.append(name := os.fsencode((image or first).name))
            integer = members.get(self._integer) if self._integer else None
            rows.extend(
                (integer.number if integer else NO_CLASS if self._integer else 0, len(name))
            )
            for member in (image, *map(members.get, self._labels)):
                rows.extend(member.extent if member else _nothing_at(first.extent.start))
        return _Listing(
            np.frombuffer(rows, np.int64).reshape(-1, self._columns),
            b"\0".join(names),
            os.fsencode("\0".join(itertools.islice(sorted(extensions, key=self._rank), 100))),
        )

    def _look_for_dotted_keys(
        self, shard: str, samples: list[dict[str, _Member]], counts: Counter[str]
    ) -> None:
        """Find images such as "a.1.jpg", which the first dot makes unused members of "a"."""
        unused = {
            extension: extension.rpartition(".")[0]
            for extension in counts.keys() - self._labels
            if "." in extension and extension.rpartition(".")[2] in self._any_image
        }
        has_images = not self._images.isdisjoint(counts)  # if not, `_check` says so
        for members in samples if unused and has_images else ():
            for extension in sorted(unused.keys() & members.keys()):
                name = printable(members[extension].name)
                if any(f"{unused[extension]}.{label}" in members for label in self._labels):
                    raise DatasetError(
                        f"In {printable(shard)}, {name} has a label of its own, but is no sample, "
                        f"because {_DOTS}"
                    )
                if counts[extension] < len(samples) and not self._images.isdisjoint(members):
                    self._unused.setdefault(shard, name)

    def _rank(self, extension: str) -> tuple[bool, bool]:
        """Sort the wanted extensions first, as names with dots may give thousands of others."""
        return bool(extension), extension not in self._images and extension not in self._labels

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
        def refuse(name: str, problem: str) -> None:
            if split_name(name):
                raise DatasetError(f"In {printable(shard)}, {printable(name)} {problem}")

        suffix = f".{self._integer}"
        for name, extent in archives.entries(file, shard, refuse):
            is_wanted = self._integer and name.lower().endswith(suffix)
            yield name, _Member(name, extent, _integer(file, extent) if is_wanted else NO_CLASS)


def _integer(file: IO[bytes], extent: Extent) -> int:
    """Return an integer member's value. One that is not valid fails later, as a sample."""
    if max(extent.size, extent.stored_size) <= _MOST_INTEGER_BYTES:
        file.seek(extent.start)
        with suppress(ImageError):
            data = archives.extract(extent, memoryview(file.read(extent.stop - extent.start)))
            return int(decode_member("cls", bytes(data)))
    return NO_CLASS


def _nothing_at(offset: int) -> Extent:
    return Extent(offset, offset, 0, 0, 0, 0)
