"""The `repr` of an image dataset. It reads no file, and shows no URL's password or signature."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

from ...errors import hide_secrets, printable


def title(dataset: object, locations: object) -> str:
    """Return the name of a dataset's class, with its first path or URL."""
    given = locations if isinstance(locations, list) else [locations] if locations else []
    first = f" {printable(str(given[0]))!r}" if given else ""
    more = f" and {len(given) - 1} more" if len(given) > 1 else ""
    return f"{type(dataset).__name__}{first}{more}"


def summary(dataset: Any) -> str:
    # `len` would make a dataset list its samples.
    facts = [counted(len(dataset), "sample") if "_labels" in vars(dataset) else "not listed yet"]
    if isinstance(classes := getattr(dataset, "classes", None), Sized):
        facts.append(counted(len(classes), "class", "classes"))
    facts.append(hide_secrets(f"transform={getattr(dataset, 'transform', None)!r}"))
    return f"<{dataset._repr_title()}: {', '.join(facts)}>"


def counted(count: int, one: str, several: str = "") -> str:
    return f"{count} {one if count == 1 else several or one + 's'}"
