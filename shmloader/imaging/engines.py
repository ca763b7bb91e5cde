"""Detects which parts of the native engine are installed, and selects the engine in use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from PIL import features

from ..errors import OptionError
from ..options import one_of

try:
    from . import _kernels as kernels
except ImportError:
    HAS_KERNELS = avx2 = False
else:
    HAS_KERNELS, avx2 = True, kernels.has_avx2()

try:
    from . import _jpeg as jpeg
except ImportError:
    HAS_JPEG = False
else:
    # We promise the same pixels as Pillow, and a Pillow built on another libjpeg gives other ones.
    HAS_JPEG = HAS_KERNELS and bool(features.check_feature("libjpeg_turbo"))

__all__ = ["jpeg", "kernels"]  # other modules use the extensions through this module

# Whether the native kernels may be used, also by transforms that receive a PIL image.
native: ContextVar[bool] = ContextVar("native", default=HAS_KERNELS)


@contextmanager
def using(engine: str) -> Iterator[None]:
    """Select "native" or "pillow" within the block, for the current thread or task."""
    token = native.set(engine == "native")
    try:
        yield
    finally:
        native.reset(token)


def install_advice() -> str:
    """Return a sentence that says how to install the missing parts of the native engine."""
    if not features.check_feature("libjpeg_turbo"):
        return "Install a Pillow that is built on libjpeg-turbo, as the one on PyPI is."
    return (
        "Install a C compiler and the headers of libjpeg-turbo 2.1 or later (Debian: apt install "
        "build-essential python3-dev libjpeg-dev), then install shmloader again."
    )


def check(engine: str) -> None:
    """Raise OptionError if `engine` is unknown or not available."""
    one_of("engine", engine, ("auto", "native", "pillow"))
    if engine == "native" and not HAS_JPEG:
        missing = "its JPEG decoder is not available" if HAS_KERNELS else "it is not built"
        raise OptionError(f'engine="native" was asked for, but {missing}. {install_advice()}')
