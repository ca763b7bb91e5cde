"""Runs when a Python starts, and calls `shmloader.torch.install()` once torch has been imported.

Until then it imports neither shmloader nor any other package, because a script may first set
variables such as OMP_NUM_THREADS. It may also run in an older Python that has no shmloader.
"""

from __future__ import annotations

import importlib.util
import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow the start of every Python
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

FOLDER = os.path.dirname(os.path.abspath(__file__))


def _install_after_torch() -> None:
    path = os.path.join(os.path.dirname(FOLDER), "environment.py")
    spec: Any = importlib.util.spec_from_file_location("shmloader.environment", path)
    environment = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(environment)
    text = os.environ.get(environment.SETTINGS)  # now, because the program may change it

    def settings() -> Any:
        import json

        return json.loads(text or "")

    def import_shmloader(_: ModuleType) -> None:
        if settings()["prefix"] == sys.prefix and not importlib.util.find_spec("shmloader"):
            # It is not installed, and was found in the first process's current folder.
            sys.path.append(os.path.dirname(os.path.dirname(FOLDER)))
        if importlib.util.find_spec("shmloader"):
            importlib.import_module("shmloader.torch")

    def install(module: Any) -> None:
        module.install(**settings()["options"])

    if text:  # These are two steps, because it may be shmloader.torch that is importing torch.
        environment.after_import("shmloader.torch", lambda module: _or_warn(install, module))
        environment.after_import("torch", lambda module: _or_warn(import_shmloader, module))


def _or_warn(step: Callable[[Any], None], module: ModuleType) -> None:
    """The program's own `import torch` must not fail, even if this Python's shmloader is unfit."""
    try:
        step(module)
    except Exception as error:
        import warnings

        message = f"shmloader cannot start in {sys.executable}, so PyTorch's own workers are used"
        warnings.warn(f"{message}: {error!r}", stacklevel=1)


def _run_shadowed() -> None:
    """Take this folder off `sys.path`, and run the sitecustomize that it hid, if there is one."""
    sys.path[:] = [folder for folder in sys.path if folder != FOLDER]
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _install_after_torch()
    _run_shadowed()
