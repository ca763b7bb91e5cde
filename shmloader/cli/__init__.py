"""The `shmloader` command."""

from __future__ import annotations

import argparse
import signal
import sys
import warnings
from typing import NoReturn

from .. import __version__
from ..errors import ShmLoaderError, hide_secrets
from . import cache, check, doctor, pack, preview, run

# The docstring of each module is its --help text.
_COMMANDS = {
    "run": run,
    "check": check,
    "preview": preview,
    "pack": pack,
    "cache": cache,
    "doctor": doctor,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(hide_secrets(message))  # it repeats the arguments that it does not know


def main() -> int:
    """Run the command in `sys.argv`, and return its exit status."""
    parser = _Parser(prog="shmloader", description="Faster loading, and tools for image datasets.")
    parser.add_argument("--version", action="version", version=f"shmloader {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args()
    warnings.formatwarning = lambda message, *_, **__: f"shmloader: {message}\n"
    try:
        return int(arguments.run(arguments))
    except BrokenPipeError:  # as in `shmloader check DATA | head`
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.raise_signal(signal.SIGPIPE)
        raise
    except (ShmLoaderError, OSError) as error:
        print(f"shmloader: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
