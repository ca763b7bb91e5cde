"""Runs one training loop on PyTorch's loader and on the drop-in, and compares all that it sees.

Import it only in a child process. PyTorch's workers leave a thread and a socket behind for good.
"""

import itertools
import multiprocessing.util
import random
import traceback
import warnings

import numpy as np
from torch_support import Ours, assert_same, torch

data = torch.utils.data
warnings.filterwarnings("ignore", "This DataLoader will create|.*pin_memory")
# PyTorch's workers inherit this folder. One that stops early may fail to remove a folder of its
# own, because its queue's thread is still making a socket there. It then prints a traceback.
multiprocessing.util.get_temp_dir()


def draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


def Exact(*arguments, **options):
    return Ours(*arguments, **options, exact=True)


class Drawing(data.Dataset):
    """Each sample shows the generators, and what its worker has done before."""

    def __init__(self, size, errors=None):
        self.size, self.errors, self.calls, self.mark = size, errors or {}, 0, 0
        self.private = np.random.default_rng(1), random.Random(1), torch.Generator().manual_seed(1)

    def __len__(self):
        return self.size

    def __getitem__(self, i):
        self.calls += 1
        if i in self.errors:
            raise self.errors[i](i)
        info, (first, second, third) = data.get_worker_info(), self.private
        own = first.random(), second.random(), torch.rand(2, generator=third)
        worker = (info.id, info.num_workers, info.seed, info.dataset is self) if info else -1
        return int(i), self.calls, self.mark, self.size, worker, draws(), own


class Stream(data.IterableDataset):
    """Worker w yields `lengths[w]` samples."""

    def __init__(self, lengths, errors=None):
        self.lengths, self.samples = lengths, Drawing(0, errors)

    def __iter__(self):
        info = data.get_worker_info()
        self.samples.mark = random.random()
        return map(self.samples.__getitem__, range(self.lengths[info.id if info else 0]))


class Loop:
    """A training loop that draws too. `seen` has its batches and errors, and its own draws."""

    def __init__(self):
        self.seen, self.generator = [], torch.Generator().manual_seed(2)

    def note(self, value):
        self.seen.append((value, draws(), torch.rand(1, generator=self.generator)))

    def step(self, batches):
        """Take one batch, and return whether the epoch goes on."""
        try:
            self.note(next(batches))
        except Exception as error:
            # Or a cycle keeps PyTorch's iterator, whose collection then takes 5 s for each worker.
            traceback.clear_frames(error.__traceback__)
            self.note(type(error).__name__)
            return not isinstance(error, StopIteration)
        return True

    def epoch(self, loader, steps=None):
        try:
            batches = iter(loader)
        except LookupError as error:
            return self.note(f"iter() raised {error!r}")
        self.note("started")
        for _ in itertools.islice(itertools.count(), steps):
            if not self.step(batches):
                break
        return batches


def compare(train, *arguments, ours=Exact, **options):
    """`train(kind, loop, *arguments, **options)` must see the same with both kinds of loader."""
    results = []
    for kind in (ours, data.DataLoader):
        for seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
            seed(5)
        train(kind, loop := Loop(), *arguments, **options)
        loop.note("ended")
        results.append(loop.seen)
    assert len(results[1]) > 1
    for step, pair in enumerate(itertools.zip_longest(*results)):
        try:
            assert_same(*pair)
        except (AssertionError, ValueError):
            case = train.__name__, arguments, options
            raise AssertionError(f"Step {step} of {case}:\n{pair[0]}\n{pair[1]}") from None


WORKERS = [{}, dict(num_workers=2), dict(num_workers=2, persistent_workers=True)]
