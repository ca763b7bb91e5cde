"""Show what a cache_dir holds, or empty it."""

from __future__ import annotations

import argparse
import os
import shutil
import time

from ..cache import disk
from ..errors import OptionError, printable
from ..options import folder_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="the folder that was given as cache_dir")
    parser.add_argument(
        "--clear", action="store_true", help="remove your cache, and leave all other files in DIR"
    )


def run(arguments: argparse.Namespace) -> int:
    directory = folder_path("DIR", arguments.directory)
    if not os.path.isdir(directory):
        raise OptionError(f"{printable(directory)} is not a folder")
    count, size, last_use = 0, 0, 0.0
    for used_at, length, _ in disk.records(directory):
        count, size, last_use = count + 1, size + length, max(last_use, used_at)
    contents = f"{count:,} records in {size / 1e6:,.1f} MB"
    if arguments.clear:
        _remove(disk.own_folder(directory))
        print(f"Removed {contents} from {printable(directory)}.")
    elif count:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(last_use))
        print(f"{printable(directory)} holds {contents}. It was last used on {when}.")
    else:
        print(f"{printable(directory)} holds no records of yours.")
    return 0


def _remove(folder: str) -> None:
    """A loader that is running may add files meanwhile, so what remains is no error then."""
    if os.path.lexists(folder) and not os.access(folder, os.W_OK):
        raise OptionError(f"You have no permission to change {printable(folder)}")
    shutil.rmtree(folder, ignore_errors=True)
