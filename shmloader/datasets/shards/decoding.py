"""Decodes a label member according to its extension, as WebDataset does, but never unpickles."""

from __future__ import annotations

import io
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from ...batch.records import UncollatedDict, UncollatedList
from ...errors import ImageError, printable


def _integer(data: bytes) -> int:
    if not -(2**63) <= (number := int(data)) < 2**63:
        raise ValueError("the number does not fit in 64 bits")
    return number


def _json(data: bytes) -> Any:
    value = json.loads(data)
    if isinstance(value, dict):
        return UncollatedDict(value)
    return UncollatedList(value) if isinstance(value, list) else value


def _array(data: bytes) -> Any:
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), _integer),
    **dict.fromkeys(("txt", "text", "transcript"), bytes.decode),
    **dict.fromkeys(("json", "jsn"), _json),
    "npy": _array,
}


def _decoder(extension: str) -> Callable[[bytes], Any] | None:
    return _DECODERS.get(extension.rpartition(".")[2])


def is_decoded(extension: str) -> bool:
    return _decoder(extension) is not None


def is_integer(extension: str) -> bool:
    return _decoder(extension) is _integer


def decode_member(extension: str, data: bytes) -> Any:
    """Return a member's value, or its bytes if the extension is unknown. Raises ImageError."""
    try:
        return (_decoder(extension) or bytes)(data)
    except Exception as error:  # NumPy's parser raises errors of several kinds
        raise ImageError(f"its .{printable(extension)} member is not valid: {error}") from None
