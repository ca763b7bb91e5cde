"""Finds how many workers should wait on storage at once. It does no I/O and reads no clock.

While more are wanted it multiplies their number. They get through `count / latency` samples a
second, so if the latency rises as much, as on a disk with one head, the step is taken back.
"""

from __future__ import annotations

_SHORTEST_WINDOW, _FEWEST_SAMPLES = 0.02, 8
_WANTED, _DESPERATE = 0.05, 0.75  # shares of a window
_GAIN = 1.2  # the least that twice the workers must bring
_FIRST_REST, _LONGEST_REST = 0.05, 30.0  # seconds after a step that was taken back
_IDLE_PATIENCE = 0.5


class ConcurrencyTuner:
    def __init__(self, least: int, most: int, now: float) -> None:
        self.count = self._least = least
        self.most = most
        self._before: tuple[int, float] | None = None  # count and throughput, while on trial
        self._try_fewer = False
        self._rest, self._rest_until = _FIRST_REST, now
        self._needed_at = now
        self._wanted, self._needed = False, 0.0
        self._since = self._observed = now
        self._samples = 0
        self._seconds = self._wanted_time = self._needed_time = 0.0

    def record(self, started: float, samples: int, seconds: float) -> None:
        if started >= self._since:
            self._samples += samples
            self._seconds += seconds

    def observe(self, now: float, *, wanted: bool, needed: float) -> int:
        """Note the state from now on, and return the count.

        `wanted`: more might help. `needed`: how many would be enough.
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
        throughput = self.count / latency
        first_try = self._rest == _FIRST_REST
        if self._before and not self._was_worth_it(now, throughput):
            return
        if self._wanted_time > _WANTED * elapsed:
            self._needed_at = now
            if now >= self._rest_until:
                self._try(
                    throughput, 4 if self._wanted_time > _DESPERATE * elapsed and first_try else 2
                )
        elif self._needed_time > elapsed * self.count / 2:
            self._needed_at = now
        elif now > self._needed_at + _IDLE_PATIENCE:
            self.count, self._needed_at = max(self._least, self.count // 2), now
            self._try_fewer, self._rest = False, _FIRST_REST

    def _try(self, throughput: float, factor: int) -> None:
        self._try_fewer = self.count > self._least and (self._try_fewer or self.count >= self.most)
        count = max(self._least, self.count // 2) if self._try_fewer else factor * self.count
        if (count := min(count, self.most)) != self.count:
            self._before, self.count = (self.count, throughput), count

    def _was_worth_it(self, now: float, throughput: float) -> bool:
        assert self._before
        (count, earlier), self._before = self._before, None
        fewer = self.count < count
        if throughput * _GAIN > earlier if fewer else throughput > _GAIN * earlier:
            self._rest = _FIRST_REST
            return True
        self.count, self._try_fewer = count, not fewer
        self._rest_until, self._rest = now + self._rest, min(2 * self._rest, _LONGEST_REST)
        return False
