"""A loader's options, checked once."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass

from .checks import flag, one_of, whole_number
from .errors import OptionError


@dataclass(frozen=True)
class Options:
    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int
    on_error: str
    max_errors: float
    sample_timeout: float | None = None
    n_readers: int | None = None
    n_decoders: int | None = None
    read_slots: int | None = None
    batch_slots: int | None = None
    persistent_workers: bool = False
    multiprocessing_context: str | None = None

    def __post_init__(self) -> None:
        checked: dict[str, object] = {
            "batch_size": whole_number("batch_size", self.batch_size),
            "seed": whole_number("seed", self.seed, least=None),
        }
        for name in ("shuffle", "drop_last", "persistent_workers"):
            checked[name] = flag(name, getattr(self, name))
        for name in ("n_readers", "n_decoders", "read_slots", "batch_slots"):
            if (value := getattr(self, name)) is not None:
                checked[name] = whole_number(name, value)
        one_of("multiprocessing_context", self.multiprocessing_context, (None, "spawn", "fork"))
        one_of("on_error", self.on_error, ("raise", "skip", "replace"))
        checked["max_errors"] = _share_or_count("max_errors", self.max_errors)
        if self.sample_timeout is not None:
            checked["sample_timeout"] = _seconds("sample_timeout", self.sample_timeout)
        vars(self).update(checked)  # NumPy's integers become Python's, which never overflow


def _share_or_count(name: str, value: object) -> float:
    if isinstance(value, numbers.Integral):
        return whole_number(name, value, least=0)
    if isinstance(value, numbers.Real) and 0 <= float(value) <= 1:
        return float(value)
    raise OptionError(f"{name} must be a share from 0.0 to 1.0 or a whole count, not {value!r}")


def _seconds(name: str, value: object) -> float:
    if isinstance(value, numbers.Real) and 0 < float(value) < math.inf:
        return float(value)
    raise OptionError(f"{name} must be a positive number of seconds or None, not {value!r}")
