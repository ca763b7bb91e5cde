"""Makes single requests to an fsspec file system, and adds the checks that fsspec lacks."""

from __future__ import annotations

import functools
import re
import string
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from html.parser import HTMLParser
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit

import fsspec

from ..errors import DatasetError, hide_secrets
from .connections import ConnectionPool
from .files import check_size
from .retry import status_of

_FIRST_PART = 16 << 20  # a smaller file needs only one request
_CONNECTIONS = 1024  # high, because the number of readers is the real limit
_FULLY_QUOTED = re.compile(r"([\w.~:/?@!$&'()*+,;=-]|%[0-9a-fA-F]{2})+", re.ASCII)
# The names under which file systems give a hash of a file's content, and its time.
_HASHES = ("blob_id", "sha", "sha256", "md5", "md5hash", "md5checksum", "content_hash", "crc32c")
_TIMES = ("mtime", "lastmodified", "last_modified", "modify", "modificationtime", "updated")
_SETTLED = 2  # seconds; many servers keep a file's time in whole ones
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)", re.IGNORECASE)
_NO_RANGES = (
    "the server does not send parts of files (Range), which an archive needs. Download it first."
)
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
# Any other header may hold a credential, under a name such as X-Api-Key.
_PUBLIC_HEADERS = ("user-agent", "accept", "accept-language", "referer")

Entries = list[tuple[str, bool]]  # (name, is_folder)
Page = tuple[Entries, str | None]  # a part of a listing, and the token for the next part, if any


class Stamp(NamedTuple):
    """What a server says about a file."""

    text: str  # if it changes, the file has changed
    is_certain: bool  # whether it changes whenever the file does


def options_in(url: str, protocol: str) -> dict[str, Any]:
    """Return the arguments of a file system that a URL gives, such as its host and its user."""
    return dict(fsspec.get_filesystem_class(protocol)._get_kwargs_from_urls(url))


def open_store(protocol: str, options: Mapping[str, Any]) -> Store:
    """Return a new Store for a protocol such as "s3". Call it in the loop that will use it."""
    kind = fsspec.get_filesystem_class(protocol)
    # A cached instance might belong to another event loop, or to a parent process.
    options = {**options, "skip_instance_cache": True}
    if not kind.async_impl:
        return _Blocking(ConnectionPool(functools.partial(kind, **options)))
    options |= {"asynchronous": True, "use_listings_cache": False}
    if protocol in ("http", "https"):
        return _Http(kind(**{"get_client": _http_client} | options))
    if protocol in ("s3", "s3a"):
        ours = {"max_pool_connections": _CONNECTIONS, "retries": {"total_max_attempts": 1}}
        filesystem = kind(**options | {"config_kwargs": ours | options.get("config_kwargs", {})})
        filesystem.retries = 1  # otherwise our retries and those of s3fs would multiply
        return _S3(filesystem)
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

    async def stamp(self, url: str) -> Stamp:
        info = {name.lower(): value for name, value in (await self._filesystem._info(url)).items()}
        fields = [info.get(name) for name in ("etag", "size", "lastmodified", "generation")]
        if fields[0]:
            return Stamp(str(fields), True)
        hashes, times = ([info[n] for n in names if info.get(n)] for names in (_HASHES, _TIMES))
        is_certain = bool(hashes) or any(map(_is_settled, times))
        return Stamp(str([info.get("size"), *(hashes or times)]), is_certain)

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

    async def list_page(self, url: str, token: str | None) -> Page:
        """Return a page of a folder's entries. `token` is None for the first page."""
        folder = fsspec.core.strip_protocol(url).rstrip("/") + "/"
        return [
            (name, await self._is_folder(entry))
            for entry in await self._filesystem._ls(url, detail=True)
            if entry["name"].startswith(folder)
            and (name := entry["name"].removeprefix(folder).strip("/"))
        ], None

    async def _is_folder(self, entry: Mapping[str, Any]) -> bool:
        if entry["type"] == "link" or entry.get("islink"):
            with suppress(FileNotFoundError):
                entry = await self._filesystem._info(entry["name"])
        return bool(entry["type"] == "directory")


class _Blocking(Store):
    """A file system that is not async, behind a ConnectionPool."""

    async def close(self) -> None:
        await self._filesystem.close()


class _S3(Store):
    """An S3 bucket. Each page of a listing is a request, with its own retries and timeout."""

    async def list_page(self, url: str, token: str | None) -> Page:
        bucket, key, _ = self._filesystem.split_path(url.rstrip("/"))
        prefix = key and key.lstrip("/") + "/"
        request = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/", **self._filesystem.req_kw}
        if token:
            request["ContinuationToken"] = token
        page = await self._filesystem._call_s3("list_objects_v2", **request)
        found = [(file["Key"], False) for file in page.get("Contents", [])]
        found += [(folder["Prefix"], True) for folder in page.get("CommonPrefixes", [])]
        following = page["NextContinuationToken"] if page.get("IsTruncated") else None
        if prefix and not (found or token or following):
            raise FileNotFoundError("the bucket has no such folder")
        entries = ((name.removeprefix(prefix).rstrip("/"), is_folder) for name, is_folder in found)
        return [entry for entry in entries if entry[0]], following


class _Http(Store):
    """An HTTP server. It uses the aiohttp session, because fsspec hides the status and headers."""

    _anonymous: Any = None  # for redirects to other origins: it has none of the user's credentials

    async def connect(self) -> None:
        await super().connect()
        if not self._anonymous:
            self._anonymous = await _http_client(
                connector=self._session.connector,
                connector_owner=False,
                timeout=self._session.timeout,
                trust_env=self._session.trust_env,
                headers=_public(self._session.headers),
            )

    async def close(self) -> None:
        if self._anonymous:
            await self._anonymous.close()
        await super().close()

    async def size(self, url: str) -> int:
        try:
            async with self._get_range(url, 0, 1) as (_, _, size):  # a signed URL may forbid HEAD
                if size is None:
                    raise DatasetError("the server does not say how large the file is")
                return size
        except Exception as error:
            if status_of(error) == 416:  # an empty file has no first byte
                return 0
            raise

    async def stamp(self, url: str) -> Stamp:
        async with self._get(url, {"Range": "bytes=0-0"}) as reply:
            if reply.status == 206:
                await reply.read()  # so that the connection is used again
            names = "ETag", "Last-Modified", "Content-Range", "Content-Length"
            tag, modified, *_ = fields = [reply.headers.get(name, "") for name in names]
            if not modified:
                return Stamp(str(fields), bool(tag) and not tag.startswith("W/"))
            # The time has whole seconds, and many servers make the ETag from it.
            with suppress(ValueError, TypeError):
                now = parsedate_to_datetime(reply.headers.get("Date", ""))
                if (now - parsedate_to_datetime(modified)).total_seconds() >= _SETTLED:
                    return Stamp(str(fields), True)
            return Stamp(str(fields), False)

    async def read(self, url: str, limit: int) -> bytes:
        async with self._get(url, {}) as reply:
            check_size(reply.content_length or 0, limit)
            data = bytearray()
            async for part in reply.content.iter_any():
                data += part
                check_size(len(data), limit)
            return bytes(data)

    async def read_range(self, url: str, start: int, stop: int) -> bytes:
        parts = []
        while start < stop:  # a server may send less than was asked for, or more
            async with self._get_range(url, start, stop) as (reply, sent, size):
                data = _check_length(await reply.read(), len(sent))
            if size is not None and stop > size:
                _check_length(data[start - sent.start :], stop - start)
            parts.append(data[start - sent.start : stop - sent.start])
            start = sent.stop
        return b"".join(parts)

    async def list_page(self, url: str, token: str | None) -> Page:
        """Return the entries that a folder's HTML index page links to."""
        async with self._get(url.rstrip("/") + "/", {}) as reply:
            page, folder = await reply.text(errors="surrogateescape"), str(reply.url)
        (links := _Links()).feed(page)  # fsspec's own parser cuts a link at an apostrophe
        prefix, names = _unquoted(urljoin(folder, ".")), set()
        # An index page also links to its parent, and to itself sorted in other ways.
        for link in (urljoin(folder, link) for link in links.found if not re.search("[?#]", link)):
            if child := re.fullmatch(re.escape(prefix) + "([^/]+)(/?)", _unquoted(link)):
                names.add((child[1], bool(child[2])))
        return sorted(names), None

    @asynccontextmanager
    async def _get(self, url: str, headers: dict[str, str]) -> AsyncIterator[Any]:
        """Request a URL, follow its redirects, and yield the reply.

        aiohttp would quote a redirect's address again, and send most credentials to any origin.
        """
        import aiohttp

        options = dict(self._filesystem.kwargs)
        follows = options.pop("allow_redirects", True)
        first = address = _address(url)
        for _ in range(options.get("max_redirects") or _MOST_REDIRECTS):
            async with self._send(address, first, options, headers) as reply:
                if follows and reply.status in _REDIRECTS and "Location" in reply.headers:
                    address = address.join(_address(reply.headers["Location"]))
                    options.pop("params", None)
                    continue
                if reply.status == 404:
                    raise FileNotFoundError("the server has no such file (404)")
                if reply.status >= 400:
                    raise _reply_error(aiohttp.ClientResponseError, reply)
                yield reply
                return
        raise _reply_error(aiohttp.TooManyRedirects, reply)

    def _send(
        self, address: Any, first: Any, options: dict[str, Any], headers: dict[str, str]
    ) -> Any:
        """Start one request. It has the user's credentials only at the origin of `first`."""
        session, given = self._session, options.get("headers", {})
        if address is not first and not _is_same_origin(first, address):
            session, given = self._anonymous, _public(given)
            options = {key: options[key] for key in options.keys() - {"auth", "cookies"}}
        elif address is not first and "@" in first.raw_authority and not address.raw_user:
            login = first.raw_authority.rpartition("@")[0]
            address = _address(str(address).replace("://", f"://{login}@", 1))
        headers = given | {"Accept-Encoding": "identity"} | headers
        return session.get(address, **options | {"headers": headers, "allow_redirects": False})

    @asynccontextmanager
    async def _get_range(
        self, url: str, start: int, stop: int
    ) -> AsyncIterator[tuple[Any, range, int | None]]:
        """Yield the reply, the bytes that it has, which include `start`, and the file's size."""
        async with self._get(url, {"Range": f"bytes={start}-{stop - 1}"}) as reply:
            given = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
            if reply.status == 206 and given and int(given[1]) <= start <= int(given[2]):
                size = None if given[3] == "*" else int(given[3])
                yield reply, range(int(given[1]), int(given[2]) + 1), size
            elif reply.status == 200 and start == 0 and reply.content_length in (0, stop):
                yield reply, range(stop), reply.content_length  # the range was the whole file
            else:
                raise DatasetError(_NO_RANGES)


def _is_settled(changed: object) -> bool:
    """Return whether a file's time is so old that a further change would give it another."""
    if isinstance(changed, datetime):
        changed = changed.timestamp()
    elif isinstance(changed, str) and re.fullmatch(r"\d{14}", changed):  # FTP's MLSD gives UTC
        changed = datetime.strptime(f"{changed}+0000", "%Y%m%d%H%M%S%z").timestamp()
    return isinstance(changed, int | float) and time.time() - changed >= _SETTLED


class _Links(HTMLParser):
    """Collects the link targets of an HTML page in `found`."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.found += [value for name, value in attrs if (tag, name) == ("a", "href") and value]


def _address(url: str) -> Any:
    """Return a yarl.URL in which only what cannot be sent is quoted, so a signature stays valid."""
    import yarl

    if _FULLY_QUOTED.fullmatch(url):
        return yarl.URL(url, encoded=True)
    parts = urlsplit(url)
    path = re.sub("%(?![0-9a-fA-F]{2})", "%25", parts.path)
    return yarl.URL.build(
        scheme=parts.scheme,
        authority=yarl.URL(url).raw_authority,
        path=quote(path, "%:/@!$&'()*+,;=", errors="surrogateescape"),
        query_string=quote(parts.query, string.punctuation, errors="surrogateescape"),
        encoded=True,
    )


def _is_same_origin(first: Any, other: Any) -> bool:
    """Return whether two addresses have one origin, or the second only changes to HTTPS."""
    before, after = (first.scheme, first.port), (other.scheme, other.port)
    is_upgrade = (before, after) == (("http", 80), ("https", 443))
    return first.raw_host == other.raw_host and (before == after or is_upgrade)


def _public(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() in _PUBLIC_HEADERS}


def _reply_error(kind: Callable[..., Exception], reply: Any) -> Exception:
    """Return one of aiohttp's errors for a reply, without the secrets of the request."""
    shown = _address(hide_secrets(str(reply.url)))
    request = reply.request_info._replace(url=shown, real_url=shown, headers={})
    headers = reply.headers.copy()
    headers.popall("Location", None)
    return kind(request, (), status=reply.status, message=reply.reason, headers=headers)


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
