"""Writes an image's metadata as JSON for the cache, because loading a pickle could run code."""

from __future__ import annotations

import json
from typing import Any

from ..imaging.pillow import Data, Info


def dumps(info: Info) -> bytes:
    """Raises TypeError if a value is of a kind that Pillow's own plugins do not produce."""
    return json.dumps(_tagged(info)).encode()


def loads(data: Data) -> Info:
    return dict(_untagged(json.loads(bytes(data)))) if data else {}


def _tagged(value: Any) -> Any:
    """Return a value that JSON keeps as it is, or else a list that starts with a kind's name."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is bytes:
        return ["bytes", value.hex()]
    if kind in (tuple, list, dict):
        return [kind.__name__, *map(_tagged, value.items() if kind is dict else value)]
    if (kind.__module__, kind.__name__) == ("PIL.TiffImagePlugin", "IFDRational"):
        return ["IFDRational", _tagged(value.numerator), _tagged(value.denominator)]
    if (kind.__module__, kind.__name__) == ("PIL.PngImagePlugin", "iTXt"):
        return ["iTXt", str(value), _tagged(value.lang), _tagged(value.tkey)]
    raise TypeError(f"cannot store a {kind.__name__}")


def _untagged(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    name, items = value[0], list(map(_untagged, value[1:]))
    if name == "bytes":
        return bytes.fromhex(*items)
    if name == "IFDRational":
        from PIL.TiffImagePlugin import IFDRational

        return IFDRational(*items)
    if name == "iTXt":
        from PIL.PngImagePlugin import iTXt

        return iTXt(*items)
    return {"tuple": tuple, "list": list, "dict": dict}[name](items)
