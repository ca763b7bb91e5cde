"""Decides which files are prefetched, and when all are swept. It runs in the training process.

It does nothing until the workers report that they wait for storage. A wrong decision can only waste
a read, since the dataset still opens its files itself.
"""

from __future__ import annotations

import itertools
import os
import time
import zlib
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
_LONGEST_TRY = 0.1  # seconds of CPU time
_SMALL_FILE = 1 << 20  # bytes; a larger one is prefetched only if samples read most of it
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
_LONGEST_WAIT = 4  # times a sweep's estimate; the process that has the lock may be suspended
_LOCK_CHECK = 0.02  # seconds
_MEMORY_SHARE, _MEMORY_KEPT = 0.8, 256 << 20


class Subject(NamedTuple):
    """What a Planner must know of a loader."""

    dataset: Any
    known_paths: PathOf | None  # if nothing has to be learnt
    keys_used: Callable[[], Sequence[Any] | None]  # by the epoch, if they are known
    reserved: int = 0  # bytes of memory that the loader may yet take


class _LearningTime:
    """The CPU time for learning. All loaders and epochs share it, as a try may fail in each."""

    def __init__(self) -> None:
        self._paid_until = 0.0

    @property
    def is_left(self) -> bool:
        return self._paid_until < time.monotonic() + _LONGEST_TRY / _LEARNING_SHARE

    def spend(self, seconds: float) -> None:
        self._paid_until = max(self._paid_until, time.monotonic()) + seconds / _LEARNING_SHARE


_learning_time = _LearningTime()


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
        if not (is_right or self._loader.known_paths) and _learning_time.is_left:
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

        earlier, started = self._rule, time.thread_time()
        self._rule = learn(self._loader.dataset, list(self._samples), _LONGEST_TRY)
        _learning_time.spend(time.thread_time() - started)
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
        if self._reads_whole_files() and self._helps(unread):
            self._left, self._span = self._span, _GROWTH * self._span
            self._counters.paths_learnt = True if self._rule else None

    def _reads_whole_files(self) -> bool:
        """Return False if the samples take only a part of large files, as from a volume."""
        needed = present = 0.0
        for sample in list(self._samples)[-_ENOUGH:]:
            with suppress(OSError, ValueError):
                size = sum(map(os.path.getsize, sample.paths))
                needed += min(size, sample.bytes_read + _SMALL_FILE * len(sample.paths) / 2)
                present += size
        return 2 * needed >= present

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
        reads, self._reads = self._reads, None
        assert reads
        keys = self._loader.keys_used() or ()
        some = list(map(self._paths, itertools.islice(keys, _REMEMBERED)))
        if not (lock := _lock_name([path for paths in some for path in paths])):
            return False
        size = len(keys) * sum(map(len, some)) / len(some) * reads.bytes / reads.files
        if not self._sweep and size > self._room():
            return False
        is_due = self._waited >= max(self._least_wait, _PATIENCE * (size / _DISK_BYTES - 1))
        wait_left = _LONGEST_WAIT * (size / _DISK_BYTES + 1) - self._counters.sweep_seconds
        with system.machine_lock(lock) as is_ours:
            seconds = _LONGEST_TURN if is_ours else min(_LONGEST_TURN, wait_left)
            if not (is_due if is_ours else wait_left > 0):
                return False
            deadline = time.monotonic() + seconds

            def must_stop() -> bool:
                check()
                return time.monotonic() > deadline

            with pause(), self._counted():
                if is_ours:
                    self._take_turn(keys, reads.files_per_second, must_stop)
                else:
                    _wait_for_lock(lock, must_stop)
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


def _lock_name(paths: list[str]) -> str | None:
    """Return a name for the disk and the job. Ranks share a port, and other programs the files."""
    for path in paths:
        with suppress(OSError, ValueError):
            job = os.environ.get("MASTER_PORT") or zlib.crc32(os.fsencode(path))
            return f"shmloader-sweep-{os.stat(path).st_dev}-{job}"
    return None
