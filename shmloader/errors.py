"""The exceptions, and the record that carries a sample's failure between processes."""

from __future__ import annotations

import re
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

# A dataset sets this attribute on an exception to name the file. That works through any wrapper.
PATH_NOTE = "_shmloader_path"

_SAME_URL = r"(?:(?!://).)"  # any character of the line, until the next URL starts
_PORT = r"\d+(?:[\s/?:,')]|$)"
_LOGIN = re.compile(
    rf"""(\w://|https?:/(?!/))  # pathlib leaves only one of the two slashes
    (
        [^\s/:@\[]+ : (?!\s|{_PORT}) {_SAME_URL}*? @ (?:[^\s/?]*@)?  # a password may hold "/"
        | [^\s/?]* @  # a token
    )""",
    re.VERBOSE,
)
_QUERY = re.compile(
    rf"""(
        (?:https?:/+ | \w://(?={_SAME_URL}*?\?[\w.-]+=))  # outside HTTP, a name may hold "?"
        (?:(?!://)[^?\n])*
    )(
        \?(?!\*\*\*|\s) (?:{_SAME_URL}*&)?  # a field may hold spaces, if another follows it
        \S*[^\s'"),:.>]  # the punctuation after a URL is not part of it
    )""",
    re.VERBOSE | re.IGNORECASE,
)
_FILE_IN_QUERY = re.compile(
    r"[/=][\w.-]+\.(jpe?g|png|webp|avif|gif|bmp|tiff?|zip|tar)(?=&|$)", re.I
)


class ShmLoaderError(Exception):
    """The base class of every error that shmloader raises. Catch it to catch them all.

    Example:
        >>> from shmloader import ImageFolder, ShmLoaderError
        >>> try:
        ...     ImageFolder("data/missing")
        ... except ShmLoaderError as error:
        ...     print(type(error).__name__)
        DatasetError
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*(hide_secrets(arg) if isinstance(arg, str) else arg for arg in args))


class OptionError(ShmLoaderError, ValueError):
    """An argument is invalid, or asks for more memory than this machine has.

    Example:
        >>> from shmloader import DataLoader, ImageFolder
        >>> DataLoader(ImageFolder("data/train"), batch_size=0)
        Traceback (most recent call last):
        shmloader.errors.OptionError: batch_size must be at least 1, not 0
    """


class ArgumentError(OptionError, TypeError):
    """An OptionError for an argument that does not exist, for which Python raises TypeError."""


class DatasetError(ShmLoaderError, ValueError):
    """The dataset as a whole cannot be used. For example, it has no images or cannot be pickled.

    Example:
        >>> from shmloader import DatasetError, ImageFolder
        >>> try:
        ...     dataset = ImageFolder("data/missing")
        ... except DatasetError as error:
        ...     print("does not exist" in str(error))
        True
    """


class DamagedFile(DatasetError):
    """One shard or table has unusable bytes. The dataset's other files may still be loaded."""

    def __init__(self, message: str, path: str = "") -> None:
        super().__init__(message)
        self.path = path


class ImageError(ShmLoaderError, OSError):
    """The bytes are not an image that can be decoded.

    `decode_image` and the image datasets raise it. A loader reports it as a SampleError.

    Example:
        >>> from shmloader import ImageError, decode_image
        >>> try:
        ...     decode_image(b"<html>Not found</html>")
        ... except ImageError as error:
        ...     print("not an image" in str(error))
        True
    """


class WorkerError(ShmLoaderError, RuntimeError):
    """The workers could not start or could not go on, and no single sample is the cause.

    `on_error` does not apply to it.

    Example:
        >>> from shmloader import DataLoader, ImageFolder, WorkerError, transforms as T
        >>> loader = DataLoader(ImageFolder("data/train", T.Resize((32, 32))), batch_size=4)
        >>> try:
        ...     batches = list(loader)
        ... except WorkerError as error:
        ...     print("The workers failed:", error)
    """


class WorkersInterrupted(WorkerError):
    """The workers have stopped at Ctrl-C. If the loop goes on, new ones may take their place."""


class SampleError(ShmLoaderError):
    """One sample could not be loaded.

    Args:
        message: The text of the error.
        index: The sample's index in the dataset. It is kept as the attribute `index`.
        path: The sample's file, or None if the dataset has no paths. It is kept as `path`.
            A URL keeps its password and query there, but the message hides them.

    Example:
        >>> from shmloader import ImageList, SampleError, SequentialLoader
        >>> dataset = ImageList(["data/train/cat/0.jpg", "data/train/cat/missing.jpg"], [0, 0])
        >>> try:
        ...     batches = list(SequentialLoader(dataset))
        ... except SampleError as error:
        ...     print(error.index, error.path.endswith("missing.jpg"))
        1 True
    """

    def __init__(self, message: str, index: int, path: str | None = None) -> None:
        super().__init__(message)
        self.index = index
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.index, self.path)


class WorkerTraceback(Exception):
    """The cause of a SampleError. It holds text, because exceptions often fail to unpickle."""


def is_quit(error: BaseException) -> bool:
    """Return whether this is the user's `quit` in a debugger, which says nothing about a sample."""
    return isinstance(error, getattr(sys.modules.get("bdb"), "BdbQuit", ()))


@dataclass(frozen=True)
class Failure:
    """Why a sample did not load."""

    reason: str
    trace: str = field(default="", repr=False)
    path: str | None = None
    is_quit: bool = False  # then it is raised, whatever `on_error` says

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        """Return the record of an exception."""
        ours = isinstance(error, ShmLoaderError)
        reason = str(error) if ours else f"{type(error).__name__}: {error}"
        trace = "".join(traceback.format_exception(error))
        path = getattr(error, PATH_NOTE, None)
        return cls(hide_secrets(reason), hide_secrets(trace), path, is_quit(error))

    def as_error(self, index: int, path: str | None) -> SampleError:
        """Return the SampleError for this failure. A path in the record overrides `path`."""
        path = self.path or path
        error = SampleError(f"Cannot load {name_sample(index, path)}: {self.reason}", index, path)
        if self.trace:
            error.__cause__ = WorkerTraceback("\n" + self.trace.rstrip())
        return error


# A decoder sets this to a function that sends a warning to the training process.
warning_sink: ContextVar[Callable[[str], None] | None] = ContextVar("warning_sink", default=None)


def warn(message: str) -> None:
    """Give a warning that points to the first caller outside this package."""
    if sink := warning_sink.get():
        return sink(message)
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("shmloader."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def name_sample(index: int, path: str | None) -> str:
    """Return the name of a sample for use in messages."""
    return f"sample {index}" if path is None else f"sample {index} ({printable(path)})"


def describe_start(start: bytes) -> str:
    """Return what the first bytes say about a file that is not of the expected format."""
    if start.startswith(b"version https://git-lfs"):
        return "it is a pointer of Git LFS. To get the file itself, run: git lfs pull"
    if start and not any(start):
        return "it is zero-filled, as when a download has reserved the room and then stopped"
    return f"it starts with {start[:16]!r}" if start else "it is empty"


def printable(path: str) -> str:
    """Return the path with control characters and undecodable bytes escaped, and secrets hidden."""
    return hide_secrets("".join(c if c.isprintable() else repr(c)[1:-1] for c in path))


def hide_secrets(text: str, url: str = "") -> str:
    """Replace the login and the query of each URL in `text` with asterisks.

    Those of `url` are also hidden where a library has printed only a part of that URL.
    """
    text = _QUERY.sub(lambda found: found[1] + _hidden_query(found[2]), _LOGIN.sub(r"\1***@", text))
    parts = []
    if login := _LOGIN.search(url):
        parts += [login[2], re.split("[/?#]", login[2])[0]]  # a parser takes the second for a host
    if query := _QUERY.search(_LOGIN.sub(r"\1", url)):
        fields = query[2].split("&")  # a short one is no signature, and may match ordinary words
        parts += [part for part in fields if len(part) > 7 and not _FILE_IN_QUERY.search(part)]
    for part in parts:
        text = text.replace(part, "***")
    return text


def _hidden_query(query: str) -> str:
    """Return asterisks for a query. A file name is kept, as some servers take it from there."""
    name = _FILE_IN_QUERY.search(query)
    return "?***" + (name[0] if name else "")


def describe_exit(code: int) -> str:
    """Return words that complete "The process ...". A negative code is a signal's number."""
    if code >= 0:
        return f"exited with code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    if -code == signal.SIGKILL:
        return f"was killed by {name}, which often means that memory ran out"
    return f"was killed by {name}"
