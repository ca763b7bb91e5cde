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
    os.environ[SETTINGS] = json.dumps({"options": options, "prefix": sys.prefix})
    os.environ["PYTHONPATH"] = os.pathsep.join([FOLDER, *_other_folders()])


def disable() -> None:
    """Undo `enable`."""
    os.environ.pop(SETTINGS, None)
    if folders := _other_folders():
        os.environ["PYTHONPATH"] = os.pathsep.join(folders)
    else:
        os.environ.pop("PYTHONPATH", None)


def _other_folders() -> list[str]:
    path = os.environ.get("PYTHONPATH")
    return [folder for folder in path.split(os.pathsep) if folder != FOLDER] if path else []
