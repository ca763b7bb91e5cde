"""Lets pickles from release 1 load, although the classes and attributes in them have new names."""

from __future__ import annotations

import sys
import types
from typing import Any


def moved(old_module: str, **classes: type) -> None:
    """Register a module that has gone from this package, with the classes under their old names."""
    module = types.ModuleType(f"shmloader.{old_module}")
    vars(module).update(classes)
    sys.modules[module.__name__] = module


def renamed(state: dict[str, Any], **new_names: str) -> dict[str, Any]:
    """Return an object's pickled attributes, with each old name replaced by its new one."""
    return {new_names.get(name, name): value for name, value in state.items()}
