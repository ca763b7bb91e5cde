"""Decides which files are prefetched, and when all are swept. It runs in the training process.

It does nothing until the workers report that they wait for storage. A wrong decision can only waste
a read, since the dataset still opens its files itself.
"""

from __future__ import annotations

import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import system
from ..datasets.readers import PathOf, given_paths
from ..diagnostics.counters import EpochCounters
from ..diagnostics.usage import SlowReads
from ..storage import files
from ..storage.opens import Opened, plain_key

if TYPE_CHECKING:
    from .rules import Rule
    from .sweep import Sweep

_REMEMBERED, _ENOUGH = 16, 3  # samples to learn from
_FREE_TRIES, _LEARNING_SHARE = 6, 0.03  # later tries take at most this share of the time
# Whether prefetching still helps is checked after this many samples, and then after ever more.
_FIRST_SPAN, _GROWTH = 1024, 4
_PROBES, _COLD_FILES = 6, 2  # any one read may be late on a busy machine
_COLD = 0.0003  # seconds that a cold file must take at least
_STALE = 1.0  # seconds after a sweep, in which the workers may still report earlier waits

_DISK_FILES, _DISK_BYTES = 1000, 150e6  # a second: at most at random, and when read in order
# The loop may end early. So a sweep starts only when the wait has cost this share of the time
# that it will take beyond one second.
_PATIENCE = 0.2
_LONGEST_TURN = 30.0  # seconds; then a batch is delivered, since other ranks may wait for this one
_LOCK_CHECK = 0.02  # seconds
_MEMORY_SHARE, _MEMORY_KEPT = 0.8, 256 << 20


class Subject(NamedTuple):
    """What a Planner must know of a loader."""

    dataset: Any
    known_paths: PathOf | None  # if nothing has to be learnt
    keys_used: Callable[[], Sequence[Any] | None]  # by the epoch, if they are known
    reserved: int = 0  # bytes of memory that the loader may yet take


class Planner:
    """The state of one epoch's prefetching."""

    def __init__(self, loader: Subject, counters: EpochCounters) -> None:
        self._loader, self._counters = loader, counters
        self._rule: Rule | None = None
        self._samples: deque[Opened] = deque(maxlen=_REMEMBERED)
        self._tries, self._next_try = 0, 0.0
        self._span, self._left = _FIRST_SPAN, 0  # numbers of samples
        self._reads: SlowReads | None = None  # the latest, unless `sweep` has seen them
        self._waited, self._least_wait = 0.0, 0.0  # seconds
        self._sweep: Sweep | None = None

    # Prefetching

    @property
    def prefetches(self) -> bool:
        return self._left > 0

    def observe(self, opened: list[Opened], upcoming: Callable[[], Sequence[Any]]) -> None:
        """Learn from samples that have waited. `upcoming` gives keys that are still to load."""
        self._samples += opened
        started = time.monotonic()
        if len(self._samples) < _ENOUGH or started < self._next_try:
            return
        is_right = all(set(each.paths) == set(self._paths(each.key)) for each in opened)
        if is_right and self.prefetches:
            return
        if not (is_right or self._loader.known_paths):
            self._learn()
        if not self.prefetches:
            self._renew(upcoming())
        self._tries += 1
        if self._tries >= _FREE_TRIES:
            self._next_try = started + (time.monotonic() - started) / _LEARNING_SHARE

    def paths_for(self, keys: Sequence[Any]) -> list[str]:
        """Return the files to prefetch for a batch. Call it once for each, while `prefetches`."""
        self._left -= len(keys)
        if not self.prefetches:
            self._renew(keys)
        return [path for key in keys for path in self._paths(key)]

    def _learn(self) -> None:
        from .rules import learn

        earlier, self._rule = self._rule, learn(self._loader.dataset, list(self._samples))
        if earlier and len(self._rule.patterns) > len(earlier.patterns):
            self._sweep = None  # it would miss some files
        # A dataset that opens one large file again and again has no paths to learn.
        has_failed = not self._rule.patterns and len({each.paths for each in self._samples}) > 1
        self._counters.paths_learnt = self._counters.paths_learnt or (False if has_failed else None)

    def _paths(self, key: Any) -> list[str]:
        with suppress(Exception):
            if self._loader.known_paths:
                return list(map(os.fsdecode, given_paths(self._loader.known_paths, key)))
            if self._rule and (plain := plain_key(key)) is not None:
                return self._rule(plain)
        return []

    def _renew(self, unread: Sequence[Any]) -> None:
        if self._helps(unread):
            self._left, self._span = self._span, _GROWTH * self._span
            self._counters.paths_learnt = True if self._rule else None

    def _helps(self, keys: Sequence[Any]) -> bool:
        """Return whether files are slower before they have been read than after.

        They are not if the samples wait for something else, or if the mount keeps no cache.
        """
        paths = (path for key in keys[::-1][:_PROBES] for path in self._paths(key))
        cold = (path for path in paths if _seconds_to_start(path) > _cold_seconds(path))
        return len(list(itertools.islice(cold, _COLD_FILES))) >= min(_COLD_FILES, len(keys) or 1)

    # Sweeping

    def note_slow_reads(self, reads: SlowReads) -> None:
        self._reads = reads
        self._waited += reads.nanoseconds / 1e9

    @property
    def may_sweep(self) -> bool:
        """Whether reads are as slow as a disk's, and more of them at once have not helped."""
        has_ended = self._sweep and self._sweep.has_ended
        return bool(self._reads and not has_ended and self._reads.files_per_second < _DISK_FILES)

    def sweep(self, pause: Callable[[], Any], check: Callable[[], None]) -> bool:
        """Take one turn of the sweep, or wait for another process's. Returns whether it did.

        That happens within the block `pause()`. `check` is called often, and may raise.
        """
        reads, self._reads, started = self._reads, None, time.monotonic()
        assert reads
        keys = self._loader.keys_used()
        first = [
            path for key in itertools.islice(keys or (), _REMEMBERED) for path in self._paths(key)
        ]
        if not keys or (device := _device_of(first)) is None:
            return False
        estimate = len(keys) * len(first) / min(len(keys), _REMEMBERED) * reads.bytes / reads.files
        is_due = self._waited >= max(self._least_wait, _PATIENCE * (estimate / _DISK_BYTES - 1))

        def must_stop() -> bool:
            check()
            return time.monotonic() > started + _LONGEST_TURN

        with system.machine_lock(name := f"shmloader-sweep-{device}") as is_ours:
            if is_ours and not (is_due and (self._sweep or estimate <= self._room())):
                return False
            with pause(), self._counted():
                if is_ours:
                    self._take_turn(keys, reads.files_per_second, must_stop)
                else:
                    _wait_for_lock(name, must_stop)
        return True

    def _take_turn(self, keys: Iterable[Any], speed: float, must_stop: Callable[[], bool]) -> None:
        from .sweep import Sweep  # tqdm is slow to import

        sweep = self._sweep = self._sweep or Sweep(map(self._paths, keys), self._room)
        before = sweep.bytes_read
        try:
            if not sweep.take_turn(speed, must_stop):
                self._least_wait = _GROWTH * (self._waited + 1)
        finally:
            self._counters.swept_bytes += sweep.bytes_read - before
        if sweep.has_ended and sweep.bytes_read:
            self._left, self._next_try = 0, time.monotonic() + _STALE

    @contextmanager
    def _counted(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._counters.sweep_seconds += time.monotonic() - started
        self._reads = None

    def _room(self) -> int:
        free = system.available_memory() - self._loader.reserved
        return int(_MEMORY_SHARE * free) - _MEMORY_KEPT


def _wait_for_lock(name: str, must_stop: Callable[[], bool]) -> None:
    while not must_stop():
        time.sleep(_LOCK_CHECK)
        with system.machine_lock(name) as is_free:
            if is_free:
                return


def _cold_seconds(read_already: str) -> float:
    return 3 * _seconds_to_start(read_already) + _COLD


def _seconds_to_start(path: str) -> float:
    """Return how long it takes to read the start of a file, or 0 if that fails."""
    started = time.perf_counter()
    with suppress(OSError, ValueError):
        if files.pull(path, most=1):
            return time.perf_counter() - started
    return 0.0


def _device_of(paths: list[str]) -> int | None:
    for path in paths:
        with suppress(OSError, ValueError):
            return os.stat(path).st_dev
    return None
