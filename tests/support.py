"""Datasets, images and checks that the tests share."""

import io
import os
import re
import subprocess
import sys
import tarfile
import textwrap
import time
import uuid
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
from leaks import descriptors as descriptors
from leaks import resources as resources
from leaks import workers as workers
from PIL import Image

from shmloader import DataLoader, ImageFolder, SequentialLoader
from shmloader import transforms as T

REPO = Path(__file__).parent.parent
SHARED = REPO.parent / "shared" / "data"

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def __getattr__(name):
    """Make `needs_shared` on demand. Hundreds of scripts import this file, and need no pytest."""
    if name != "needs_shared":
        raise AttributeError(name)
    import pytest

    return pytest.mark.skipif(not SHARED.is_dir(), reason="needs the real images")


def Threaded(*arguments, **options):
    return DataLoader(*arguments, **options, backend="thread")


def augment(size=16):
    return T.Compose(
        [T.RandomResizedCrop(size), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)]
    )


def noise(width, height, seed=0, channels=3):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)
    return Image.fromarray(pixels[..., 0] if channels == 1 else pixels)


def photo(width, height, seed=0):
    smooth = noise(width // 8 + 2, height // 8 + 2, seed).resize((width, height))
    return Image.blend(smooth, noise(width, height, seed + 1), 0.1)


def encode(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


class Numbers:
    """Sample i is (an array full of i, i), by way of `read` and `decode`."""

    def __init__(self, size, width=64):
        self.size, self.width = size, width

    def __len__(self):
        return self.size

    def read(self, i):
        return str(i).encode()

    def decode(self, i, data):
        return np.full(self.width, int(data), np.int32), i


class Pictures(Numbers):
    """The same samples, by way of a PNG, so that a cache has something to keep."""

    side = 4

    def read(self, i):
        return encode(Image.new("RGB", (self.side,) * 2, (*divmod(i, 256), 0)), "PNG")

    def decode(self, i, data):
        high, low, _ = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))[0, 0].tolist()
        return super().decode(i, 256 * high + low)


class Computed:
    """Sample i is `function(i)`, by way of `__getitem__`."""

    def __init__(self, size, function):
        self.size, self.function = size, function

    def __len__(self):
        return self.size

    def __getitem__(self, i):
        return self.function(i)


def frozen(value):
    """A comparable copy of a batch, with its dtypes and shapes."""
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, value.tobytes()
    if isinstance(value, dict):
        return {key: frozen(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return type(value).__name__, [frozen(item) for item in value]
    return value


def epochs(loader, count=1):
    with loader:
        return [[frozen(batch) for batch in loader] for _ in range(count)]


def labels(batches):
    return [label for batch in batches for label in batch[1].tolist()]


def count_warnings(caught, pattern):
    """`pytest.warns` also records what depends on the machine, such as a warning about `fork`."""
    return sum(bool(re.search(pattern, str(warning.message))) for warning in caught)


def mapping_of(array):
    """The file behind the array's memory, as the kernel lists it, and its permissions."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, _, _, _, *name = line.split()
        low, high = (int(address, 16) for address in span.split("-"))
        if low <= array.ctypes.data < high:
            return " ".join(name), permissions
    raise AssertionError("not mapped")


def is_shared(array):
    return mapping_of(array)[1].endswith("s")


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def marked_processes(mark):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TEST_MARK") == mark:
                found.append(process)
    return found


# With Python's own threshold, the collector takes a fifth of the time of `import torch`.
FEWER_COLLECTIONS = "import gc; gc.set_threshold(50_000)"

PRELUDE = f"""
{FEWER_COLLECTIONS}
import os, signal, sys, threading, time, warnings
from pathlib import Path
warnings.filterwarnings("ignore", "Starting the workers took")
warnings.filterwarnings("ignore", "Pillow is used in place of")
warnings.filterwarnings("ignore", ".*GIL.* to load module 'triton")  # torchvision imports it
import numpy as np
from shmloader import *
from shmloader import transforms as T
from support import *
from leaks import mark_shared_memory
mark_shared_memory()
"""


def script(source, *arguments, prefix=()):
    """A running script, which has the names of this file and of shmloader."""
    command = [*prefix, sys.executable, "-c", PRELUDE + textwrap.dedent(source), *arguments]
    return program(*command, PYTHONPATH=os.pathsep.join([str(REPO), str(REPO / "tests")]))


@contextmanager
def program(*command, cwd=None, **environment):
    """A running program, in a group of its own. None of its processes may outlive it."""
    mark = uuid.uuid4().hex
    with subprocess.Popen(
        list(map(str, command)),
        env=os.environ | {"TEST_MARK": mark, "PYTHONPATH": str(REPO)} | environment,
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
            wait_until(lambda: not marked_processes(mark), 10)
        finally:
            for left in marked_processes(mark):
                with suppress(psutil.Error):
                    left.kill()


def run_script(source, *arguments, prefix=()):
    """What the program prints. It must succeed in time, with nothing on stderr."""
    with script(source, *arguments, prefix=prefix) as process:
        out, err = process.communicate(timeout=90)
    assert (process.returncode, err) == (0, ""), err
    return out


def with_shm(options):
    import pytest

    mount = f'mount -t tmpfs -o {options} tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a private /dev/shm here")
    return prefix


def shmloader(*arguments, cwd=None):
    return subprocess.run(
        [sys.executable, "-m", "shmloader", *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(REPO)},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=90,
    )


def awkward_folder(root):
    """Classes as people have them: nested, empty, oddly named, and among clutter."""
    names = ["cat/1.jpg", "cat/10.PNG", "cat/deep/0.jpg", "cat-2/a's b%20&#.jpg", "été/日本.jpg"]
    names += [f"zebra/{number}.jpg" for number in range(9)] + ["zebra/" + "long" * 40 + ".jpg"]
    for seed, name in enumerate([*names, "cat/.hidden.jpg", "__MACOSX/cat/1.jpg"]):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        photo(30 + seed, 40, seed).save(root / name)
    (root / "dog").mkdir()
    (root / "labels.csv").write_text("a,b")
    return root


def seen(root, kind=SequentialLoader, **options):
    """All that training would see of a root."""
    dataset = ImageFolder(root, augment(), **options)
    return dataset.classes, epochs(kind(dataset, 4, shuffle=True))


PNG = encode(photo(4, 3), "PNG")


def zip_of(folder, out, prefix="", method=zipfile.ZIP_STORED, paths=None):
    with zipfile.ZipFile(out, "w", method) as archive:
        for path in paths or sorted(folder.rglob("*"), reverse=True):
            archive.write(path, prefix + str(path.relative_to(folder)))
    return out


def tar_of(folder, out, name=".", mode="w", **options):
    with tarfile.open(out, mode, **options) as archive:
        archive.add(folder, name)
    return out


def tar_with(out, members, mode="w", **options):
    """A tar of (name, bytes) pairs. As in WebDataset's, each member has a PAX header."""
    with tarfile.open(out, mode, **options) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 1700000000.25
            archive.addfile(info, io.BytesIO(data))
    return out


def train(*arguments):
    command = [sys.executable, REPO / "train.py", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=90)
