"""Makes each Python that this process starts call `shmloader.torch.install()`.

`startup/sitecustomize.py` loads this file by its path, before any package may be imported. So it
imports nothing of shmloader's, and nothing that would slow the start of every Python.
"""

from __future__ import annotations

import importlib.util
import os
import sys

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

SETTINGS = "SHMLOADER_INSTALL"  # the environment variable that `enable` sets
REPORT = "SHMLOADER_REPORT"  # the one behind `shmloader run --report`
FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")  # for PYTHONPATH


def settings() -> dict[str, Any]:
    """Return what `enable` has left in the environment, which may be nothing."""
    import json

    return dict(json.loads(os.environ.get(SETTINGS, "{}")))


def enable(options: Mapping[str, Any]) -> None:
    """Set the environment variables. `options` are the arguments for `install`."""
    import json

    # Whether PYTHONPATH was set to nothing, and not unset, before the first call.
    was_empty = os.environ.get("PYTHONPATH") == "" or settings().get("was_empty")
    os.environ[SETTINGS] = json.dumps(
        {"options": options, "prefix": sys.prefix, "was_empty": was_empty}
    )
    os.environ["PYTHONPATH"] = os.pathsep.join([FOLDER, *_other_folders()])


def disable() -> None:
    """Undo `enable`."""
    if SETTINGS not in os.environ:
        return
    if _other_folders() or settings().get("was_empty"):
        os.environ["PYTHONPATH"] = os.pathsep.join(_other_folders())
    else:
        os.environ.pop("PYTHONPATH", None)
    del os.environ[SETTINGS]


def _other_folders() -> list[str]:
    path = os.environ.get("PYTHONPATH")
    return [folder for folder in path.split(os.pathsep) if folder != FOLDER] if path else []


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
