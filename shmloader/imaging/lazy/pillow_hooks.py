"""The hooks in Pillow's classes. In a thread that loads no sample, each calls the original."""

from __future__ import annotations

from typing import Any

import PIL
from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin

from ...diagnostics import decodes
from .. import engines, native
from . import files
from .operations import Recorder, image_of_bytes
from .patches import Function, Patch, is_from
from .pending import CORE, Pending, is_enabled, parts

_RECORDED = ("convert", "copy", "crop", "resize", "transpose")
# The hooks skip these methods, or rely on what they do.
_RELIED_ON = {
    Image.Image: (*_RECORDED, "load", "tobytes", "frombytes", "_crop", "_new"),
    ImageFile.ImageFile: ("load", "load_prepare"),
    JpegImagePlugin.JpegImageFile: ("load", "load_read", "load_prepare"),
    PngImagePlugin.PngImageFile: ("load", "load_read", "load_prepare", "load_end"),
}


def why_unfit() -> str | None:
    """Return why the hooks do not fit this Pillow, or None if they do."""
    if not (10, 0) <= native.PILLOW < (14, 0) or PIL.__version__.count(".") > 2:  # or Pillow-SIMD
        return f"the hooks are not made for Pillow {PIL.__version__}"
    for kind, names in _RELIED_ON.items():
        for name in names:
            if not is_from(getattr(kind, name, None), "PIL"):
                return f"Pillow's {kind.__name__}.{name} has been replaced"
    return None


def install() -> list[Patch]:
    if not engines.HAS_KERNELS:
        return [Patch(ImageFile.ImageFile, "load", _count_file)]
    if not isinstance(vars(Image.Image).get("im"), _CoreProperty):
        Image.Image.im = _CoreProperty(_get_core, _set_core)  # type: ignore[method-assign,assignment]
    return [
        Patch(ImageFile.ImageFile, "load", _load_file),
        Patch(Image, "frombytes", _frombytes),
        Patch(Image.Image, "load", _load),
        Patch(Image.Image, "tobytes", _tobytes),
        *(Patch(Image.Image, name, _recorded) for name in _RECORDED),
    ]


class _CoreProperty(property):
    """`Image.im`, through which all else reaches the pixels. It stays, as lazy images may too."""


_stock_core = vars(Image.Image).get("im")


def _get_core(image: Image.Image) -> Any:
    core = vars(image).get(CORE)
    if type(core) is Pending:
        core = vars(image)[CORE] = core.core()
    return _stock_core.fget(image) if _stock_core else core


def _set_core(image: Image.Image, core: Any) -> None:
    vars(image)[CORE] = core


class _PixelAccess:
    """What `load` returns. Most callers drop it, so it computes the pixels only when it is used."""

    __slots__ = ("_access", "_pending")

    def __init__(self, pending: Pending) -> None:
        self._pending = pending
        self._access: Any = None

    def __getitem__(self, xy: Any) -> Any:
        return (self._access or self._open())[xy]

    def __setitem__(self, xy: Any, colour: Any) -> None:
        (self._access or self._open())[xy] = colour

    def _open(self) -> Any:
        self._access = self._pending.core().pixel_access(0)
        return self._access


def _load_file(original: Function) -> Function:
    def load(self: Any) -> Any:
        if self.tile and is_enabled():
            if not files.load(self):
                access = original(self)
                decodes.note_pillow()
                return access
            decodes.note_native()
        return original(self)

    return load


def _count_file(original: Function) -> Function:
    """With no native engine, only count the files. The loader warns if there are any."""

    def load(self: Any) -> Any:
        if self.tile and parts.get() is not None:
            decodes.note_pillow()
        return original(self)

    return load


def _load(original: Function) -> Function:
    def load(self: Any) -> Any:
        pending = Pending.of(self)
        if pending and not (self.palette and self.palette.dirty) and not self.readonly:
            return _PixelAccess(pending)
        return original(self)

    return load


def _frombytes(original: Function) -> Function:
    def frombytes(*arguments: Any, **keywords: Any) -> Any:
        # These are the arguments that `fromarray` gives it for an RGB array.
        if len(arguments) == 5 and not keywords and is_enabled():
            mode, size, data, decoder, layout = arguments
            if (mode, decoder, layout) == ("RGB", "raw", ("RGB", 0, 1)):
                return image_of_bytes(size, data) or original(*arguments)
        return original(*arguments, **keywords)

    return frombytes


def _tobytes(original: Function) -> Function:
    def tobytes(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if not arguments and not keywords and _is_pillows(self):
            self.load()
            if pending := Pending.of(self):
                return pending.pixels().tobytes()
        return original(self, *arguments, **keywords)

    return tobytes


def _recorded(original: Function) -> Function:
    is_resize = original.__name__ == "resize"

    def recorded(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if is_enabled() and _is_pillows(self):
            core = vars(self).get(CORE)
            if is_resize or core is None or type(core) is Pending:
                self = Recorder(self)
        return original(self, *arguments, **keywords)

    return recorded


def _is_pillows(image: object) -> bool:
    """Return False for a user's subclass, whose own methods may expect a real core."""
    return type(image).__module__.startswith("PIL.")
