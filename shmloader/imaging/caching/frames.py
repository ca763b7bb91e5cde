"""Caches WebP and AVIF files. Pillow gives all their bytes to a decoder object at `open`."""

from __future__ import annotations

import functools
import importlib
from contextlib import suppress
from typing import Any

import numpy as np
import PIL

from ...diagnostics import decodes
from ...memory.cache import key_of
from ..lazy.patches import Function, Patch
from .store import Record, current


def install() -> list[Patch]:
    return [
        Patch(module, name, functools.partial(_constructor, kind, getattr(module, version, None)))
        for module, name, kind, version in _available()
    ]


@functools.cache
def _available() -> list[tuple[Any, str, type[_Decoder], str]]:
    found: list[tuple[Any, str, type[_Decoder], str]] = []
    for module, name, kind, version in (
        ("PIL._webp", "WebPAnimDecoder", _WebP, "webpdecoder_version"),
        ("PIL._avif", "AvifDecoder", _Avif, "libavif_version"),
    ):
        with suppress(ImportError):
            if hasattr(imported := importlib.import_module(module), name):
                found.append((imported, name, kind, version))
    return found


def _constructor(kind: type[_Decoder], version: object, original: Function) -> Function:
    def construct(data: Any, *options: Any) -> Any:
        decoder = original(data, *options)
        if not current.get() or type(data) is not bytes:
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
        if not (cache := current.get()):
            return decode(*arguments)
        if record := cache.get(key := key_of(self._recipe, repr(arguments), self._data)):
            decodes.note_cached()
            return record.array.tobytes(), *record.numbers
        if frame := decode(*arguments):
            cache.offer(key, len(frame[0]), lambda: Record(np.frombuffer(frame[0], "B"), frame[1:]))
        return frame


class _WebP(_Decoder):
    def get_next(self) -> Any:
        is_still = self._decoder.get_info()[-2] == 1  # an animation's frames build on each other
        return self._frame(self._decoder.get_next) if is_still else self._decoder.get_next()


class _Avif(_Decoder):
    def get_frame(self, number: int) -> Any:
        return self._frame(self._decoder.get_frame, number)
