"""Mounts a folder behind a slow network or hard disk, and limits the memory that may cache it."""

from __future__ import annotations

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

DEVICES = ("network", "disk")


def build(folder: Path) -> Path:
    """Compile the mount's program into `folder`. It needs libfuse3-dev and pkg-config."""
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "fuse3"], text=True)
    source, program = Path(__file__).with_name("slow_mount.c"), folder / "slow_mount"
    subprocess.run(["cc", "-O2", source, *flags.split(), "-o", program], check=True)
    return program


@dataclass
class Mount:
    path: Path
    bytes_served: int = 0  # it is set when the mount ends


@contextmanager
def mounted(program: Path, device: str, folder: Path) -> Iterator[Mount]:
    """A new mount, of which nothing is in the page cache."""
    with (
        tempfile.TemporaryDirectory() as point,
        subprocess.Popen([program, device, folder, point], stdout=subprocess.PIPE) as server,
    ):
        try:
            while not os.path.ismount(point):
                if server.poll() is not None:
                    raise OSError("Cannot mount a FUSE file system here")
                time.sleep(0.01)
            yield (mount := Mount(Path(point)))
        finally:
            server.terminate()
        mount.bytes_served = int(server.communicate()[0])


@contextmanager
def memory_group(limit: int) -> Iterator[Path]:
    """A new cgroup below this process's own. It gives the file to which a member writes its id."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = {controllers: group.lstrip("/") for _, controllers, group in lines}
    controller = "memory" if "memory" in own else ""  # version 1 has a tree for each
    (group := Path("/sys/fs/cgroup", controller, own[controller], f"bench-{os.getpid()}")).mkdir()
    try:
        (group / ("memory.limit_in_bytes" if controller else "memory.max")).write_text(str(limit))
        yield group / "cgroup.procs"
    finally:
        group.rmdir()
