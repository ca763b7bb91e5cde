"""Copies the user's Pillow settings and plugins into a spawned worker."""

from __future__ import annotations

import importlib
import sys
import warnings
from typing import Any

from PIL import Image

from .pillow import is_builtin_opener

_SETTINGS = {
    "PIL.Image": ("MAX_IMAGE_PIXELS", "WARN_POSSIBLE_FORMATS"),
    "PIL.ImageFile": ("LOAD_TRUNCATED_IMAGES", "MAXBLOCK"),
    "PIL.PngImagePlugin": ("MAX_TEXT_CHUNK", "MAX_TEXT_MEMORY"),
    "PIL.GifImagePlugin": ("LOADING_STRATEGY",),
    "PIL.TiffImagePlugin": ("READ_LIBTIFF",),
    "PIL.BmpImagePlugin": ("USE_RAW_ALPHA",),
}


def user_plugins() -> dict[str, Any]:
    """Return the entries of Pillow's table of formats that were registered by plugins."""
    return {name: entry for name, entry in Image.OPEN.items() if not is_builtin_opener(entry[0])}


class PillowSettings:
    """A snapshot of Pillow's settings, plugins and warning filters. Call it to apply them."""

    def __init__(self) -> None:
        self._values = [
            (module, name, getattr(sys.modules[module], name))
            for module, names in _SETTINGS.items()
            for name in names
            if hasattr(sys.modules.get(module), name)
        ]
        self._plugins = user_plugins()
        self._decoders = dict(Image.DECODERS) if self._plugins else {}
        # Filters on other libraries' warnings would make the workers import those libraries.
        self._filters = [
            entry for entry in warnings.filters if entry[2].__module__ in ("builtins", "PIL.Image")
        ]

    def __call__(self) -> None:
        for module, name, value in self._values:
            setattr(importlib.import_module(module), name, value)
        if self._plugins:
            Image.init()  # load Pillow's own plugins first, so that they cannot replace the user's
        for name, entry in self._plugins.items():
            Image.register_open(name, *entry)
        Image.DECODERS.update(self._decoders)
        warnings.resetwarnings()
        warnings.filters.extend(self._filters)  # type: ignore[attr-defined]
