"""What the pixel code must know about the sample that the current thread or task is loading."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from PIL import Image

from . import engines
from .sources import Pixels


class Lazy(Protocol):
    """The lazy images of one sample. `hooks/pending.py` implements and describes it."""

    has_many_crops: bool

    def image_of(self, rgb: Any) -> Image.Image: ...
    def pixels_of(self, image: Image.Image) -> Pixels | None: ...
    def add_part(self, part: Any) -> None: ...
    def settle(self, keep: int = 0) -> None: ...


class Context(NamedTuple):
    """The defaults hold outside a loader, where no hook acts."""

    is_native: bool = engines.HAS_KERNELS  # whether the kernels may be used
    lazy: Lazy | None = None  # the sample's lazy images, if it may have any
    cache: Any = None  # a PixelCache or None, for the files that a user's code decodes
    # Takes a shape and a dtype, and returns an empty tensor. The drop-in sets it to fill its slot.
    allocate: Callable[[tuple[int, ...], Any], Any] | None = None
    # Takes an RGB image and a `tensors.Table`, and returns a tensor that a GPU may compute later.
    defer: Callable[[Any, Any], Any] | None = None


_DEFAULT = Context()
variable: ContextVar[Context] = ContextVar("context", default=_DEFAULT)
current = variable.get


@contextmanager
def changed(**fields: Any) -> Iterator[None]:
    """Give the context other values within the block."""
    token = variable.set(current()._replace(**fields))
    try:
        yield
    finally:
        variable.reset(token)


def lazy_images() -> Lazy | None:
    """Return the sample's lazy images, or None if this thread must not make any."""
    context = current()
    return context.lazy if context.is_native else None


def using(engine: str) -> AbstractContextManager[None]:
    """Select "native" or "pillow" within the block."""
    is_native = engine == "native"
    return nullcontext() if current().is_native == is_native else changed(is_native=is_native)
