"""Makes each Python that this process starts call `shmloader.torch.install()`.

This folder goes on PYTHONPATH, where Python finds its `sitecustomize`. Keep no other module here.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from .sitecustomize import FOLDER, SETTINGS

REPORT = "SHMLOADER_REPORT"  # the environment variable behind `shmloader run --report`


def enable(options: Mapping[str, Any]) -> None:
    """Set the environment variables. `options` are the arguments for `install`."""
    was_empty = os.environ.get("PYTHONPATH") == "" or _was_empty()
    settings = {"options": options, "prefix": sys.prefix, "was_empty": was_empty}
    os.environ[SETTINGS] = json.dumps(settings)
    os.environ["PYTHONPATH"] = os.pathsep.join([FOLDER, *_other_folders()])


def disable() -> None:
    """Undo `enable`."""
    if SETTINGS not in os.environ:
        return
    if _other_folders() or _was_empty():
        os.environ["PYTHONPATH"] = os.pathsep.join(_other_folders())
    else:
        os.environ.pop("PYTHONPATH", None)
    del os.environ[SETTINGS]


def _was_empty() -> bool:
    """Return whether PYTHONPATH was set to nothing, and not unset, before the first `enable`."""
    return bool(json.loads(os.environ.get(SETTINGS, "{}")).get("was_empty"))


def _other_folders() -> list[str]:
    path = os.environ.get("PYTHONPATH")
    return [folder for folder in path.split(os.pathsep) if folder != FOLDER] if path else []
