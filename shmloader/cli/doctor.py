"""Show which engines, CPU features and memory are available, and how to get what is missing."""

from __future__ import annotations

import argparse
import os
import platform
import shutil
from collections.abc import Iterator

import numpy as np
import PIL

from .. import system
from ..imaging import engines
from ..loader import DataLoader

_SHM = "/dev/shm"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(arguments: argparse.Namespace) -> int:
    for name, finding in _findings():
        print(f"{name:<15}{finding}", flush=True)
    if not engines.HAS_JPEG:
        print(f"\nPillow will stand in, more slowly. {engines.how_to_complete()}")
    return 0


def _findings() -> Iterator[tuple[str, str]]:
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield "Pillow engine", f"available (Pillow {PIL.__version__}, NumPy {np.__version__})"
    yield "Native engine", "available: resize, PNG" if engines.HAS_KERNELS else "not built"
    yield "Native JPEG", f"available ({_turbo_version()})" if engines.HAS_JPEG else "not available"
    if engines.HAS_KERNELS:
        yield "AVX2", "in use" if engines.avx2 else "not on this CPU; the kernels run in plain C"
    yield "CPUs", f"{system.cpu_share()} for this process, of {os.cpu_count()}"
    yield "Memory", f"{system.available_memory() / 2**30:.1f} GiB available"
    free = (
        f"{shutil.disk_usage(_SHM).free / 2**20:,.0f} MiB free" if os.path.isdir(_SHM) else "absent"
    )
    yield _SHM, f"{free}; a ring that does not fit there uses ordinary memory"
    works = [batch.tolist() for batch in DataLoader([1, 2, 3], 2)] == [[1, 2], [3]]
    yield "Workers", "start, deliver and stop" if works else "DELIVERED WRONG DATA"


def _turbo_version() -> str:
    number = engines.jpeg.LIBJPEG_TURBO_VERSION_NUMBER
    return f"libjpeg-turbo {number // 10**6}.{number // 1000 % 1000}.{number % 1000}"
