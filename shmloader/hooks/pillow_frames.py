"""Caches WebP and AVIF files. Pillow gives all their bytes to a decoder object at `open`."""

from __future__ import annotations

import functools
import importlib
import json
from contextlib import suppress
from typing import Any

import numpy as np
import PIL

from ..cache.pixels import Record, current_cache
from ..cache.store import key_of
from ..diagnostics import decodes
from . import pillow
from .patches import Function, Library, Patch


def _make_patches() -> list[Patch]:
    patches = []
    for module_name, name, kind, version in (
        ("PIL._webp", "WebPAnimDecoder", _WebP, "webpdecoder_version"),
        ("PIL._avif", "AvifDecoder", _Avif, "libavif_version"),
    ):
        with suppress(ImportError, AttributeError):  # Pillow may be built without the format
            module = importlib.import_module(module_name)
            make_hook = functools.partial(_constructor, kind, getattr(module, version, None))
            patches.append(Patch.of(module, name, make_hook))
    return patches


def _constructor(kind: type[_Decoder], version: object, original: Function) -> Function:
    def construct(data: Any, *options: Any) -> Any:
        decoder = original(data, *options)
        if not current_cache() or type(data) is not bytes:
            return decoder
        return kind(decoder, data, repr((kind.__name__, PIL.__version__, version, options[:1])))

    return construct


class _Decoder:
    """Stands in for a decoder, which gives a frame as its bytes and some numbers."""

    def __init__(self, decoder: Any, data: bytes, recipe: str) -> None:
        self._decoder, self._data, self._recipe = decoder, data, recipe

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_decoder"), name)

    def _frame(self, decode: Function, *arguments: int) -> Any:
        if not (cache := current_cache()):
            return decode(*arguments)
        key = key_of(self._recipe, repr(arguments), self._data)
        if record := cache.get(key):
            decodes.note_cached()
            return record.array.tobytes(), *json.loads(bytes(record.info))
        if frame := decode(*arguments):
            record = Record(np.frombuffer(frame[0], np.uint8), json.dumps(frame[1:]).encode())
            cache.offer(key, len(frame[0]), lambda: record)
        return frame


class _WebP(_Decoder):
    def get_next(self) -> Any:
        is_still = self._decoder.get_info()[-2] == 1  # an animation's frames build on each other
        return self._frame(self._decoder.get_next) if is_still else self._decoder.get_next()


class _Avif(_Decoder):
    def get_frame(self, number: int) -> Any:
        return self._frame(self._decoder.get_frame, number)


LIBRARY = Library(
    "PIL.Image", pillow.why_unfit, _make_patches, pillow.LIBRARY.owners, serves_cache_alone=True
)
