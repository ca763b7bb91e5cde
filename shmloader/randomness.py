"""The stream that the built-in steps draw from."""

from __future__ import annotations

import random
import threading
from collections.abc import Callable


class _Current(threading.local):
    seed: int | None = None
    generator: random.Random | None = None


_current = _Current()


def set_sample_seed(seed: int | None) -> None:
    _current.seed, _current.generator = seed, None


def uniform_source() -> Callable[[], float]:
    """What the built-in steps draw from: the sample's own stream if set, or else `random`."""
    if _current.generator is None:
        if _current.seed is None:
            return random.random
        _current.generator = random.Random(_current.seed)
    return _current.generator.random
