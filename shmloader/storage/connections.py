"""Gives each request to a blocking fsspec file system an instance of its own.

An instance for FTP or SFTP is one connection, which two threads must not use at once.
"""

from __future__ import annotations

import asyncio
import ftplib
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_MOST_CONNECTIONS = 16
_LISTING_SECONDS = 30  # for which an instance may answer from the listings that it has kept


class ConnectionPool:
    """It has those methods of an async file system that a Store calls."""

    def __init__(self, connect: Callable[[], Any]) -> None:
        self._connect, self._connecting = connect, threading.Lock()
        self._idle: list[tuple[Any, float]] = []  # each with the time of its oldest listing
        self._busy: dict[int, Any] = {}  # by id, since instances with equal options are equal
        self._room = asyncio.Semaphore(_MOST_CONNECTIONS)
        self._is_closed = False

    async def _size(self, url: str) -> Any:
        return await self._call(lambda instance: instance.size(url))

    async def _info(self, url: str) -> Any:
        return await self._call(lambda instance: instance.info(url))

    async def _ls(self, url: str, detail: bool) -> Any:
        return await self._call(lambda instance: _listing(instance, url, detail))

    async def _cat_file(self, url: str, start: int, end: int) -> Any:
        # By default, each small read would fetch 5 MiB.
        return await self._call(lambda fs: fs.cat_file(url, start, end, cache_type="none"))

    async def close(self) -> None:
        self._is_closed = True
        for instance in self._busy.copy().values():  # or a stalled request would block the exit
            _disconnect(instance)
        self._close_idle()

    async def _call(self, request: Callable[[Any], Any]) -> Any:
        async with self._room:
            return await asyncio.to_thread(self._run, request)

    def _run(self, request: Callable[[Any], Any]) -> Any:
        """A request that has timed out still runs here, and keeps its instance until it ends."""
        instance, since = self._take()
        self._busy[id(instance)] = instance
        try:
            result = request(instance)
        except (FileNotFoundError, PermissionError):
            self._idle.append((instance, since))
            raise
        except BaseException:
            _disconnect(instance)  # a part of the reply may still be on its way
            self._close_idle()  # the server may have dropped them all
            raise
        else:
            self._idle.append((instance, since))
        finally:
            self._busy.pop(id(instance), None)
            if self._is_closed:
                self._close_idle()
        return result

    def _take(self) -> tuple[Any, float]:
        with suppress(IndexError):
            return _refreshed(*self._idle.pop())
        with self._connecting:  # an SSH server refuses many logins at once
            with suppress(IndexError):
                return _refreshed(*self._idle.pop())
            return self._connect(), time.monotonic()

    def _close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                _disconnect(self._idle.pop()[0])


def _listing(instance: Any, url: str, detail: bool) -> Any:
    entries = instance.ls(url, detail=detail)
    # For FTP, fsspec gives no entries in place of an error. It keeps only a real listing.
    is_ftp = isinstance(getattr(instance, "ftp", None), ftplib.FTP)
    if is_ftp and not entries and instance._strip_protocol(url) not in instance.dircache:
        raise ConnectionError("the server has refused to list the folder")
    return entries


def _refreshed(instance: Any, since: float) -> tuple[Any, float]:
    if time.monotonic() - since < _LISTING_SECONDS:
        return instance, since
    instance.invalidate_cache()
    return instance, time.monotonic()


def _disconnect(instance: Any) -> None:
    """fsspec has no method for this. Its classes for FTP and SFTP have `ftp`, and one `client`."""
    for name in ("ftp", "client") if hasattr(instance, "ftp") else ():
        with suppress(Exception):
            getattr(instance, name).close()
