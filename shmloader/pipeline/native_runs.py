"""Loads the JPEG samples of a decoder's run in one native call, where the source allows it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from ..batch.formats import BatchFormat
from ..batch.layout import Columns
from ..batch.records import Deferred
from ..datasets.caching.lookup import SampleCaching
from ..datasets.source import ImageSource
from ..diagnostics import decodes, timing
from ..imaging import engines
from ..imaging.pillow import Data
from ..imaging.runs import jpegs
from ..options import Options
from ..rng.seeds import sample_seed
from .ipc import messages
from .job import Job

Task = tuple[int, ...]  # the fields of messages.TASK


class _Written(Deferred):
    """An image that is in its row already."""

    def __init__(self, column: NDArray[Any]) -> None:
        self.shape, self.dtype = column.shape[1:], column.dtype

    def write(self, out: NDArray[Any]) -> None:
        pass


class NativeRuns:
    """Loads what it can of a run. The rest, and every sample that fails, is left to the Fetcher.

    Both give the same bytes, because the native engine draws the same numbers from the same seed.
    """

    def __init__(
        self,
        source: ImageSource,
        caching: SampleCaching,
        options: Options,
        batch_format: BatchFormat,
        status: memoryview,
    ) -> None:
        self._source, self._format, self._status = source, batch_format, status
        self._caching, self._seed = caching, options.seed
        # Only a thread sees what the training loop does to the steps.
        self._program = source.program if options.in_threads else functools.cache(source.program)

    @classmethod
    def of(
        cls, job: Job, caching: SampleCaching, batch_format: BatchFormat, status: memoryview
    ) -> NativeRuns | None:
        """Return None if no run of this job can be loaded natively."""
        source = job.source
        if not (isinstance(source, ImageSource) and source.engine == "native" and engines.HAS_JPEG):
            return None
        if batch_format.collates:
            return None
        return cls(source, caching, job.options, batch_format, status)

    def load(
        self, tasks: Sequence[Task], data: Sequence[memoryview | None], slots: Sequence[Columns]
    ) -> dict[int, bytes]:
        """Return the numbers of the tasks that it has done, each with any pickled objects."""
        done: dict[int, bytes] = {}
        for number, label in self._load_images(tasks, data, slots):
            index, slot, row = tasks[number][3:6]
            try:
                sample = _Written(slots[slot][0]), self._source.label(index, label)
                objects = self._format.write(sample, slots[slot], row)
                done[number] = messages.dumps(objects) if objects else b""
            except Exception:  # the Fetcher meets the same error, and reports it
                continue
        decodes.note_native(len(done))
        timing.note_images(len(done))
        return done

    def _load_images(
        self, tasks: Sequence[Task], data: Sequence[memoryview | None], slots: Sequence[Columns]
    ) -> list[tuple[int, Data]]:
        """Return the number of each task whose image is now in its row, with its label's bytes."""
        source, samples, labels = self._source, [], []
        try:
            if not ((program := self._program()) and (size := jpegs.size_of(program, slots[0][0]))):
                return []
            for number, (task_id, epoch, place, index, slot, row, _, _, _) in enumerate(tasks):
                read = data[number]
                if read is not None and (uncached := self._caching.uncached(index, read)):
                    file, label = source.split(index, uncached[0])
                    seed = sample_seed(self._seed, epoch, place, index)
                    samples.append((file, seed, task_id, slots[slot][0][row], uncached[1]))
                    labels.append((number, label))
            if not samples:
                return []
            loaded = jpegs.load(samples, program, size, self._status, source.transposes)
        except Exception:  # as above
            return []
        return list(itertools.compress(labels, loaded))
