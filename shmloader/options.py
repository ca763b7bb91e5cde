"""A loader's options, checked once."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from typing import Any

from .errors import OptionError

_MOST_SAMPLES = 2**62  # in an epoch, whose places must fit in an int64

RENDERERS = ("cpu", "gpu", "auto")  # the drop-in's `render`


@dataclass(frozen=True)
class Options:
    """The options of a loader, as DataLoader describes them. Invalid ones raise OptionError."""

    batch_size: int = 1
    shuffle: bool | str = False
    drop_last: bool = False
    seed: int = 0
    on_error: str = "raise"
    max_errors: float = 0.05
    sample_timeout: float | None = None
    n_readers: int | None = None
    n_decoders: int | None = None
    read_slots: int | None = None
    batch_slots: int | None = None
    persistent_workers: bool = False
    multiprocessing_context: str | BaseContext | None = None  # "spawn" or "fork", once checked
    cache: int | str | None = None  # bytes, once checked
    cache_dir: str | os.PathLike[str] | None = None  # an absolute str, once checked
    rank: int = 0
    world_size: int = 1
    backend: str = "process"
    native: bool = True
    weights: str | None = None  # only words for them; the loader holds the numbers
    num_samples: int | None = None
    with_indices: bool = False
    pad_last: bool = False

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Options:
        """Return the options among the arguments of a loader, which have the same names."""
        names = (arguments.keys() & cls.__dataclass_fields__.keys()) - {"weights"}
        return cls(**{name: arguments[name] for name in names})

    @property
    def in_threads(self) -> bool:
        return self.backend == "thread"

    @property
    def has_cache(self) -> bool:
        return self.cache != 0 and bool(self.cache or self.cache_dir)

    def __post_init__(self) -> None:
        checked: dict[str, object] = {
            "batch_size": whole_number("batch_size", self.batch_size),
            "seed": whole_number("seed", self.seed, least=None),
            "rank": whole_number("rank", self.rank, least=0),
            "world_size": whole_number("world_size", self.world_size),
        }
        if self.rank >= self.world_size:
            raise OptionError(f"rank must be below world_size={self.world_size}, not {self.rank}")
        if not isinstance(self.shuffle, str):
            checked["shuffle"] = flag("shuffle", self.shuffle)
        elif self.shuffle != "blocks":
            raise OptionError(f'shuffle must be True, False or "blocks", not {self.shuffle!r}')
        for name in ("drop_last", "persistent_workers", "native", "with_indices", "pad_last"):
            checked[name] = flag(name, getattr(self, name))
        for name in ("n_readers", "n_decoders", "read_slots", "batch_slots", "num_samples"):
            if (value := getattr(self, name)) is not None:
                checked[name] = whole_number(name, value)
        if (self.num_samples or 0) > _MOST_SAMPLES:
            raise OptionError(f"num_samples must be at most 2**62, not {self.num_samples}")
        checked["multiprocessing_context"] = _start_method(self.multiprocessing_context)
        one_of("backend", self.backend, ("process", "thread"))
        if self.in_threads and self.multiprocessing_context:
            raise OptionError('multiprocessing_context cannot be used with backend="thread"')
        one_of("on_error", self.on_error, ("raise", "skip", "replace"))
        checked["max_errors"] = _share_or_count("max_errors", self.max_errors)
        if self.sample_timeout is not None:
            checked["sample_timeout"] = _seconds("sample_timeout", self.sample_timeout)
        if self.cache is not None:
            checked["cache"] = _bytes("cache", self.cache)
        if self.cache_dir is not None:
            checked["cache_dir"] = folder_path("cache_dir", self.cache_dir)
        vars(self).update(checked)  # NumPy's integers become Python's, which never overflow


def _start_method(context: str | BaseContext | None) -> str | None:
    """Return "spawn", "fork" or None for a context or its name, or raise OptionError."""
    method = context.get_start_method() if isinstance(context, BaseContext) else context
    one_of("multiprocessing_context", method, (None, "spawn", "fork", "forkserver"))
    # Our "spawn" is a fork server: one fresh interpreter, from which all workers are forked.
    return "spawn" if method == "forkserver" else method


def _share_or_count(name: str, value: object) -> float:
    """Return `value` as an int count or a float share, or raise OptionError."""
    if isinstance(value, numbers.Integral):
        return whole_number(name, value, least=0)
    if isinstance(value, numbers.Real) and 0 <= float(value) <= 1:
        return float(value)
    raise OptionError(f"{name} must be a share from 0.0 to 1.0 or a whole number, not {value!r}")


def _bytes(name: str, value: object) -> int:
    """Return the bytes in a number or in a size such as "8GB", or raise OptionError."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        if value == 0 or 1 <= float(value) < math.inf:
            return int(float(value))
    elif match := re.fullmatch(r"(\d+\.?\d*) ?(?:([KMGT])(I?)B?|B)", str(value).upper()):
        power = " KMGT".index(match[2] or " ")
        return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
    raise OptionError(f'{name} must be a size such as "8GB" or a number of bytes, not {value!r}')


def _seconds(name: str, value: object) -> float:
    if isinstance(value, numbers.Real) and 0 < float(value) < math.inf:
        return float(value)
    raise OptionError(f"{name} must be a positive number of seconds or None, not {value!r}")


def whole_number(name: str, value: object, least: int | None = 1) -> int:
    """Return `value` as an int, or raise OptionError if it is not one or is below `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise OptionError(f"{name} must be a whole number, not {value!r}")
    if least is not None and int(value) < least:
        raise OptionError(f"{name} must be at least {least}, not {value}")
    return int(value)


def folder_path(name: str, value: object) -> str:
    """Return the absolute path of a local folder, or raise OptionError."""
    path = os.fsdecode(value) if isinstance(value, str | bytes | os.PathLike) else ""
    if not path or "://" in path or "\0" in path:
        raise OptionError(f"{name} must be the path of a folder on this machine, not {value!r}")
    return os.path.abspath(os.path.expanduser(path))


def flag(name: str, value: object) -> bool:
    """Return `value` as a bool, or raise OptionError. None counts as False."""
    if value not in (True, False, None):
        raise OptionError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    """Raise OptionError unless `value` is one of `choices`."""
    if value not in list(choices):
        raise OptionError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
