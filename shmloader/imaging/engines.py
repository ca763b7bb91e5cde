"""Which parts of the native engine this installation has."""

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
    # A Pillow built on another libjpeg gives other pixels, and its pixels are the promise.
    HAS_JPEG = HAS_KERNELS and bool(features.check_feature("libjpeg_turbo"))

__all__ = ["jpeg", "kernels"]  # the imports that other modules reach through this one

# Whether steps that are handed a PIL image may use the kernels.
native: ContextVar[bool] = ContextVar("native", default=HAS_KERNELS)


@contextmanager
def using(engine: str) -> Iterator[None]:
    token = native.set(engine == "native")
    try:
        yield
    finally:
        native.reset(token)


def how_to_complete() -> str:
    if not features.check_feature("libjpeg_turbo"):
        return "Install a Pillow that is built on libjpeg-turbo, as the one on PyPI is."
    return (
        "Install a C compiler and the headers of libjpeg-turbo 2.1 or later (Debian: apt install "
        "build-essential python3-dev libjpeg-dev), then install shmloader again."
    )


def check(engine: str) -> None:
    one_of("engine", engine, ("auto", "native", "pillow"))
    if engine == "native" and not HAS_JPEG:
        missing = "its JPEG decoder is not available" if HAS_KERNELS else "it is not built"
        raise OptionError(f'engine="native" was asked for, but {missing}. {how_to_complete()}')
