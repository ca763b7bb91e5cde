"""Makes single requests to an fsspec file system, and adds the checks that fsspec lacks."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from html.parser import HTMLParser
from typing import Any
from urllib.parse import unquote, urljoin

import fsspec
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper

from ..errors import DatasetError
from .files import check_size
from .retry import status_of

_FIRST_PART = 16 << 20  # a smaller file needs only one request
_CONNECTIONS = 1024  # high, because the number of readers is the real limit
_FULLY_QUOTED = re.compile(r"([\w.~:/?@!$&'()*+,;=-]|%[0-9a-fA-F]{2})+", re.ASCII)

Entries = list[tuple[str, bool]]  # (name, is_folder)


def open_store(protocol: str, options: Mapping[str, Any]) -> Store:
    """Return a new Store for a protocol such as "s3". Call it in the loop that will use it."""
    kind = fsspec.get_filesystem_class(protocol)
    # A cached instance might belong to another event loop, or to a parent process.
    options = {**options, "skip_instance_cache": True}
    if not kind.async_impl:
        return Store(AsyncFileSystemWrapper(kind(**options)))
    options |= {"asynchronous": True, "use_listings_cache": False}
    if protocol in ("http", "https"):
        return _Http(kind(**{"get_client": _http_client} | options))
    if protocol in ("s3", "s3a"):
        ours = {"max_pool_connections": _CONNECTIONS, "retries": {"total_max_attempts": 1}}
        filesystem = kind(**options | {"config_kwargs": ours | options.get("config_kwargs", {})})
        filesystem.retries = 1  # otherwise our retries and those of s3fs would multiply
        return Store(filesystem)
    return Store(kind(**options))


class Store:
    """An async fsspec file system. Its methods do not retry."""

    def __init__(self, filesystem: Any) -> None:
        self._filesystem = filesystem
        self._session: Any = None

    async def connect(self) -> None:
        if not self._session and hasattr(self._filesystem, "set_session"):
            self._session = await self._filesystem.set_session()

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def size(self, url: str) -> int:
        return int(await self._filesystem._size(url))

    async def read(self, url: str, limit: int) -> bytes:
        """Return a whole file. Raises ImageError if it has more than `limit` bytes."""
        try:
            data = bytes(await self._filesystem._cat_file(url, start=0, end=_FIRST_PART))
        except OSError as error:
            if status_of(error) == 416:  # an empty object has no first byte
                return b""
            raise
        if len(data) == _FIRST_PART and (size := await self.size(url)) > _FIRST_PART:
            data += await self.read_range(url, _FIRST_PART, check_size(size, limit))
        check_size(len(data), limit)
        return data

    async def read_range(self, url: str, start: int, stop: int) -> bytes:
        return _check_length(
            await self._filesystem._cat_file(url, start=start, end=stop), stop - start
        )

    async def list(self, url: str) -> Entries:
        folder = fsspec.core.strip_protocol(url).rstrip("/") + "/"
        return [
            (entry["name"].removeprefix(folder).rstrip("/"), entry["type"] == "directory")
            for entry in await self._filesystem._ls(url, detail=True)
            if entry["name"].startswith(folder) and entry["name"].removeprefix(folder).strip("/")
        ]


class _Http(Store):
    """An HTTP server. It uses the aiohttp session, because fsspec hides the status and headers."""

    async def size(self, url: str) -> int:
        async with self._get_range(url, 0, 1) as (_, size):  # a signed URL may forbid HEAD
            return size

    async def read(self, url: str, limit: int) -> bytes:
        async with self._get(url, {}) as reply:
            check_size(reply.content_length or 0, limit)
            data = bytearray()
            async for part in reply.content.iter_any():
                data += part
                check_size(len(data), limit)
            return bytes(data)

    async def read_range(self, url: str, start: int, stop: int) -> bytes:
        async with self._get_range(url, start, stop) as (reply, _):
            return _check_length(await reply.read(), stop - start)

    async def list(self, url: str) -> Entries:
        """Return the entries that a folder's HTML index page links to."""
        async with self._get(url.rstrip("/") + "/", {}) as reply:
            page, folder = await reply.text(errors="surrogateescape"), str(reply.url)
        (links := _Links()).feed(page)  # fsspec's own parser cuts a link at an apostrophe
        prefix, names = _unquoted(urljoin(folder, ".")), set()
        # An index page also links to its parent, and to itself sorted in other ways.
        for link in (urljoin(folder, link) for link in links.found if not re.search("[?#]", link)):
            if child := re.fullmatch(re.escape(prefix) + "([^/]+)(/?)", _unquoted(link)):
                names.add((child[1], bool(child[2])))
        return sorted(names)

    @asynccontextmanager
    async def _get(self, url: str, headers: dict[str, str]) -> AsyncIterator[Any]:
        import yarl

        options = self._filesystem.kwargs
        headers = options.get("headers", {}) | {"Accept-Encoding": "identity"} | headers
        # Quoting a signed URL again would break its signature.
        address = yarl.URL(url, encoded=_FULLY_QUOTED.fullmatch(url) is not None)
        async with self._session.get(address, **options | {"headers": headers}) as reply:
            if reply.status == 404:
                raise FileNotFoundError("the server has no such file (404)")
            reply.raise_for_status()
            yield reply

    @asynccontextmanager
    async def _get_range(self, url: str, start: int, stop: int) -> AsyncIterator[tuple[Any, int]]:
        """Request a range of bytes, and yield the reply and the size of the whole file."""
        async with self._get(url, {"Range": f"bytes={start}-{stop - 1}"}) as reply:
            sent = re.fullmatch(rf"bytes {start}-\d+/(\d+)", reply.headers.get("Content-Range", ""))
            if reply.status != 206 or not sent:
                raise DatasetError(
                    "the server does not send parts of files (Range), which an archive needs. "
                    "Download it first."
                )
            yield reply, int(sent[1])


class _Links(HTMLParser):
    """Collects the link targets of an HTML page in `found`."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.found += [value for name, value in attrs if (tag, name) == ("a", "href") and value]


def _unquoted(url: str) -> str:
    return unquote(url, errors="surrogateescape")


async def _http_client(**options: Any) -> Any:
    import aiohttp

    if "connector" not in options:
        options["connector"] = aiohttp.TCPConnector(limit=_CONNECTIONS)
    return aiohttp.ClientSession(**options)


def _check_length(data: bytes, length: int) -> bytes:
    if len(data) != length:
        raise ConnectionError(f"asked for {length:,} bytes, and got {len(data):,}")
    return data
