"""Convert a folder, an archive, shards or a table into one uncompressed zip, in shuffled order."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from tqdm import tqdm

from ..datasets.images import ImageFolder
from ..datasets.series import warn_unless_one_series
from ..datasets.tables.dataset import ImageTable, column_names
from ..datasets.tree import is_visible_path
from ..errors import DatasetError, OptionError, printable, warn
from ..storage import zips
from ..storage.pack_writer import PackWriter
from .packing import gather_dataset, gather_files, gather_shards, sample_key
from .sources import Shards, add_key_arguments, kind_of, open_dataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a folder, an archive, shards or a table")
    parser.add_argument("out", metavar="OUT.zip")
    parser.add_argument("--force", action="store_true", help="replace OUT.zip if it exists")
    add_key_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    source, out = map(os.path.expanduser, (arguments.source, arguments.out))
    kind = kind_of(source)
    if kind is not ImageTable and (arguments.label_key or arguments.image_key):
        raise OptionError(
            "pack keeps all files, so it takes --label-key and --image-key only for a table"
        )
    if kind is ImageFolder and not os.path.isdir(source) and not os.path.isfile(source):
        raise DatasetError(f"{printable(source)} is not a local folder or regular file")
    _check(source, out, force=arguments.force)
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the unfinished file is removed
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    scratch = os.path.dirname(os.path.abspath(out))
    with PackWriter(scratch, str if kind is ImageFolder else sample_key) as writer:
        folders, comment, labels = set[str](), b"", tuple[str, ...]()
        if kind is ImageFolder:
            found = gather_files(source, writer, out)
            folders, comment = found.folders - {""}, zips.UNWRAPPED if found.is_unwrapped else b""
        elif isinstance(kind, Shards):
            if os.path.isdir(source):
                warn_unless_one_series(source, kind.locations)
            gather_shards(source, kind.locations, writer, out)
            labels = kind.labels
        else:
            table = open_dataset(source, labels=arguments.label_key, image=arguments.image_key)
            assert isinstance(table, ImageTable)
            labels = gather_dataset(table, writer)
            _warn_of_other_columns(source, table)
        total = sum(entry.size for entry in writer.files.values())
        with (
            _atomically(out, force=arguments.force) as file,
            tqdm(
                desc="Writing", total=total, unit="B", unit_scale=True, leave=False, mininterval=0.5
            ) as progress,
        ):
            writer.write(file, filter(is_visible_path, folders), comment, progress.update)
    print(f"Packed {len(writer.files)} files, {total / 1e6:.1f} MB, into {printable(out)}")
    if labels:
        label = labels[0] if len(labels) == 1 else labels
        print(f"Load it with ImageShards({printable(out)!r}, label={label!r})")
    return 0


def _warn_of_other_columns(source: str, table: ImageTable) -> None:
    packed = table._columns[0], *table._label_columns
    if others := [name for name in column_names(source) if name not in packed]:
        warn(
            f"The pack does not have the columns {', '.join(map(repr, others))}. To make one of "
            "them its label, pass --label-key."
        )


def _check(source: str, out: str, *, force: bool) -> None:
    if not out.lower().endswith(".zip") or os.path.isdir(out):
        raise OptionError(f"The output must be a file whose name ends in .zip: {printable(out)}")
    if not os.path.isdir(folder := os.path.dirname(os.path.abspath(out))):
        raise OptionError(f"There is no folder {printable(folder)} for the output")
    if os.path.exists(out) and os.path.exists(source) and os.path.samefile(source, out):
        raise OptionError("The output must not be the source")
    _refuse_to_replace(out, force=force)


def _refuse_to_replace(out: str, *, force: bool) -> None:
    if os.path.lexists(out) and not force:
        raise OptionError(f"{printable(out)} exists. Pass --force to replace it.")


@contextmanager
def _atomically(out: str, *, force: bool) -> Iterator[IO[bytes]]:
    """Yield a temporary file, and rename it to `out` only if the block succeeds."""
    unfinished = os.path.join(os.path.dirname(out), f".shmloader-{os.urandom(8).hex()}.partial")
    try:
        with open(unfinished, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _refuse_to_replace(out, force=force)  # it may have appeared in the meantime
        os.replace(unfinished, out)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(unfinished)
