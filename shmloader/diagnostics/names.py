"""Names a step in a report."""

from __future__ import annotations

import functools
import inspect
import os


def name_of(step: object) -> str:
    """Return a short name that leads a user to a step. It avoids `repr`, which may be slow."""
    if isinstance(step, functools.partial):
        return name_of(step.func)
    if inspect.isfunction(step) and step.__name__ == "<lambda>":
        code = step.__code__
        return f"lambda at {os.path.basename(code.co_filename)}:{code.co_firstlineno}"
    if inspect.ismethod(step):
        return f"{type(step.__self__).__name__}.{name_of(step.__func__)}"
    if inspect.isfunction(step) or inspect.isbuiltin(step) or inspect.isclass(step):
        return step.__name__
    name = type(step).__name__
    if name == "Lambda":  # ours, torchvision's and those of other libraries
        for function in filter(callable, getattr(step, "__dict__", {}).values()):
            return f"Lambda({name_of(function)})"
    return name
