"""The hooks in Pillow's classes. In a thread that loads no sample, each calls the original."""

from __future__ import annotations

import gc
import inspect
from typing import Any

import PIL
from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin

from ..diagnostics import decodes, timing
from ..imaging import context, engines, native
from ..imaging.context import lazy_images
from ..imaging.native import CORE
from . import cores, pillow_files
from .cores import RecordingCore
from .patches import Function, Library, Patch, is_from
from .pending import Pending, is_pillows

# These methods are given a Recorder if the image is lazy. The second group gains on any image.
_FOR_LAZY = ("copy", "crop", "transpose", "point", "histogram", "split")
_FOR_ANY = ("resize", "convert", "filter")
_RECORDED = (*_FOR_LAZY, *_FOR_ANY)
_TRANSFORMER = "_Image__transformer"
_STOCK_FILTERS = ("BuiltinFilter.filter", "GaussianBlur.filter")
_PLAIN = (Image.Image, JpegImagePlugin.JpegImageFile, PngImagePlugin.PngImageFile)
# The hooks skip these methods, or rely on what they do.
_RELIED_ON = {
    Image.Image: (*_RECORDED, _TRANSFORMER, "load", "tobytes", "frombytes", "_crop", "_new"),
    ImageFile.ImageFile: ("load", "load_prepare"),
    JpegImagePlugin.JpegImageFile: ("load", "load_read", "load_prepare"),
    PngImagePlugin.PngImageFile: ("load", "load_read", "load_prepare", "load_end"),
}


def why_unfit() -> str | None:
    """Return why the hooks do not fit this Pillow, or None if they do."""
    if not (10, 0) <= native.PILLOW < (14, 0) or PIL.__version__.count(".") > 2:  # or Pillow-SIMD
        return f"the hooks are not made for Pillow {PIL.__version__}"
    return why_replaced()


def why_replaced() -> str | None:
    """Return words for a method of Pillow's that the program has replaced, or None."""
    for kind, names in _RELIED_ON.items():
        for name in names:
            if not is_from(getattr(kind, name, None), "PIL"):
                return f"Pillow's {kind.__name__}.{name} has been replaced"
    return None


def _make_patches() -> list[Patch]:
    if not engines.HAS_KERNELS:  # only cache and count the files; the loader warns if there are any
        return [Patch.of(ImageFile.ImageFile, "load", _load_file)]
    # These hooks skip the original, so one that a user has replaced gets no hook.
    functions = {"frombytes": _frombytes, "new": _new, "blend": _blend, "merge": _merge}
    stock = [name for name in functions if is_from(getattr(Image, name), "PIL")]
    return [
        Patch.of(ImageFile.ImageFile, "load", _load_file),
        *(Patch.of(Image, name, functions[name]) for name in stock),
        Patch.of(Image.Image, _TRANSFORMER, _transformer),
        Patch.of(Image.Image, "load", _load),
        Patch.of(Image.Image, "tobytes", _tobytes),
        *(Patch.of(Image.Image, name, _recorded) for name in _RECORDED),
    ]


class _CoreProperty(property):
    """`Image.im`, through which all else reaches the pixels. It stays, as lazy images may too."""


def _add_core_property() -> None:
    if engines.HAS_KERNELS and not isinstance(vars(Image.Image).get("im"), _CoreProperty):
        Image.Image.im = _CoreProperty(_get_core, _set_core)  # type: ignore[method-assign,assignment]


def remove_core_property() -> None:
    """Compute every lazy image that is left, so that `Image.im` can be Pillow's own again."""
    is_ours = isinstance(vars(Image.Image).get("im"), _CoreProperty)
    if not is_ours or gc.get_freeze_count():  # frozen objects cannot be listed
        return
    for value in gc.get_objects():
        if issubclass(type(value), Image.Image) and type(vars(value).get(CORE)) is Pending:
            _get_core(value)
    if _stock_core:
        Image.Image.im = _stock_core  # type: ignore[method-assign]
    else:
        del Image.Image.im


_own = object.__getattribute__
_stock_core = vars(Image.Image).get("im")


def _get_core(image: Image.Image) -> Any:
    core = vars(image).get(CORE)
    if type(core) is Pending:
        core = vars(image)[CORE] = core.core()
    return _stock_core.fget(image) if _stock_core else core


def _set_core(image: Image.Image, core: Any) -> None:
    vars(image)[CORE] = core


class Recorder:
    """Pillow's methods are given this as `self`. It is the image, but for its core."""

    def __init__(self, image: Image.Image) -> None:
        _own(self, "__dict__")["core"] = RecordingCore(image)

    def __getattribute__(self, name: str) -> Any:  # `__getattr__` would cost an exception each time
        core = _own(self, "core")
        return core if name == "im" else getattr(core._image, name)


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
    @timing.timed(timing.DECODING)
    def load_pixels(self: Any) -> Any:
        if lazy_images() and pillow_files.load_natively(self):
            decodes.note_native()
            return original(self)
        access = pillow_files.load_through_cache(self, original)
        if lazy_images() or (context.current().lazy and not engines.HAS_KERNELS):
            decodes.note_pillow()
        return access

    def load(self: Any) -> Any:
        if not self.tile:
            return original(self)
        if context.current().lazy:
            timing.note_file(self.format, self.size)
        return load_pixels(self)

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
        # These are the arguments that `fromarray` gives for RGB. The original calls `new`.
        if len(arguments) == 5 and not keywords and lazy_images():
            mode, size, data, decoder, layout = arguments
            if (mode, decoder, layout) == ("RGB", "raw", ("RGB", 0, 1)):
                image = cores.image_of_bytes(size, data)
                if image and is_from(Image.new, "PIL"):
                    return image
        return original(*arguments, **keywords)

    return frombytes


def _tobytes(original: Function) -> Function:
    def tobytes(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if not arguments and not keywords and is_pillows(self):
            self.load()
            if pending := Pending.of(self):
                return pending.pixels().tobytes()
        return original(self, *arguments, **keywords)

    return tobytes


def _recorded(original: Function) -> Function:
    name = original.__name__
    is_for_any, may_call_user = name in _FOR_ANY, name in ("point", "filter")

    def recorded(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if lazy_images() and is_pillows(self):
            core = vars(self).get(CORE)
            gains = is_for_any or core is None or type(core) is Pending
            if gains and (not may_call_user or _is_stock_argument(name, *arguments, **keywords)):
                self = Recorder(self)
        return original(self, *arguments, **keywords)

    return recorded


def _is_stock_argument(name: str, given: Any = None, /, *_: Any, **keywords: Any) -> bool:
    """Return False if `point` or `filter` would pass the image or its core to a user's code."""
    if name == "point":
        table = keywords.get("lut", given)
        return type(table) in (list, tuple) or inspect.isfunction(table)
    method = getattr(keywords.get("filter", given), "filter", None)
    method = getattr(method, "__func__", method)
    return is_from(method, "PIL") and method.__qualname__ in _STOCK_FILTERS  # type: ignore[union-attr]


def _transformer(original: Function) -> Function:
    def transform(self: Any, box: Any, image: Any, *arguments: Any, **keywords: Any) -> Any:
        if lazy_images() and is_pillows(self) and is_pillows(image):
            self, image = Recorder(self), Recorder(image)
        return original(self, box, image, *arguments, **keywords)

    return transform


def _new(original: Function) -> Function:
    def new(mode: Any, size: Any, color: Any = 0) -> Any:
        pending = cores.new(mode, size, color) if lazy_images() else None
        return pending.to_image() if pending else original(mode, size, color)

    return new


def _blend(original: Function) -> Function:
    def blend(im1: Any, im2: Any, alpha: Any) -> Any:
        pending = cores.blend(im1, im2, alpha) if _are_loaded([im1, im2]) else None
        return im1._new(pending) if pending else original(im1, im2, alpha)

    return blend


def _merge(original: Function) -> Function:
    def merge(mode: Any, bands: Any) -> Any:
        is_three = type(bands) in (list, tuple) and len(bands) == 3
        pending = cores.merge(mode, bands) if is_three and _are_loaded(bands) else None
        return bands[0]._new(pending) if pending else original(mode, bands)

    return merge


def _are_loaded(images: Any) -> bool:
    """Return whether kernels may run on these images as they are, with no call of `load`."""
    return lazy_images() is not None and all(
        type(image) in _PLAIN
        and vars(image).get(CORE) is not None
        and not getattr(image, "tile", 0)
        for image in images
    )


LIBRARY = Library(
    "PIL.Image", why_unfit, _make_patches, lambda: [Image, *_RELIED_ON], _add_core_property
)
