"""Walks through one epoch, whichever loader's it is."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import interrupts
from .datasets.access import Access
from .errors import DatasetError, SampleError, ShmLoaderError
from .failures import FailureLog
from .options import Options
from .order import Course, Step
from .pipeline.layout import Layout
from .pipeline.messages import Notes
from .pipeline.tally import Tally
from .progress import Progress

CLOSED = "The loader was closed before this epoch ended."


class Brief(NamedTuple):
    """What a loader tells a new epoch."""

    loader: Any  # which its iterator keeps alive
    options: Options
    parameters: dict[str, Any]  # for the statistics
    access: Access
    course: Course
    progress: Progress


class Epoch(Iterator[Any]):
    """The iterator. After a SampleError it can go on with the next batch."""

    def __init__(self, brief: Brief) -> None:
        self._loader, self._options, parameters, access, course, progress = brief
        self.failures = FailureLog(self._options, progress.epoch, course.samples, access.path)
        self.tally = Tally(progress.epoch, parameters, access.storage)
        self._access = access
        self._course = course
        self._progress = progress
        self._epoch = progress.epoch
        self._first = self._position = progress.position  # the latter of the next step to fetch
        self._fetched: deque[tuple[int, Any]] = deque()  # each batch, and where its step ends
        self._layout: Layout | None = None
        self._aborted = self._finished = False

    @property
    def position(self) -> int | None:
        """How far it has been delivered; None once it has all been."""
        return None if self._finished else self._progress.position

    def __len__(self) -> int:
        return self._course.steps_left(self._first)

    def __next__(self) -> Any:
        # A traceback keeps this iterator alive, so workers must not wait for it to be dropped.
        try:
            batch = self._advance()
        except SampleError:
            self.release()
            raise
        except BaseException as error:
            self.release(broken=True)
            if isinstance(error, Exception):
                self._refuse_if_aborted()  # whatever broke, close() broke it
            raise
        if batch is None:
            raise StopIteration
        return batch

    def abort(self) -> None:
        self._aborted = True
        self.release()
        self.failures.sum_up()

    def _advance(self) -> Any:
        batch = None
        while batch is None and not self._finished:
            if self._fetched or self._fetch_next():
                batch = self._take()
            if not self._fetched and self._course.is_known_to_end(self._position):
                self._finished = True
                self._progress.epoch, self._progress.position = self._epoch + 1, 0
                self.release()
                self.failures.sum_up()
        return batch

    def _fetch_next(self) -> bool:
        if (end := self._course.end_of(self._position)) is None:
            return False
        self._refuse_if_aborted()
        asked = time.perf_counter()
        try:
            batch = self._fetch()
        except SampleError:
            self._position = end
            if not self._fetched:
                self._progress.position = end
            raise
        self.tally.waited_since(asked, delivered=batch is not None)
        # A close() from another thread or a signal handler may have emptied the slot.
        self._refuse_if_aborted()
        self._position = end
        self._fetched.append((end, batch))
        return True

    def _take(self) -> Any:
        """Ranks must take equally many steps, so there a batch with no rows is still a batch."""
        if self._fetched[0][1] is None and self._course.world_size > 1:
            while not self._layout:  # it needs a shape all the same
                if not self._fetch_next():
                    raise DatasetError(
                        f"No sample of this rank's loaded. {self.failures.errors[0]}"
                    )
            empty = self._layout.assemble(self._layout.allocate(0), [], copy=False)
            self._fetched[0] = self._fetched[0][0], empty
        self._progress.position, batch = self._fetched.popleft()
        return batch

    def _refuse_if_aborted(self) -> None:
        if self._aborted:
            raise ShmLoaderError(CLOSED) from None

    def _judge(self, step: Step, notes: Notes) -> None:
        if notes.failures:
            if not self.failures.errors:  # a `break` must not silence them
                interrupts.Finalizer(self, self.failures.sum_up, at_exit=True)
            self.failures.record(step, notes)

    @abstractmethod
    def _fetch(self) -> Any:
        """The batch at `_position`, once `_judge` has seen it; None if it has no rows left."""

    def release(self, *, broken: bool = False) -> None:
        """Let go of what only this epoch needs. `broken`: it was cut short at any point."""
