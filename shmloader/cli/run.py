"""Run a script or a command with every PyTorch DataLoader on shmloader's pipeline."""

from __future__ import annotations

import argparse
import errno
import os
import shutil
import signal
import sys
from typing import NoReturn

from .. import environment
from ..cache.owner import CacheOwner
from ..errors import OptionError
from ..options import RENDERERS, Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [-h] [--no-exact] [--report] [--cache SIZE] [--cache-dir DIR] "
        "[--device DEVICE] [--render WHERE] "
        "(SCRIPT | COMMAND | -m MODULE) [ARGS ...]"
    )
    parser.allow_abbrev = False  # or the program's own flags could be ambiguous
    parser.add_argument(
        "--no-exact",
        action="store_true",
        help="seed the augmentation so that it does not depend on num_workers, unlike PyTorch's",
    )
    parser.add_argument(
        "--report",
        action="store_true",
        help="at exit, print the time spent waiting for data, what ran natively, and what to try",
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
    parser.add_argument(
        "--device",
        help="deliver the batches on this device, as in cuda; each rank then uses its own GPU",
    )
    parser.add_argument(
        "--render",
        metavar="WHERE",
        choices=RENDERERS,
        help="with --device: decode JPEGs on the cpu (the default), the gpu, or as needed (auto)",
    )
    parser.add_argument("-m", action="store_true", help="run a module, as python -m does")
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT ARGS",
        help="a script, a command such as torchrun, or a module, and its own arguments",
    )


def run(arguments: argparse.Namespace) -> NoReturn:
    """Replace this process with the program, so that its signals and exit status are its own."""
    program = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not program:
        raise OptionError("Name a script or a command to run, as in: shmloader run train.py")
    options = _cache_options(arguments) | _device_options(arguments)
    environment.enable({"exact": not arguments.no_exact} | options)
    if arguments.report:
        os.environ[environment.REPORT] = "1"
    if arguments.m:
        program = ["-m", *program]
    elif command := _command_named(program[0]):
        _execute(command, program)
    os.execv(sys.executable, [sys.executable, *_python_flags(), *program])


def _command_named(name: str) -> str | None:
    """Return the path of the command with this name, or None if Python is to run the name."""
    is_script = name == "-" or name.endswith((".py", ".pyc", ".pyz", ".zip"))
    if is_script or os.path.isfile(os.path.join(name, "__main__.py")):
        return None
    if os.sep in name:
        return None if not (path := shutil.which(name)) or _is_python_script(path) else path
    if os.path.isfile(name):
        return None
    if not (path := shutil.which(name)):
        raise OptionError(f"{name!r} is neither a file in this folder nor a command on the PATH")
    return path


def _is_python_script(path: str) -> bool:
    with open(path, "rb") as file:
        line = file.readline(256)
    return line.startswith(b"#!") and b"python" in line


def _execute(path: str, program: list[str]) -> None:
    """Become the command. It returns only for a text file with no #! line, which Python may run."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and that is inherited
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(path, program)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise OptionError(f"Cannot run {path}: {error.strerror}") from None


def _cache_options(arguments: argparse.Namespace) -> dict[str, object]:
    """Return the options for `install`. They are checked now, as the program would only warn."""
    size = int(arguments.cache) if (arguments.cache or "").isdecimal() else arguments.cache
    options = Options(cache=size, cache_dir=arguments.cache_dir)
    CacheOwner().open_shared(options)
    checked = {"cache": options.cache, "cache_dir": options.cache_dir}
    return {name: value for name, value in checked.items() if value is not None}


def _device_options(arguments: argparse.Namespace) -> dict[str, object]:
    if arguments.render and not arguments.device:
        raise OptionError("--render needs a device: add --device cuda")
    given = {"device": arguments.device, "render": arguments.render}
    return {name: value for name, value in given.items() if value}


def _python_flags() -> list[str]:
    """Return the flags in `python FLAGS -m shmloader`, such as the -u that torchrun adds."""
    *flags, launcher = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if launcher != "shmloader" or not flags:
        return []
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise OptionError("shmloader run does not work with Python's -E, -I or -S. Leave it out.")
    last = flags.pop().removesuffix("m")  # "-m" may be joined to other flags, as in "-um"
    return flags if last == "-" else [*flags, last]
