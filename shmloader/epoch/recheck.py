"""Reads a few cached samples again, to see whether a user's `read` still gives the same bytes.

New workers do the reading, for two reasons. Persistent ones have a copy of the dataset as it was
when they started. And in the training process, `read` could draw from the loop's generators, block
with no timeout, or open a file whose offset all later forks would share.
"""

from __future__ import annotations

import io
import math
import socket
from typing import Any

import numpy as np

from ..batch.formats import RowFormat
from ..batch.records import BatchRequest
from ..datasets.caching.records import digest_of
from ..datasets.source import SampleSource, SplitSource
from ..options import Options
from ..pipeline.pipeline import Pipeline
from ..rng.reachable import reachable

SAMPLES = 8  # that are read again


def holds_open_file(dataset: object) -> bool:
    """Return whether a dataset has a file or socket that two forks must not read in turns."""
    kinds = (io.FileIO, io.BufferedReader, io.BufferedRandom, socket.socket)
    return any(issubclass(type(value), kinds) for value in reachable(dataset))


class _DigestSource(SplitSource):
    """Reads as another source does. A sample is its index and the digest of its bytes."""

    def __init__(self, source: SampleSource) -> None:
        super().__init__(source.dataset, loop=source.loop)
        self.is_async, self.file_table = source.is_async, source.file_table

    def decode(self, index: int, data: Any) -> Any:
        return np.array([index, digest_of(data)], np.uint64)


class Recheck:
    """Workers that read some samples once. They run until `close`."""

    def __init__(self, source: SampleSource, options: Options, digests: dict[int, int]) -> None:
        """`digests` has the digest that each of those samples had when it was cached."""
        self._digests, rows = digests, len(digests)
        own = Options(
            batch_size=rows,
            shuffle=False,
            drop_last=False,
            seed=options.seed,
            on_error="skip",
            max_errors=rows,
            sample_timeout=options.sample_timeout,
            n_readers=min(rows, options.n_readers or rows),
            n_decoders=1,
            read_slots=rows,
            batch_slots=2,
            multiprocessing_context=options.multiprocessing_context,
            backend=options.backend,
            native=False,
        )
        self._pipeline = Pipeline(_DigestSource(source), RowFormat(rows), own)

    def finding(self) -> str | None:
        """Wait for the reads, and return the words for what has changed, or None if nothing has.

        A failed read shows no change, because storage may fail now and then, unless all fail.
        """
        self._pipeline.submit(BatchRequest(0, 0, 0, np.array(list(self._digests), np.int64)))
        while (batch := self._pipeline.get(math.inf)) is None:
            self._pipeline.submit()  # a fresh interpreter may not have had all of its job yet
        if not batch.samples:
            first = batch.failed[0]
            return (
                f"now fails for sample {first.sample} ({first.failure.reason}) and all others tried"
            )
        changed = (index for index, digest in batch.data.tolist() if digest != self._digests[index])
        return next((f"now gives other bytes for sample {index}" for index in changed), None)

    def close(self) -> None:
        self._pipeline.close()
