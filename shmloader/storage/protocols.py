"""What the program has told fsspec, which workers in a fresh interpreter must know too."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .filesystem import is_url, protocol_of


class ProtocolSettings:
    """A snapshot of fsspec's configuration, and of its classes for some URLs. Call it to apply."""

    def __init__(self, locations: Sequence[str]) -> None:
        self._classes: dict[str, Any] = {}
        self._configuration: dict[str, Any] = {}
        if fsspec := sys.modules.get("fsspec"):
            for protocol in map(protocol_of, filter(is_url, locations)):
                with suppress(ImportError, ValueError):  # each sample then says so
                    self._classes[protocol] = fsspec.get_filesystem_class(protocol)
                    self._configuration = dict(fsspec.config.conf)

    @property
    def needs_fork(self) -> bool:
        """Whether a file system's files or its class may exist only in this process."""
        return "memory" in self._classes or any(
            kind.__module__ == "__main__" or "<locals>" in kind.__qualname__
            for kind in self._classes.values()
        )

    def __call__(self) -> None:
        for protocol, kind in self._classes.items():
            import fsspec

            fsspec.config.conf.update(self._configuration)
            fsspec.register_implementation(protocol, kind, clobber=True)
