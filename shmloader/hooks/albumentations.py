"""Makes albumentations' `Normalize` of a uint8 image one table look-up.

It calls albucore's `normalize`, which treats each level alone. So that function is run once on an
image of all 256 levels, and the result is the table for every other image.
"""

from __future__ import annotations

import inspect
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..imaging import context, engines
from .patches import Function, Library, Patch, is_from

_MODULE = "albucore.functions"
_MOST_TABLES = 64

_tables: dict[object, NDArray[np.float32] | None] = {}


def _normalize(original: Function) -> Function:
    def normalize(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) == 3 and not keywords and context.lazy_images():
            image, mean, denominator = arguments
            table = _table(original, mean, denominator) if _is_colour_image(image) else None
            if table is not None:
                out = np.empty(image.shape, np.float32)
                engines.kernels.look_up(np.ascontiguousarray(image), 3, table, out, False)
                return out
        return original(*arguments, **keywords)

    return normalize


def _is_colour_image(image: Any) -> bool:
    """A grey image is one look-up already."""
    is_bytes = type(image) is np.ndarray and image.dtype == np.uint8
    return is_bytes and image.shape[2:] == (3,) and image.size > 0


def _table(original: Function, *values: Any) -> NDArray[np.float32] | None:
    """Return 256 entries for each channel, or None if the library must do the work."""
    if not all(type(each) in (np.ndarray, np.float32) for each in values):
        return None
    if any(each.size > 3 or each.dtype != np.float32 for each in values):
        return None
    key = tuple((type(each), each.shape, each.tobytes()) for each in values)
    try:
        return _tables[key]
    except KeyError:
        if len(_tables) >= _MOST_TABLES:
            _tables.clear()
        table = _tables[key] = _make_table(original, values)
        return table


def _make_table(original: Function, values: tuple[Any, ...]) -> NDArray[np.float32] | None:
    levels = np.tile(np.arange(256, dtype=np.uint8)[None, :, None], (2, 1, 3))
    try:
        with np.errstate(all="raise"):  # the library would warn for each image
            result = original(levels, *values)
    except Exception:
        return None
    is_usual = result.shape == levels.shape and result.dtype == np.float32
    return np.ascontiguousarray(result[0].T) if is_usual and result.flags.c_contiguous else None


def _why_unfit() -> str | None:
    normalize = vars(sys.modules[_MODULE]).get("normalize")
    if not is_from(normalize, "albucore"):
        return "albucore's normalize has been replaced"
    parameters = list(inspect.signature(normalize).parameters)  # type: ignore[arg-type]
    is_known = parameters == ["img", "mean", "denominator"]
    return None if is_known else "the hook is not made for this version of albucore"


def _explain() -> str:
    if reason := _why_unfit():
        return f"albumentations: runs as it is, since {reason}."
    return "albumentations: Normalize of a uint8 image is one table look-up."


LIBRARY = Library(
    _MODULE,
    _why_unfit,
    lambda: [Patch.of(sys.modules[_MODULE], "normalize", _normalize)],
    owners=lambda: [sys.modules[_MODULE]],
    explain=_explain,
    has_aliases=True,
)
