"""Lets ordinary code run coroutines, even in a thread that already runs a loop."""

from __future__ import annotations

import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from . import interrupts, system

Result = TypeVar("Result")

_MOST_THREADS = 1024  # for asyncio.to_thread, whose default is only a few more than the CPUs
_STOP_TIMEOUT = 1.0  # seconds for the loop to end


class EventLoop:
    """An asyncio loop in a background thread.

    It starts on first use, and ends when it is closed or dropped. A fork or a copy gets its own.
    """

    def __init__(self) -> None:
        self._by_process: dict[int, _Running] = {}
        self._locks: dict[int, threading.RLock] = {}
        self._kept_by_pids: list[int] = []  # one entry for each open `kept` block

    def __reduce__(self) -> tuple[Any, ...]:
        return EventLoop, ()

    @property
    def state(self) -> dict[str, Any]:
        """A dict that lasts until the loop closes, for things such as connections."""
        return self._running().state

    def on_close(self, cleanup: Callable[[], Awaitable[object]]) -> None:
        """Register a coroutine function to be awaited when the loop closes."""
        self._running().cleanups.append(cleanup)

    def call(self, function: Callable[[], object]) -> None:
        """Schedule `function` in the loop's thread, and return without waiting."""
        self._running().loop.call_soon_threadsafe(function)

    def run(self, start: Callable[[], Awaitable[Result]]) -> Result:
        """Await `start()` in the loop, and return its result."""
        import asyncio  # slow to import, and most loaders have no need of it

        loop = self._running().loop
        future = asyncio.run_coroutine_threadsafe(_without_exits(start), loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Make `close` do nothing within the block.

        Otherwise another loader that shares this loop could end the requests in progress.
        """
        self._kept_by_pids.append(pid := os.getpid())
        try:
            yield
        finally:
            self._kept_by_pids.remove(pid)

    def close(self) -> None:
        """Stop this process's loop, unless a `kept` block is open. The next use starts it again."""
        with self._locks.setdefault(pid := os.getpid(), threading.RLock()):
            running = None if pid in self._kept_by_pids else self._by_process.pop(pid, None)
        if running:
            running.finalizer.run()

    def _running(self) -> _Running:
        """Return this process's loop, and start it if needed."""
        with self._locks.setdefault(pid := os.getpid(), threading.RLock()):
            if pid not in self._by_process:
                with interrupts.postponed():
                    self._by_process[pid] = _Running(self)
            return self._by_process[pid]


async def _without_exits(start: Callable[[], Awaitable[Result]]) -> Result:
    """Await `start()`, turning SystemExit and KeyboardInterrupt into RuntimeError."""
    try:
        return await start()
    except (SystemExit, KeyboardInterrupt) as error:  # asyncio lets these two end the loop
        raise RuntimeError(f"the coroutine raised {error!r}") from error


class _Running:
    """A started loop, with its thread and its state."""

    def __init__(self, owner: EventLoop) -> None:
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        self.state: dict[str, Any] = {}
        self.cleanups: list[Callable[[], Awaitable[object]]] = []
        system.fill_standard_descriptors()
        self.loop = asyncio.new_event_loop()
        self.loop.set_default_executor(ThreadPoolExecutor(_MOST_THREADS))
        self._thread = threading.Thread(target=self._serve, name="shmloader-loop", daemon=True)
        self._thread.start()
        self.finalizer = interrupts.Finalizer(owner, self._stop, at_exit=True)

    def _serve(self) -> None:
        self.loop.run_forever()
        self.loop.run_until_complete(self._shut_down())
        self.loop.close()

    async def _shut_down(self) -> None:
        """Cancel the unfinished coroutines, run the cleanups, and stop the executor."""
        import asyncio

        unfinished = asyncio.all_tasks() - {asyncio.current_task()}
        for task in unfinished:
            task.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)
        await asyncio.gather(*(cleanup() for cleanup in self.cleanups), return_exceptions=True)
        await self.loop.shutdown_asyncgens()
        with suppress(RuntimeError):  # it needs a new thread, which an exiting Python refuses
            await self.loop.shutdown_default_executor()

    def _stop(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)
        if threading.current_thread() is not self._thread:  # garbage collection can run in it
            self._thread.join(_STOP_TIMEOUT)
