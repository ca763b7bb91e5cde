"""Run a Python program with every PyTorch DataLoader on shmloader's pipeline."""

from __future__ import annotations

import argparse
import os
import sys
from typing import NoReturn

from .. import startup
from ..epoch.cache_owner import CacheOwner
from ..errors import OptionError
from ..options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [-h] [--no-exact] [--report] [--cache SIZE] [--cache-dir DIR] "
        "(SCRIPT | -m MODULE) [ARGS ...]"
    )
    parser.allow_abbrev = False  # or the program's own flags could be ambiguous
    parser.add_argument(
        "--no-exact",
        action="store_true",
        help="seed the augmentation so that it does not depend on num_workers, unlike PyTorch's",
    )
    parser.add_argument(
        "--report", action="store_true", help="at exit, print how much of each loader was native"
    )
    parser.add_argument(
        "--cache",
        metavar="SIZE",
        help="keep decoded images for later epochs, in this much memory for each loader, as in 8GB",
    )
    parser.add_argument(
        "--cache-dir",
        metavar="DIR",
        help="keep them in this folder, for all ranks and later runs; --cache then limits its size",
    )
    parser.add_argument("-m", action="store_true", help="run a module, as python -m does")
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT ARGS",
        help="the script or module, and its own arguments",
    )


def run(arguments: argparse.Namespace) -> NoReturn:
    """Replace this process with the program, so that its signals and exit status are its own."""
    if not arguments.program:
        raise OptionError("Name a script or a module to run, as in: shmloader run train.py")
    startup.enable({"exact": not arguments.no_exact} | _cache_options(arguments))
    if arguments.report:
        os.environ[startup.REPORT] = "1"
    program = ["-m", *arguments.program] if arguments.m else arguments.program
    os.execv(sys.executable, [sys.executable, *_python_flags(), *program])


def _cache_options(arguments: argparse.Namespace) -> dict[str, object]:
    """Return the options for `install`. They are checked now, as the program would only warn."""
    size = int(arguments.cache) if (arguments.cache or "").isdecimal() else arguments.cache
    options = Options(1, False, False, 0, "raise", 0, cache=size, cache_dir=arguments.cache_dir)
    CacheOwner().open_shared(options)
    checked = {"cache": options.cache, "cache_dir": options.cache_dir}
    return {name: value for name, value in checked.items() if value is not None}


def _python_flags() -> list[str]:
    """Return the flags in `python FLAGS -m shmloader`, such as the -u that torchrun adds."""
    *flags, launcher = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if launcher != "shmloader" or not flags:
        return []
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise OptionError("shmloader run does not work with Python's -E, -I or -S. Leave it out.")
    last = flags.pop().removesuffix("m")  # "-m" may be joined to other flags, as in "-um"
    return flags if last == "-" else [*flags, last]
