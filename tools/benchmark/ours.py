"""shmloader's loaders, set up for a job.

Its imports count towards the first batch, and `commits.py` runs it on older versions. So it imports
only the public names that every version has, until a function needs more.
"""

from __future__ import annotations

import mmap
import time
from typing import TYPE_CHECKING, Any

import shmloader
from shmloader import DataLoader, ImageFolder, SequentialLoader
from shmloader import transforms as T

from . import recipes
from .jobs import MEAN, STD, Job
from .peers import Epochs

if TYPE_CHECKING:
    from PIL.Image import Image


def steps(job: Job) -> T.Compose:
    size = job.image_size
    first = T.RandomResizedCrop(size) if job.random_crop else T.Resize((size, size))
    return T.Compose([first, T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)])


def _dataset(root: str, job: Job, kind: str = "ImageFolder") -> Any:
    return getattr(shmloader, kind)(root, steps(job), engine="native")


def concurrent(root: str, job: Job, kind: str = "ImageFolder", **options: Any) -> DataLoader:
    return DataLoader(_dataset(root, job, kind), job.batch_size, shuffle=True, **options)


def subset(root: str, job: Job, **options: Any) -> DataLoader:
    """A subset that has every file, in another order, so that the work is the same."""
    dataset = _dataset(root, job)
    return DataLoader(dataset.subset(range(len(dataset))[::-1]), job.batch_size, True, **options)


def half_precision(root: str, job: Job, **options: Any) -> DataLoader:
    *geometry, _, normalize = steps(job).transforms
    transform = T.Compose([*geometry, T.ToTensor(dtype="float16"), normalize])
    dataset = ImageFolder(root, transform, engine="native")
    return DataLoader(dataset, job.batch_size, shuffle=True, **options)


def rand_augment(root: str, job: Job, **options: Any) -> DataLoader:
    dataset = ImageFolder(root, recipes.rand_augment(T, job), engine="native")
    return DataLoader(dataset, job.batch_size, shuffle=True, **options)


def multi_crop(root: str, job: Job, **options: Any) -> DataLoader:
    transform = T.MultiCrop([recipes.one_view(T, view) for view in recipes.VIEWS])
    dataset = ImageFolder(root, transform, engine="native")
    return DataLoader(dataset, job.batch_size, shuffle=True, **options)


def _lay_grid(image: Image) -> Image:
    """Darkens every fourth row, byte by byte in Python."""
    from PIL.Image import frombytes

    pixels, row = bytearray(image.tobytes()), 3 * image.width
    for start in range(0, len(pixels), 4 * row):
        for at in range(start, start + row):
            pixels[at] //= 2
    return frombytes("RGB", image.size, bytes(pixels))


def with_python_step(root: str, job: Job, **options: Any) -> DataLoader:
    built_in = steps(job).transforms
    transform = T.Compose([*built_in[:2], _lay_grid, *built_in[2:]])
    dataset = ImageFolder(root, transform, engine="native")
    return DataLoader(dataset, job.batch_size, shuffle=True, **options)


def sequential(root: str, job: Job) -> SequentialLoader:
    return SequentialLoader(_dataset(root, job), job.batch_size, shuffle=True)


class _Empty:
    def __init__(self, samples: int) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return self._samples

    def read(self, index: int) -> bytes:
        return b""

    def decode(self, index: int, data: bytes) -> tuple[int, int]:
        return index, 0


def empty(root: str, job: Job, samples: int) -> DataLoader:
    return DataLoader(_Empty(samples), job.batch_size, shuffle=True, persistent_workers=True)


class _Sleeping(_Empty):
    def __init__(self, samples: int, seconds: float) -> None:
        super().__init__(samples)
        self._seconds = seconds

    def decode(self, index: int, data: bytes) -> tuple[int, int]:
        time.sleep(self._seconds)
        return index, 0


def sleeping(root: str, job: Job, samples: int, seconds: float, workers: int) -> DataLoader:
    dataset = _Sleeping(samples, seconds)
    return DataLoader(dataset, job.batch_size, True, n_decoders=workers, persistent_workers=True)


def first_samples(root: str, job: Job, samples: int, **options: Any) -> Epochs:
    """Only the start of an epoch that is too long to wait for."""
    return Epochs(iter(concurrent(root, job, **options)), samples, job.batch_size)


def with_stats_timed(root: str, job: Job, **options: Any) -> DataLoader:
    """Times the bookkeeping directly: it is too small to show in a run without it."""
    from shmloader.diagnostics.counters import EpochCounters
    from shmloader.pipeline.feeder.loop import Meter

    spent = memoryview(mmap.mmap(-1, 16)).cast("d")  # by the feeder, and by this process

    def timed(method: Any, cell: int) -> Any:
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            started = time.thread_time()
            result = method(*arguments, **keywords)
            spent[cell] += time.thread_time() - started
            return result

        return wrapper

    for cell, (kind, names) in enumerate(
        [(Meter, "observe take"), (EpochCounters, "add add_batch")]
    ):
        for name in names.split():
            setattr(kind, name, timed(getattr(kind, name), cell))

    class Timed(DataLoader):
        stats_cpu_seconds = property(lambda _: sum(spent))

    dataset = _dataset(root, job)
    return Timed(dataset, job.batch_size, True, multiprocessing_context="fork", **options)
