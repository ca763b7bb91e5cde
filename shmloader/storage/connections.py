"""Gives each request to a blocking fsspec file system an instance of its own.

An instance for FTP or SFTP is one connection, which two threads must not use at once.
"""

from __future__ import annotations

import asyncio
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
        self._room = asyncio.Semaphore(_MOST_CONNECTIONS)
        self._is_closed = False

    async def _size(self, url: str) -> Any:
        return await self._call(lambda instance: instance.size(url))

    async def _info(self, url: str) -> Any:
        return await self._call(lambda instance: instance.info(url))

    async def _ls(self, url: str, detail: bool) -> Any:
        return await self._call(lambda instance: instance.ls(url, detail=detail))

    async def _cat_file(self, url: str, start: int, end: int) -> Any:
        # By default, each small read would fetch 5 MiB.
        return await self._call(lambda fs: fs.cat_file(url, start, end, cache_type="none"))

    async def close(self) -> None:
        self._is_closed = True
        self._close_idle()

    async def _call(self, request: Callable[[Any], Any]) -> Any:
        async with self._room:
            return await asyncio.to_thread(self._run, request)

    def _run(self, request: Callable[[Any], Any]) -> Any:
        """A request that has timed out still runs here, and keeps its instance until it ends."""
        instance, since = self._take()
        try:
            result = request(instance)
        except FileNotFoundError:
            self._idle.append((instance, since))
            raise
        except BaseException:
            _disconnect(instance)  # a part of the reply may still be on its way
            raise
        else:
            self._idle.append((instance, since))
        finally:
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
