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
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

SETTINGS = "SHMLOADER_INSTALL"  # the environment variable that `enable` sets
FOLDER = os.path.dirname(os.path.abspath(__file__))


def after_import(name: str, action: Callable[[Any], None]) -> None:
    """Call `action` with a module as soon as that has been imported, which may be now."""
    if sys.modules.get(name):
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    """Lets the other finders find one module, and wraps its loader."""

    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action, self._is_searching = name, action, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True  # Python holds its import lock here
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._finish)
        return spec  # type: ignore[no-any-return]

    def _finish(self, module: ModuleType) -> None:
        # Not in `find_spec`, which libraries also call only to see whether a module exists.
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            self._action(module)


class _Loader:
    """A module's own loader, followed by an action."""

    def __init__(self, loader: Any, action: Callable[[Any], None]) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._action(module)


def _install_after_torch(text: str) -> None:
    def import_shmloader(_: ModuleType) -> None:
        import json

        if json.loads(text)["prefix"] == sys.prefix and not importlib.util.find_spec("shmloader"):
            # It is not installed, and was found in the first process's current folder.
            sys.path.append(os.path.dirname(os.path.dirname(FOLDER)))
        if importlib.util.find_spec("shmloader"):
            importlib.import_module("shmloader.torch")

    def install(module: Any) -> None:
        import json

        module.install(**json.loads(text)["options"])

    # These are two steps, because it may be shmloader.torch that is importing torch.
    after_import("shmloader.torch", lambda module: _or_warn(install, module))
    after_import("torch", lambda module: _or_warn(import_shmloader, module))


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
    if SETTINGS in os.environ:
        _install_after_torch(os.environ[SETTINGS])
    _run_shadowed()
