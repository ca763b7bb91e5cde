"""Other loaders, each set up as its documentation advises, with one worker for each CPU."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from typing import Any

CPUS = int(os.environ.get("BENCH_CPUS", "1"))  # the harness's count, which follows the quota
FFCV_QUALITY = 96  # FFCV encodes each JPEG again. Most of ImageNet's have this quality.


class Epochs:
    """Cuts an endless stream into epochs. That is how these loaders keep their workers."""

    def __init__(self, batches: Iterator[Any], files: int, batch_size: int) -> None:
        self._batches = batches
        self._length = -(-files // batch_size)

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._batches, self._length)
