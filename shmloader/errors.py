"""The exceptions, and the record in which a sample's failure crosses processes."""

from __future__ import annotations

import signal
import sys
import traceback
import warnings
from dataclasses import dataclass, field
from typing import Any

# An attribute by which a dataset tells the file behind an exception, through any wrapper.
PATH_NOTE = "_shmloader_path"


class ShmLoaderError(Exception):
    """Base of every error that shmloader raises."""


class OptionError(ShmLoaderError, ValueError):
    """An argument makes no sense, or asks for more than this machine has."""


class DatasetError(ShmLoaderError, ValueError):
    """The dataset as a whole cannot be used."""


class ImageError(ShmLoaderError, OSError):
    """These bytes are no image that can be decoded."""


class WorkerError(ShmLoaderError, RuntimeError):
    """The workers broke, through no sample's fault."""


class SampleError(ShmLoaderError):
    """One sample could not be loaded. `path` is None if the dataset has no paths."""

    def __init__(self, message: str, index: int, path: str | None = None) -> None:
        super().__init__(message)
        self.index = index
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.index, self.path)


class WorkerTraceback(Exception):
    """The cause of a SampleError, as text: exceptions often fail to unpickle."""


@dataclass(frozen=True)
class Failure:
    """Why a sample did not load."""

    reason: str
    trace: str = field(default="", repr=False)
    path: str | None = None

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        ours = isinstance(error, ShmLoaderError)
        reason = str(error) if ours else f"{type(error).__name__}: {error}"
        return cls(
            reason, "".join(traceback.format_exception(error)), getattr(error, PATH_NOTE, None)
        )

    def as_error(self, index: int, path: str | None) -> SampleError:
        path = self.path or path
        error = SampleError(f"Cannot load {name_sample(index, path)}: {self.reason}", index, path)
        if self.trace:
            error.__cause__ = WorkerTraceback("\n" + self.trace.rstrip())
        return error


def warn(message: str) -> None:
    """Give a warning that points to the first caller outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("shmloader."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def name_sample(index: int, path: str | None) -> str:
    return f"sample {index}" if path is None else f"sample {index} ({printable(path)})"


def printable(path: str) -> str:
    """The path with control characters and undecodable bytes escaped."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in path)


def describe_exit(code: int) -> str:
    """Completes "The process ...". A negative code is a signal's number."""
    if code >= 0:
        return f"exited with code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    if -code == signal.SIGKILL:
        return f"was killed by {name}, which often means that memory ran out"
    return f"was killed by {name}"
