"""Detects which parts of the native engine are installed, and selects the engine in use."""

from __future__ import annotations

import functools
from pathlib import Path

from PIL import features

from ..errors import OptionError, warn
from ..options import one_of

PACKAGE = Path(__file__).parents[1]
_import_errors: list[ImportError] = []

try:
    from . import _kernels as kernels
except ImportError as error:
    _import_errors.append(error)
    HAS_KERNELS, simd = False, 0
else:
    HAS_KERNELS, simd = True, kernels.best_simd()

try:
    from . import _jpeg as jpeg
except ImportError as error:
    _import_errors.append(error)
    HAS_JPEG = False
else:
    # We promise the same pixels as Pillow, and a Pillow built on another libjpeg gives other ones.
    HAS_JPEG = HAS_KERNELS and bool(features.check_feature("libjpeg_turbo"))

__all__ = ["jpeg", "kernels"]  # other modules use the extensions through this module


def install_advice() -> str:
    """Return sentences that say why a part of the native engine is missing, and how to get it."""
    if HAS_KERNELS and not features.check_feature("libjpeg_turbo"):
        return "Install a Pillow that is built on libjpeg-turbo, as the one on PyPI is."
    needs = (
        "The build needs a C compiler and the headers of libjpeg-turbo 2.1 or later (Debian: apt "
        "install build-essential python3-dev libjpeg-dev; macOS: brew install jpeg-turbo)."
    )
    # For an extension that does not exist, the error has the name of this package.
    broken = [error for error in _import_errors if error.name != __package__]
    cause = f"Its compiled code does not load ({broken[0]})." if broken else None
    if (PACKAGE.parent / "setup.py").is_file():
        return (
            f"Python imported shmloader from the source folder {PACKAGE.parent}, not from an "
            f"installed copy. {cause or 'That part is not built there.'} To build it, run "
            f"`pip install -e .` in that folder. {needs}"
        )
    return (
        f"{cause or 'That part did not compile when shmloader was installed.'} {needs} Install "
        "those, and then shmloader again with `pip install --force-reinstall --no-cache-dir`."
    )


def _missing() -> str:
    return "its JPEG decoder is not available" if HAS_KERNELS else "it is not built"


@functools.cache
def warn_if_missing() -> None:
    """Warn, once in a process, if Pillow has to do work that the native engine would do."""
    if not HAS_JPEG:
        warn(
            f"Pillow is used in place of shmloader's faster native engine, because {_missing()}. "
            f"{install_advice()}"
        )


def choose(engine: str) -> str:
    """Return "native" or "pillow" for the `engine` option. Raises OptionError if it is invalid."""
    one_of("engine", engine, ("auto", "native", "pillow"))
    if engine == "pillow":
        return engine
    if engine == "native" and not HAS_JPEG:
        raise OptionError(f'engine="native" was asked for, but {_missing()}. {install_advice()}')
    warn_if_missing()
    return "native" if HAS_KERNELS else "pillow"
