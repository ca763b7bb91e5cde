"""The pixels of a lazy image while they are not computed yet: a source and a plan."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any

import numpy as np
from PIL import Image

from ...diagnostics import decodes
from .. import engines, native
from ..encoded import Pixels
from ..plan import Plan
from .sources import Fill, Source

# The key of the core in an image's `__dict__`. Since Pillow 11, `im` is a property.
CORE = "_im" if native.PILLOW >= (11, 0) else "im"

# While a sample is being loaded: the parts of images that were made for it. Otherwise None.
parts: ContextVar[list[weakref.ref[Pending]] | None] = ContextVar("parts", default=None)

replacing_core = threading.Lock()

# One sample may make thousands of parts, as when a stream fills its shuffle buffer.
_MOST_PARTS = 16
# What the user's code did, for the functions whose names do not say it.
_CALLS = {
    "__array_interface__": "numpy.array",
    "__getstate__": "pickle",
    "__getitem__": "pixel access",
    "__setitem__": "pixel access",
    "_get_core": "im",
    "fused": "ToTensor",
    "to_tensor": "ToTensor",
}


def is_enabled() -> bool:
    """Return whether this thread may make lazy images."""
    return parts.get() is not None and engines.native.get()


@contextmanager
def suspended() -> Iterator[None]:
    """Within this block, Pillow does all its own work, and none of it is counted."""
    token = parts.set(None)
    try:
        yield
    finally:
        parts.reset(token)


def settle(keep: int = 0) -> None:
    """Compute the parts of images that have outlived their sample, so that they free their sources.

    Otherwise each thumbnail that a dataset keeps would hold a whole decoded photo. The newest
    `keep` parts stay lazy.
    """
    made = parts.get()
    while made and len(made) > keep:
        if (part := made.pop(0)()) and part._recipe:
            part.settle()


class Pending:
    """Stands in for a core, in one image. The attributes are those that Pillow reads directly."""

    __slots__ = ("__weakref__", "_core", "_palette", "_recipe", "mode", "size")
    readonly = 0

    def __init__(self, source: Source, plan: Plan, mode: str, palette: Any = None) -> None:
        """`mode` is RGB, HSV, L or P. For P, `palette` is a small core with the image's palette."""
        self.mode, self.size, self._palette = mode, plan.size, palette
        self._recipe: tuple[Source, Plan] | None = source, plan  # one value, for other threads
        self._core: Any = None

    def __getattr__(self, name: str) -> Any:
        """Pillow's code may go on with a core that it got, as when it converts in two steps."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.core(), name)

    @classmethod
    def of(cls, image: Image.Image) -> Pending | None:
        """Return the image's Pending, or None if it has a core of its own."""
        core = vars(image).get(CORE)
        return core if type(core) is Pending and core._recipe else None

    def to_image(self) -> Image.Image:
        return Image.Image()._new(self)  # type: ignore[arg-type]

    def recipe(self) -> tuple[Source, Plan]:
        return self._recipe or (Source(pixels_of_core(self._core)), Plan.whole(*self.size))

    def derived(self, source: Source, plan: Plan, mode: str | None = None) -> Pending:
        """Return the Pending of a new image that is made from this one."""
        part = Pending(source, plan, mode or self.mode, self._palette)
        if (made := parts.get()) is not None and plan != source.whole:
            made.append(weakref.ref(part))
            if len(made) > _MOST_PARTS:
                settle(keep=_MOST_PARTS)
        return part

    def settle(self) -> Pixels:
        """Run the plan, and keep its result as the source. It may have 1 or 3 channels."""
        source, plan = recipe = self.recipe()
        is_whole = plan == source.whole
        if is_whole and not source.is_decoded:
            decodes.note_full(_users_call())
        pixels, box = source.region((0, 0, *self.size) if is_whole else plan.needed())
        if not is_whole or not pixels.flags.c_contiguous:
            pixels = native.render(pixels, box[:2], plan)
            with replacing_core:
                if self._recipe is recipe:
                    self._recipe = Source(pixels), Plan.whole(*self.size)
        return pixels

    def pixels(self) -> Pixels:
        """Return a contiguous array with this mode's channels. It must not be changed."""
        pixels, channels = self.settle(), 1 if self.mode in ("L", "P") else 3
        if pixels.shape[2] == channels:
            return pixels
        if channels == 1:  # the source is grey, in either form
            return np.ascontiguousarray(pixels[..., :1])
        out = np.empty((*pixels.shape[:2], 3), np.uint8)
        engines.kernels.merge(out, pixels, pixels, pixels, engines.simd)
        return out

    def colour(self) -> tuple[int, ...] | None:
        """Return the colour of all pixels, if the image is still as `Image.new` made it."""
        source, plan = self.recipe()
        return source.colour if isinstance(source, Fill) and plan.resample is None else None

    def core(self) -> Any:
        """Return a real core with these pixels. It then belongs to the image, and may change."""
        if self._core is None:
            core = self._make_core()
            with replacing_core:
                if self._core is None:
                    self._core, self._recipe = core, None
        return self._core

    def _make_core(self) -> Any:
        if colour := self.colour():
            ink = colour[0] if self.mode == "L" else colour
            return Image.core.fill(self.mode, self.size, ink)  # type: ignore[attr-defined]
        # Not `Image.new`, which a user may have replaced.
        image = Image.Image()._new(Image.core.new(self.mode, self.size))  # type: ignore[attr-defined]
        if self._palette is not None:
            image.im = self._palette.crop((0, 0, *self.size))
        image.frombytes(self.pixels().data)
        return image.im


def pending_of(pixels: Pixels, mode: str) -> Pending:
    """Return a Pending for pixels that nothing else will change."""
    source = Source(pixels)
    return Pending(source, source.whole, mode)


def image_of(pixels: Pixels) -> Image.Image:
    """Return a lazy image of RGB or grey pixels that nothing else will change."""
    return pending_of(pixels, "RGB" if pixels.shape[2] == 3 else "L").to_image()


def pixels_of_core(core: Any) -> Pixels:
    """Return a copy of the pixels of a real core with 1 or 3 bytes in a pixel."""
    width, height = core.size
    return np.frombuffer(Image.Image()._new(core).tobytes(), np.uint8).reshape(height, width, -1)


def _users_call() -> str:
    """Return the name of the function through which the user's code entered Pillow or our hooks."""
    frame: FrameType | None = sys._getframe(1)
    names = {}
    while frame and (module := frame.f_globals.get("__name__", "")).startswith(
        ("PIL.", __package__)
    ):
        names[module[:3]] = frame.f_code.co_name
        frame = frame.f_back
    name: str = names.get("PIL") or names["shm"]
    return _CALLS.get(name, name)
