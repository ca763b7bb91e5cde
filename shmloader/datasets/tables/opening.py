"""Opens a table's file, and explains the errors of reading it."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from ...errors import DamagedFile, DatasetError, ShmLoaderError, printable
from ...storage.filesystem import FileSystem, is_url


def open_file(location: str, filesystem: FileSystem) -> IO[bytes]:
    """Open a file without a buffer, which would fetch the images next to a column of labels."""
    file = filesystem.open(location)
    assert isinstance(file, io.BufferedReader)
    return file.detach()  # type: ignore[return-value]


@contextmanager
def naming_errors(location: str) -> Iterator[None]:
    """Turn an error of pyarrow or of the storage into a DatasetError that names the file."""
    try:
        yield
    except (ShmLoaderError, MemoryError):
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        # For a file that it cannot parse, pyarrow also raises an OSError that has no number.
        is_bare = type(error) is OSError and error.errno is None and not is_url(location)
        if is_bare or isinstance(error, getattr(sys.modules.get("pyarrow"), "ArrowInvalid", ())):
            raise damaged(location, reason) from error
        raise DatasetError(f"Cannot read {printable(location)} as a table. {reason}") from error


def damaged(location: str, reason: str) -> DamagedFile:
    return DamagedFile(
        f"{printable(location)} is cut off, zero-filled or damaged, so download it again. {reason}",
        location,
    )
