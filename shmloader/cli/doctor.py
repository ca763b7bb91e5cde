"""Show which engines, CPU features and memory are available, and how to get what is missing."""

from __future__ import annotations

import argparse
import io
import os
import platform
import sysconfig
from collections.abc import Iterator

import numpy as np
import PIL
from PIL import Image

from .. import __version__, system
from ..imaging import engines, native, pillow
from ..imaging.plan import Conversion, Form, Plan
from ..loader import DataLoader

_WRONG_PIXELS = 'DIFFERS FROM PILLOW: pass engine="pillow", or native=False to the drop-in'
_WRONG_DATA = "DELIVERED WRONG DATA"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing, because this command has no arguments."""


def run(arguments: argparse.Namespace) -> int:
    failed = False
    for name, finding in _findings():
        failed |= finding in (_WRONG_PIXELS, _WRONG_DATA)
        print(f"{name:<15}{finding}", flush=True)
    if not engines.HAS_JPEG:
        print(f"\nPillow will be used instead, which is slower. {engines.install_advice()}")
    return int(failed)


def _findings() -> Iterator[tuple[str, str]]:
    """Yield (name, finding) for each line of the report."""
    yield "Package", f"{__version__} in {engines.PACKAGE}"
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield "GIL", _gil()
    yield "Pillow engine", f"available (Pillow {PIL.__version__}, NumPy {np.__version__})"
    yield "Native engine", "available: resize, PNG" if engines.HAS_KERNELS else "not built"
    yield "Native JPEG", f"available ({_turbo_version()})" if engines.HAS_JPEG else "not available"
    if engines.HAS_KERNELS:
        vectors = "NEON" if platform.machine() in ("aarch64", "arm64") else "AVX2"
        yield vectors, "in use" if engines.simd else "not on this CPU; the kernels run in plain C"
        yield "PNG test", _compare("PNG")
    if engines.HAS_JPEG:
        yield "JPEG test", _compare("JPEG")
    yield "CPUs", f"{system.cpu_share()} for this process, of {os.cpu_count()}"
    yield "Memory", f"{system.available_memory() / 2**30:.1f} GiB available"
    if (free := system.free_shared_memory()) is not None:
        yield "/dev/shm", f"{free / 2**20:,.0f} MiB free; a larger ring uses ordinary memory"
    for name, backend in (("Workers", "process"), ("Threads", "thread")):
        batches = [batch.tolist() for batch in DataLoader([1, 2, 3], 2, backend=backend)]
        works = batches == [[1, 2], [3]]
        yield name, "start, deliver and stop" if works else _WRONG_DATA


def _compare(format: str) -> str:
    """Decode, crop and resize a small image with both engines, and say whether they agree."""
    file = io.BytesIO()
    noise = np.random.default_rng(0).integers(0, 256, (80, 96, 3), np.uint8)
    Image.fromarray(noise).save(file, format)
    data, whole = file.getvalue(), Plan.whole(96, 80)
    x, y = whole.x.cropped(21, 50).resized(32), whole.y.cropped(19, 40).resized(32)
    encoded, image = native.recognise(data, False), pillow.decode(data, False)
    # On some CPUs, Pillow's resize may round a level differently.
    for plan, allowed in ((whole, 0), (Plan(x, y, Image.Resampling.BILINEAR), 1)):
        expected = np.asarray(pillow.render(image, plan), int)
        ours = np.empty(expected.shape, np.uint8)
        if not encoded or not native.write(encoded, plan, ours, Conversion(Form.HWC)):
            return "the native engine declined the file, so Pillow will do the decoding"
        if np.abs(ours - expected).max() > allowed:
            return _WRONG_PIXELS
    return "decoded natively, and matches Pillow"


def _gil() -> str:
    if not system.has_gil():
        return "off: Python code runs in parallel in threads"
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "on, though this Python is free-threaded: an import or PYTHON_GIL turned it on"
    return "on: Python code runs in parallel only in processes"


def _turbo_version() -> str:
    number = engines.jpeg.LIBJPEG_TURBO_VERSION_NUMBER
    return f"libjpeg-turbo {number // 10**6}.{number // 1000 % 1000}.{number % 1000}"
