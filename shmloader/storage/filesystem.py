"""Reads a place, be it a path or a URL."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import quote

from ..errors import DatasetError
from ..event_loop import EventLoop
from . import files

if TYPE_CHECKING:
    from .stores import Entries

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+]+)://")
_REMOTE_BUFFER = 1 << 20


def is_url(place: str) -> bool:
    return _URL.match(place) is not None


def is_http(place: str) -> bool:
    return place.startswith(("http://", "https://"))


def join(folder: str, relative: str) -> str:
    return os.path.join(folder, quote(os.fsencode(relative)) if is_http(folder) else relative)


class FileSystem:
    """Any thread or process may use it. Connections are made when needed."""

    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        self._options = dict(storage_options or {})
        self._folder = os.getcwd()  # relative paths outlive a later chdir
        self._loop = EventLoop()

    def close(self) -> None:
        """End the connections, until they are next needed."""
        self._loop.close()

    def kept_open(self) -> AbstractContextManager[None]:
        return self._loop.kept()

    def local(self, place: str) -> str:
        return os.path.join(self._folder, place)

    def read(self, place: str, limit: int) -> bytes:
        if is_url(place):
            return bytes(self._request("read", place, limit))
        return files.read(self.local(place), limit)

    def read_range(self, place: str, start: int, stop: int) -> bytes:
        if is_url(place):
            return bytes(self._request("read_range", place, start, stop))
        return files.read_range(self.local(place), start, stop)

    def open(self, place: str) -> IO[bytes]:
        if is_url(place):
            raw = _RemoteFile(self, place, self._request("size", place))
            return io.BufferedReader(raw, _REMOTE_BUFFER)
        return open(self.local(place), "rb")

    def list(self, url: str) -> Entries:
        return self._request("list", url)  # type: ignore[no-any-return]

    def _request(self, method: str, url: str, *arguments: int) -> Any:
        try:
            from . import retry

            return self._loop.run(
                lambda: retry.persistently(lambda: self._once(method, url, arguments))
            )
        except ImportError as error:
            raise DatasetError(
                f'URLs need an extra: pip install "shmloader[urls]" ({error})'
            ) from None

    async def _once(self, method: str, url: str, arguments: tuple[int, ...]) -> Any:
        from .stores import open_store

        protocol, stores = url.partition("://")[0].lower(), self._loop.state
        if protocol not in stores:
            stores[protocol] = open_store(protocol, self._options)
            self._loop.on_close(stores[protocol].close)
        await stores[protocol].connect()
        return await getattr(stores[protocol], method)(url, *arguments)


class _RemoteFile(io.RawIOBase):
    def __init__(self, filesystem: FileSystem, url: str, size: int) -> None:
        self._filesystem, self._url, self._size = filesystem, url, size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._position + len(buffer), self._size)
        if start >= stop:
            return 0
        buffer[: stop - start] = self._filesystem.read_range(self._url, start, stop)
        self._position = stop
        return stop - start
