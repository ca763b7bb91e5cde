"""Lazy Pillow images: a user's own crops, flips and resizes are recorded, and run natively.

A Pillow image keeps its pixels in a C object, its core. A lazy image is an ordinary image with a
`Pending` in place of the core. Pillow's own Python code still checks the arguments and copies the
metadata, so only the work on the pixels is ours.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from types import FrameType
from typing import Any

import numpy as np
from PIL import Image

from ..diagnostics import decodes
from ..imaging import context, engines
from ..imaging.native import CORE
from ..imaging.pillow import pixels_of_core
from ..imaging.planned import PlannedImage
from ..imaging.sources import Encoded, Fill, Pixels, PixelSource

_replacing = threading.Lock()  # another thread may use the same image

# One sample may make thousands of parts, as when a stream fills its shuffle buffer.
_MOST_PARTS = 16
# What the user's code did, for the functions whose names do not say it.
_CALLS = {
    "__array_interface__": "numpy.array",
    "__getstate__": "pickle",
    "__getitem__": "pixel access",
    "__setitem__": "pixel access",
    "_get_core": "im",
    "__call__": "ToTensor",
    "to_tensor": "ToTensor",
}


class Pending:
    """A PlannedImage in place of a core. The attributes are those that Pillow reads directly."""

    __slots__ = ("__weakref__", "_core", "_palette", "_planned", "mode", "size")
    readonly = 0

    def __init__(self, given: PlannedImage | Pixels, mode: str, palette: Any = None) -> None:
        """`mode` is RGB, HSV, L or P. For P, `palette` is a small core with the image's palette.

        Nothing else may change the pixels. Those of a grey image may have 1 or 3 channels.
        """
        planned = given if isinstance(given, PlannedImage) else PlannedImage(PixelSource.of(given))
        self.mode, self.size, self._palette = mode, planned.size, palette
        self._planned: PlannedImage | None = planned  # None once there is a core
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
        return core if type(core) is Pending and core._planned else None

    @property
    def planned(self) -> PlannedImage:
        return self._planned or PlannedImage(PixelSource.of(pixels_of_core(self._core)))

    def to_image(self) -> Image.Image:
        return Image.Image()._new(self)  # type: ignore[arg-type]

    def derived(self, planned: PlannedImage, mode: str | None = None) -> Pending:
        """Return the Pending of a new image that is made from this one."""
        part = Pending(planned, mode or self.mode, self._palette)
        if (lazy := context.current().lazy) and not planned.is_whole:
            lazy.add_part(part)
        return part

    def settle(self) -> Pixels:
        """Run the plan, and keep its result as the source. It has the source's channels."""
        planned = self.planned
        source = planned.source
        assert isinstance(source, PixelSource)
        if isinstance(source, Encoded) and not source.held and planned.is_whole:
            decodes.note_full(_users_call())
        pixels = planned.pixels()
        if not (source.held and source.held.pixels is pixels):
            with _replacing:
                if self._planned is planned:
                    self._planned = PlannedImage(PixelSource.of(pixels))
        return pixels

    def pixels(self) -> Pixels:
        """Return a contiguous array with this mode's channels. It must not be changed."""
        pixels, channels = self.settle(), 1 if self.mode in ("L", "P") else 3
        if pixels.shape[2] == channels:
            return pixels
        if channels == 1:
            return np.ascontiguousarray(pixels[..., :1])
        out = np.empty((*pixels.shape[:2], 3), np.uint8)
        engines.kernels.merge(out, pixels, pixels, pixels, engines.simd)
        return out

    def colour(self) -> tuple[int, ...] | None:
        """Return the colour of all pixels, if the image is still as `Image.new` made it."""
        planned = self.planned
        if isinstance(planned.source, Fill) and planned.plan.resample is None:
            return planned.source.colour
        return None

    def core(self) -> Any:
        """Return a real core with these pixels. It then belongs to the image, and may change."""
        if self._core is None:
            core = self._make_core()
            with _replacing:
                if self._core is None:
                    self._core, self._planned = core, None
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


class LazyImages:
    """Makes the lazy images of one sample, and keeps track of those that are parts of others."""

    def __init__(self, *, has_many_crops: bool) -> None:
        self.has_many_crops = has_many_crops  # whether the latest JPEG was cropped several times
        self._parts: list[weakref.ref[Pending]] = []

    def image_of(self, rgb: PlannedImage | Pixels) -> Image.Image:
        return Pending(rgb, "RGB").to_image()

    def pixels_of(self, image: Image.Image) -> Pixels | None:
        """Return the pixels of a lazy image, or None for an ordinary one."""
        pending = Pending.of(image)
        return pending.pixels() if pending else None

    def add_part(self, part: Pending) -> None:
        self._parts.append(weakref.ref(part))
        self.settle(keep=_MOST_PARTS)

    def settle(self, keep: int = 0) -> None:
        """Compute the parts that are still alive, but for the newest `keep`, to free their sources.

        Otherwise each thumbnail that a dataset keeps would hold a whole decoded photo.
        """
        while len(self._parts) > keep:
            part = self._parts.pop(0)()
            if part and part._planned:
                part.settle()


def settle() -> None:
    """Call this after each sample of a batch that is loaded in one call."""
    if lazy := context.current().lazy:
        lazy.settle()


def pixels_of(image: Image.Image) -> Pixels:
    """Return the pixels of a loaded RGB or grey image. They must not be changed."""
    pending = Pending.of(image)
    return pending.pixels() if pending else pixels_of_core(image.im)


def is_pillows(image: object) -> bool:
    """Return False for anything but an image, and for a subclass that may expect a real core."""
    return type(image).__module__.startswith("PIL.") and isinstance(image, Image.Image)


def _users_call() -> str:
    """Return the name of the function through which the user's code entered Pillow or our hooks."""
    frame: FrameType | None = sys._getframe(1)
    names = {}
    while frame:
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("PIL.", __package__)):
            break
        names[module.partition(".")[0]] = frame.f_code.co_name
        frame = frame.f_back
    name: str = names.get("PIL") or names["shmloader"]
    return _CALLS.get(name, name)


def _renew_lock() -> None:
    """Another thread may have held it at the fork."""
    global _replacing
    _replacing = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
