"""Argument checks whose messages name the argument."""

from __future__ import annotations

import numbers
from collections.abc import Collection

from .errors import OptionError


def whole_number(name: str, value: object, least: int | None = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise OptionError(f"{name} must be a whole number, not {value!r}")
    if least is not None and int(value) < least:
        raise OptionError(f"{name} must be at least {least}, not {value}")
    return int(value)


def flag(name: str, value: object) -> bool:
    if value not in (True, False, None):
        raise OptionError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise OptionError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
