"""The user's Pillow settings and plugins, which spawned workers and the cache must respect."""

from __future__ import annotations

import importlib
import sys
import warnings
from typing import Any

import PIL
from PIL import Image

from .pillow import is_builtin_opener

# Each setting has the value that it is taken to have while its module is not imported.
_SETTINGS: dict[str, dict[str, int]] = {
    "PIL.Image": {"MAX_IMAGE_PIXELS": 0, "WARN_POSSIBLE_FORMATS": False},
    "PIL.ImageFile": {"LOAD_TRUNCATED_IMAGES": False, "MAXBLOCK": 1 << 16},
    "PIL.PngImagePlugin": {"MAX_TEXT_CHUNK": 1 << 20, "MAX_TEXT_MEMORY": 64 << 20},
    "PIL.GifImagePlugin": {"LOADING_STRATEGY": 0},
    "PIL.TiffImagePlugin": {"READ_LIBTIFF": False},
    "PIL.BmpImagePlugin": {"USE_RAW_ALPHA": False},
}


def user_plugins() -> dict[str, Any]:
    """Return the entries of Pillow's table of formats that were registered by plugins."""
    return {name: entry for name, entry in Image.OPEN.items() if not is_builtin_opener(entry[0])}


def fingerprint() -> str:
    """Return text that covers all in Pillow that decides whether a file loads, and its pixels."""
    values = [
        getattr(sys.modules.get(module), name, default)
        for module, defaults in _SETTINGS.items()
        for name, default in defaults.items()
    ]
    plugins = sorted(
        (name, getattr(entry[0], "__module__", "")) for name, entry in user_plugins().items()
    )
    return repr((PIL.__version__, [float(value or 0) for value in values], plugins))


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
