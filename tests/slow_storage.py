"""Real slow mounts for tests. They skip where FUSE cannot be built or mounted."""

import functools
import os
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
from support import encode, noise

from tools.benchmark import mounts

FILES = 600
JPEG = encode(noise(8, 8), "JPEG").ljust(60_000, b"\0")


@functools.cache
def _prepared(base):
    (folder := base / "slow").mkdir()
    for number in range(FILES):
        (path := folder / f"class{number % 3}" / f"{number:03}.jpg").parent.mkdir(exist_ok=True)
        path.write_bytes(JPEG)
    return mounts.build(base), folder


@contextmanager
def slow(device, tmp_path_factory):
    """A cold mount of FILES images in three classes."""
    with ExitStack() as stack:
        try:
            program, folder = _prepared(tmp_path_factory.getbasetemp())
            if not os.access("/dev/fuse", os.W_OK):
                raise OSError("/dev/fuse is not writable")
            mount = stack.enter_context(mounts.mounted(program, device, folder))
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"needs FUSE, libfuse3-dev and pkg-config: {error}")
        yield mount
