"""Applies `on_error` and `max_errors` to an epoch's failed samples."""

from __future__ import annotations

from collections.abc import Sequence

from ..batch.records import FailedSample
from ..datasets.source import SampleSource
from ..errors import SampleError, warn
from ..options import Options


class FailureLog:
    """The failed samples of one epoch."""

    def __init__(self, options: Options, epoch: int) -> None:
        self.errors: list[SampleError] = []
        self._options = options
        self._epoch = epoch
        self._samples = 0  # of the epoch; it may be an estimate until the epoch ends
        self._needs_warning = self._raised_too_many = False

    def record(
        self, failed: Sequence[FailedSample], source: SampleSource, samples: int
    ) -> SampleError | None:
        """Add a batch's failures. Returns an error if that must be raised in place of the batch."""
        errors = [each.failure.as_error(each.sample, source.path(each.sample)) for each in failed]
        earlier, self._samples = len(self.errors), samples
        self.errors += errors
        self._needs_warning = False  # an exception is report enough
        for count, (error, sample) in enumerate(zip(errors, failed, strict=True), earlier + 1):
            if self._options.on_error == "raise" or sample.fatal or sample.failure.is_quit:
                return _copy(error)
            if self._is_too_many(count):
                return self._too_many(error, count)
            if self._options.on_error == "replace" and not sample.replaced:
                return _copy(
                    error, "A sample failed, and so did all that were tried in its place. "
                )
        self._needs_warning = True
        return None

    def check_total(self, samples: int) -> SampleError | None:
        """Apply `max_errors` once more, now that the number of the epoch's samples is certain."""
        self._samples, count = samples, len(self.errors)
        if self._options.on_error == "raise" or self._raised_too_many:
            return None
        return self._too_many(self.errors[-1], count) if self._is_too_many(count) else None

    def warn_once(self) -> None:
        """Sum up the failures in one warning. It is called however the epoch ends."""
        if self._needs_warning:
            self._needs_warning = False
            done = "skipped" if self._options.on_error == "skip" else "replaced"
            warn(
                f"In epoch {self._epoch}, {len(self.errors)} of {self._samples} samples failed and "
                f"were {done}; loader.errors lists them. The first: {self.errors[0]}"
            )

    def _too_many(self, error: SampleError, count: int) -> SampleError:
        self._needs_warning, self._raised_too_many = False, True
        return _copy(
            error,
            f"{count} of this epoch's {self._samples} samples have failed, more than "
            f"max_errors={self._options.max_errors} allows; loader.errors lists them. ",
        )

    def _is_too_many(self, count: int) -> bool:
        limit = self._options.max_errors
        return count / self._samples > limit if isinstance(limit, float) else count > limit


def _copy(error: SampleError, preface: str = "") -> SampleError:
    """Copy a listed error for raising. A traceback in the list would keep the loader alive."""
    raised = SampleError(preface + str(error), error.index, error.path)
    raised.__cause__ = error.__cause__
    return raised
