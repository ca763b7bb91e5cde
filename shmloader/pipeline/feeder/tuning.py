"""Learns how long samples take, how large files are, and how many workers should wait at once.

Nothing here does I/O or reads a clock.
"""

from __future__ import annotations

from ...diagnostics.usage import SlowReads
from ...memory.ring import whole_pages

_SHORTEST_WINDOW, _FEWEST_SAMPLES = 0.02, 8
_WANTED, _STRONGLY_WANTED = 0.05, 0.75  # shares of a window in which more workers were wanted
_GAIN = 1.2  # more workers must multiply the throughput by at least this
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 30.0  # seconds to wait after a step is undone
_IDLE_SECONDS = 0.5  # the count is halved after it has been too high for this long

_WAIT_WINDOW = 0.1  # seconds
_GROWING = 1.7  # reads that gain this much from one window to the next are still being tuned

# A file's room is this many times the mean file. Outside the range, it is chosen again.
_MARGIN, _TIGHTEST, _LOOSEST = 1.2, 1.1, 1.4
_USUAL_LENGTH, _LONGEST_COUNTED = 2 << 20, 32 << 20
_REMEMBERED_FILES = 256


class RunSizer:
    """Learns how long a sample takes, to make runs that last about `target` seconds.

    Long runs need fewer messages. Short runs share the work evenly and free their slots sooner.
    """

    def __init__(self, target: float) -> None:
        self._target = target
        self.seconds_each = target
        self._samples = 2.0  # that the average stands for

    def record(self, samples: int, seconds: float) -> None:
        """Update the moving average with a finished run. A longer run counts for more."""
        self._samples = self._samples / 2 + samples
        self.seconds_each += (seconds - samples * self.seconds_each) / self._samples

    def run_length(self, most: int) -> int:
        return max(1, min(most, int(self._target / max(self.seconds_each, 1e-7))))


class FileSizes:
    """Learns from the recent files how much room the next ones need."""

    def __init__(self) -> None:
        # It seldom changes, so that an extent that becomes free fits the next run.
        self.bytes_each = 0
        self._mean = 0.0
        self._files = 0  # that the mean stands for

    def record(self, lengths: list[int]) -> None:
        """Add the files of a run. One that is far above the mean counts only in part."""
        count = len(lengths)
        most = min(max(_USUAL_LENGTH, 4 * self._mean), _LONGEST_COUNTED)
        self._files = min(self._files, _REMEMBERED_FILES) + count
        self._mean += (min(sum(lengths), count * most) - count * self._mean) / self._files
        if not _TIGHTEST * self._mean < self.bytes_each <= _LOOSEST * self._mean:
            self.bytes_each = whole_pages(int(_MARGIN * self._mean))


class WaitMeter:
    """Finds the periods in which the decoders mostly wait for reads that get no faster."""

    def __init__(self) -> None:
        self._since: float | None = None  # a period starts with a wait
        self._is_waiting, self._observed, self._waited = False, 0.0, 0.0
        self._files = self._bytes = 0
        self._earlier: SlowReads | None = None  # the period before this one, if it was slow too

    def record(self, files: int, length: int) -> None:
        self._files += files
        self._bytes += length

    def observe(self, now: float, *, is_waiting: bool) -> SlowReads | None:
        """Record the state that holds from now on. Returns any such period that ends now."""
        self._waited += self._is_waiting * (now - self._observed)
        self._is_waiting, self._observed, ended = is_waiting, now, None
        if self._since is not None:
            if (elapsed := now - self._since) < _WAIT_WINDOW or self._files < _FEWEST_SAMPLES:
                return None
            if self._waited > _STRONGLY_WANTED * elapsed:
                ended = SlowReads(int(1e9 * elapsed), self._files, self._bytes)
        self._since, self._waited = now if is_waiting else None, 0.0
        self._files = self._bytes = 0
        earlier, self._earlier = self._earlier, ended
        if not (earlier and ended) or ended.files_per_second > _GROWING * earlier.files_per_second:
            return None
        self._earlier = None
        return earlier.plus(ended)


class ConcurrencyTuner:
    """Adjusts `count` between `least` and `most`, by at most one step in each window of time.

    While more workers are wanted, it multiplies their number. The throughput is `count / latency`.
    If the latency rises as much as the count, as on a disk with one head, the step is undone.
    """

    def __init__(self, least: int, most: int, now: float) -> None:
        self.count = self._least = least
        self.most = most
        self._before: tuple[int, float] | None = None  # count and throughput before a trial step
        self._try_fewer = False
        self._backoff, self._backoff_until = _FIRST_BACKOFF, now
        self._needed_at = now
        self._wanted, self._needed = False, 0.0
        self._since = self._observed = now
        self._samples = 0
        self._seconds = self._wanted_time = self._needed_time = 0.0

    def record(self, started: float, samples: int, seconds: float) -> None:
        """Add finished work to the current window, unless it started before that window."""
        if started >= self._since:
            self._samples += samples
            self._seconds += seconds

    def observe(self, now: float, *, wanted: bool, needed: float) -> int:
        """Record the state that holds from now on, and return the number of workers to use.

        `wanted` is whether more workers might help. `needed` is how many would be enough.
        """
        self._wanted_time += self._wanted * (now - self._observed)
        self._needed_time += self._needed * (now - self._observed)
        self._observed, self._wanted, self._needed = now, wanted, needed
        enough = self._samples >= max(self.count, _FEWEST_SAMPLES)
        if enough and now >= self._since + _SHORTEST_WINDOW:
            self._decide(now, now - self._since, max(self._seconds / self._samples, 1e-9))
            self._since, self._samples = now, 0
            self._seconds = self._wanted_time = self._needed_time = 0.0
        self.count = min(self.count, max(self.most, self._least))
        return self.count

    def _decide(self, now: float, elapsed: float, latency: float) -> None:
        """End a window: judge the last step, and then choose the next one."""
        throughput = self.count / latency
        first_try = self._backoff == _FIRST_BACKOFF
        if self._before and not self._was_worth_it(now, throughput):
            return
        if self._wanted_time > _WANTED * elapsed:
            self._needed_at = now
            if now >= self._backoff_until:
                is_urgent = self._wanted_time > _STRONGLY_WANTED * elapsed
                self._try(throughput, 4 if is_urgent and first_try else 2)
        elif self._needed_time > elapsed * self.count / 2:
            self._needed_at = now
        elif now > self._needed_at + _IDLE_SECONDS:
            self.count, self._needed_at = max(self._least, self.count // 2), now
            self._try_fewer, self._backoff = False, _FIRST_BACKOFF

    def _try(self, throughput: float, factor: int) -> None:
        """Take a trial step: multiply the count by `factor`, or halve it to try fewer."""
        self._try_fewer = self.count > self._least and (self._try_fewer or self.count >= self.most)
        count = max(self._least, self.count // 2) if self._try_fewer else factor * self.count
        if (count := min(count, self.most)) != self.count:
            self._before, self.count = (self.count, throughput), count

    def _was_worth_it(self, now: float, throughput: float) -> bool:
        """Return whether the trial step is kept. If it is not, undo it and back off."""
        assert self._before
        (count, earlier), self._before = self._before, None
        fewer = self.count < count
        if throughput * _GAIN > earlier if fewer else throughput > _GAIN * earlier:
            self._backoff = _FIRST_BACKOFF
            return True
        self.count, self._try_fewer = count, not fewer
        self._backoff_until = now + self._backoff
        self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF)
        return False
