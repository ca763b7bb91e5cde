"""Reads from a location, which is a local path or a URL."""

from __future__ import annotations

import io
import os
import re
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import quote

from ..errors import DatasetError, hide_secrets
from ..event_loop import EventLoop
from . import files

if TYPE_CHECKING:
    from .stores import Entries, Stamp

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+._-]+)://")
_REMOTE_BUFFER = 1 << 20
_REUSE_SECONDS = 30  # of a server's answer about the version of a file


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def protocol_of(url: str) -> str:
    return url.partition("://")[0].lower()


def has_links(url: str) -> bool:
    """Return whether a server may serve a file system's links. An object store has none."""
    return protocol_of(url) in ("http", "https", "ftp", "sftp", "ssh", "file", "local")


def is_http(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def without_query(location: str) -> str:
    """Return a location without the query of an HTTP URL, which is often a secret signature."""
    return location.partition("?")[0] if is_http(location) else location


def join(folder: str, relative: str) -> str:
    """Append a relative path to a folder's location, and quote it if that is an HTTP URL."""
    return os.path.join(folder, quote(os.fsencode(relative)) if is_http(folder) else relative)


class FileSystem:
    """Reads local paths and URLs. Any thread or process may use it. It connects when needed."""

    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        self._options = dict(storage_options or {})
        self._folder = os.getcwd()  # so that relative paths still work after a chdir
        self._loop = EventLoop()
        self._versions: dict[str, tuple[int, Stamp]] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _versions={})

    def close(self) -> None:
        """Close the network connections. They open again when they are needed."""
        self._versions = {}
        self._loop.close()

    def kept_open(self) -> AbstractContextManager[None]:
        """Return a context manager that keeps the connections open, even if `close` is called."""
        return self._loop.kept()

    @property
    def folder(self) -> str:
        """The folder at which relative paths start."""
        return self._folder

    def local(self, location: str) -> str:
        """Return the absolute form of a local path."""
        return os.path.join(self._folder, location)

    def read(self, location: str, limit: int) -> bytes:
        if is_url(location):
            return bytes(self._request("read", location, limit))
        return files.read(self.local(location), limit)

    def read_range(self, location: str, start: int, stop: int) -> bytes:
        if is_url(location):
            return bytes(self._request("read_range", location, start, stop))
        return files.read_range(self.local(location), start, stop)

    def version(self, location: str, *, may_reuse: bool = False) -> str | None:
        """Return text that names a file and changes whenever it does, or None if there is none.

        `may_reuse` accepts a server's recent answer, for a file that holds many samples.
        """
        if not is_url(location):
            return files.version(self.local(location))
        text, is_certain = self.stamp(location, may_reuse=may_reuse)
        return text if is_certain else None

    def stamp(self, url: str, *, may_reuse: bool = False) -> Stamp:
        """Return what the server says about a file. `may_reuse` is as in `version`."""
        period = int(time.monotonic() // _REUSE_SECONDS)
        asked, stamp = self._versions.get(url, (None, None))
        if not stamp or asked != period or not may_reuse:
            found: Stamp = self._request("stamp", url)
            stamp = found._replace(text=f"{url} {found.text}")
            if may_reuse:
                self._versions[url] = period, stamp
        return stamp

    def open(self, location: str) -> IO[bytes]:
        """Open a location as a seekable binary file."""
        if is_url(location):
            raw = _RemoteFile(self, location, self._request("size", location))
            return io.BufferedReader(raw, _REMOTE_BUFFER)
        return open(self.local(location), "rb")

    def list(self, url: str) -> Entries:
        """Return the entries of a remote folder, as (name, is_folder)."""
        entries: Entries = []
        token = None
        while True:
            page, token = self._request("list_page", url, token)
            entries.extend(page)
            if not token:
                return entries

    def _request(self, method: str, url: str, *arguments: object) -> Any:
        """Call a method of the URL's Store in the event loop, with retries, and wait for it."""
        try:
            from . import retry

            return self._loop.run(
                lambda: retry.with_retries(lambda: self._once(method, url, arguments))
            )
        except ImportError as error:
            raise DatasetError(
                f"URLs need the extra shmloader[urls] ({error}). To install it, run this in "
                'the shmloader source folder: pip install ".[urls]"'
            ) from None
        except Exception as error:
            trace = "".join(traceback.format_exception(error))
            # A cause may hold any piece of the URL, such as a password that it took for a port.
            may_hold_piece = (error.__cause__ or error.__context__) and hide_secrets(url) != url
            if not may_hold_piece and hide_secrets(trace, url) == trace:
                raise
            hidden = _without_secrets(error, url)
        raise hidden  # outside the handler, or it would keep the original as its context

    async def _once(self, method: str, url: str, arguments: tuple[object, ...]) -> Any:
        """Make one attempt at a request. The first request to a server opens its Store."""
        from .stores import open_store, options_in

        protocol, stores = protocol_of(url), self._loop.state
        in_url = options_in(url, protocol)
        if (key := f"{protocol} {in_url}") not in stores:
            stores[key] = open_store(protocol, in_url | self._options)
            self._loop.on_close(stores[key].close)
        await stores[key].connect()
        return await getattr(stores[key], method)(url, *arguments)


def _without_secrets(error: Exception, url: str) -> Exception:
    """Return an error to raise in place of one whose text or causes show a URL's secrets."""
    kind, text = type(error), hide_secrets(str(error), url)
    if isinstance(error, OSError) and kind.__module__ == "builtins":
        return kind(text)
    return OSError(f"{kind.__name__}: {text}")  # other classes need more than a message


class _RemoteFile(io.RawIOBase):
    """A seekable file that fetches each read from a URL with a range request."""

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


class ProtocolSettings:
    """A snapshot of fsspec's configuration, and of its classes for some URLs. Call it to apply."""

    def __init__(self, locations: Sequence[str]) -> None:
        self._classes: dict[str, Any] = {}
        self._configuration: dict[str, Any] = {}
        if fsspec := sys.modules.get("fsspec"):
            for protocol in map(protocol_of, filter(is_url, locations)):
                with suppress(ImportError, ValueError):  # each sample then says so
                    self._classes[protocol] = fsspec.get_filesystem_class(protocol)
                    self._configuration = dict(fsspec.config.conf)

    @property
    def needs_fork(self) -> bool:
        """Whether a file system's files or its class may exist only in this process."""
        return "memory" in self._classes or any(
            kind.__module__ == "__main__" or "<locals>" in kind.__qualname__
            for kind in self._classes.values()
        )

    def __call__(self) -> None:
        for protocol, kind in self._classes.items():
            import fsspec

            fsspec.config.conf.update(self._configuration)
            fsspec.register_implementation(protocol, kind, clobber=True)
