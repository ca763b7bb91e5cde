"""A fast image DataLoader built on shared-memory rings."""

import importlib
from typing import TYPE_CHECKING

from . import transforms
from .datasets.images import ImageFolder, ImageList, decode_image
from .errors import (
    DatasetError,
    ImageError,
    OptionError,
    SampleError,
    ShmLoaderError,
    WorkerError,
)

__version__ = "0.3.0"

# These are imported on first use. A worker needs no loader, and most programs need one dataset.
_MODULE_OF = {
    "DataLoader": ".loader",
    "ImageShards": ".datasets.shards.dataset",
    "ImageTable": ".datasets.tables.dataset",
    "SequentialLoader": ".sequential",
    "Stats": ".stats",
}

if TYPE_CHECKING:
    from .datasets.shards.dataset import ImageShards
    from .datasets.tables.dataset import ImageTable
    from .loader import DataLoader
    from .sequential import SequentialLoader
    from .stats import Stats
else:

    def __getattr__(name: str) -> object:
        if f".{name}" in _MODULE_OF.values():  # as in `shmloader.stats.StageStats`
            return importlib.import_module(f".{name}", __name__)
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_MODULE_OF[name], __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULE_OF})


__all__ = [
    "DataLoader",
    "DatasetError",
    "ImageError",
    "ImageFolder",
    "ImageList",
    "ImageShards",
    "ImageTable",
    "OptionError",
    "SampleError",
    "SequentialLoader",
    "ShmLoaderError",
    "Stats",
    "WorkerError",
    "decode_image",
    "transforms",
]
