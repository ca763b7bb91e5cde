"""What an epoch does about its failed samples, the same for both loaders."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from .errors import SampleError
from .options import Options
from .order import Step
from .pipeline.messages import Notes


class FailureLog:
    def __init__(
        self, options: Options, epoch: int, samples: int, path_of: Callable[[int], str | None]
    ) -> None:
        self.errors: list[SampleError] = []
        self._options = options
        self._epoch = epoch
        self._samples = samples
        self._path_of = path_of
        self._unreported = False

    def record(self, step: Step, notes: Notes) -> None:
        """Raises if the batch must not be delivered."""
        errors = {}
        for row, failure in sorted(notes.failures.items()):
            index = int(step.indices[row])
            errors[row] = failure.as_error(index, self._path_of(index))
        earlier = len(self.errors)
        self.errors += errors.values()
        self._unreported = False  # for as long as an exception is doing the reporting
        for count, (row, error) in enumerate(errors.items(), earlier + 1):
            if self._options.on_error == "raise":
                raise _copy(error)
            if self._is_too_many(count):
                raise _copy(
                    error,
                    f"{count} of this epoch's {self._samples} samples have failed, more than "
                    f"max_errors={self._options.max_errors} allows; loader.errors lists them. ",
                )
            if self._options.on_error == "replace" and row not in notes.replaced:
                raise _copy(error, "A sample failed, and so did all that were tried in its place. ")
        self._unreported = True

    def sum_up(self) -> None:
        """Warn once, when the epoch ends in whatever way."""
        if self._unreported:
            self._unreported = False
            done = "skipped" if self._options.on_error == "skip" else "replaced"
            warnings.warn(
                f"In epoch {self._epoch}, {len(self.errors)} of {self._samples} samples failed and "
                f"were {done}; loader.errors lists them. The first: {self.errors[0]}",
                stacklevel=4,
            )

    def _is_too_many(self, count: int) -> bool:
        limit = self._options.max_errors
        return count / self._samples > limit if isinstance(limit, float) else count > limit


def _copy(error: SampleError, preface: str = "") -> SampleError:
    """The listed errors are never raised: a traceback would keep the loader's frames alive."""
    raised = SampleError(preface + str(error), error.index, error.path)
    raised.__cause__ = error.__cause__
    return raised
