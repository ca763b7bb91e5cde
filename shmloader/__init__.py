"""A fast image DataLoader built on shared-memory rings."""

from . import transforms
from .datasets.images import ImageFolder, ImageList, decode_image
from .datasets.shards.dataset import ImageShards
from .datasets.tables.dataset import ImageTable
from .errors import (
    DatasetError,
    ImageError,
    OptionError,
    SampleError,
    ShmLoaderError,
    WorkerError,
)
from .loader import DataLoader
from .sequential import SequentialLoader
from .stats import Stats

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
