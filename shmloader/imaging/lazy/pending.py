"""The pixels of a lazy image while they are not computed yet: a source and a plan."""

from __future__ import annotations

import sys
import threading
import weakref
from contextvars import ContextVar
from types import FrameType
from typing import Any

import numpy as np
from PIL import Image

from ...diagnostics import decodes
from .. import engines, native
from ..encoded import Pixels
from ..plan import Plan
from .sources import Source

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
        """`mode` is RGB, L or P. For P, `palette` is a small core that has the image's palette."""
        self.mode, self.size, self._palette = mode, plan.size, palette
        self._recipe: tuple[Source, Plan] | None = source, plan  # one value, for other threads
        self._core: Any = None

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
        needed = plan.needed()
        if not source.is_decoded and plan == source.whole:
            decodes.note_full(_users_call())
        pixels, box = source.region(needed)
        if plan != source.whole or not pixels.flags.c_contiguous:
            pixels = native.render(pixels, box[:2], plan)
            with replacing_core:
                if self._recipe is recipe:
                    self._recipe = Source(pixels), Plan.whole(*self.size)
        return pixels

    def pixels(self) -> Pixels:
        """Return a contiguous array with this mode's channels. It must not be changed."""
        pixels, channels = self.settle(), 3 if self.mode == "RGB" else 1
        if pixels.shape[2] == channels:
            return pixels
        return np.dstack([pixels[..., 0]] * channels)  # the source is grey, in either form

    def core(self) -> Any:
        """Return a real core with these pixels. It then belongs to the image, and may change."""
        if self._core is None:
            image = Image.new(self.mode, self.size, None)
            if self._palette is not None:
                image.im = self._palette.crop((0, 0, *self.size))
            image.frombytes(self.pixels().data)
            with replacing_core:
                if self._core is None:
                    self._core, self._recipe = image.im, None
        return self._core


def image_of(pixels: Pixels) -> Image.Image:
    """Return a lazy image of RGB pixels that nothing else will change."""
    return Pending(Source(pixels), Plan.whole(pixels.shape[1], pixels.shape[0]), "RGB").to_image()


def pixels_of_core(core: Any) -> Pixels:
    """Return a copy of the pixels of a real core in mode RGB, L or P."""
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
