import os
import random
import threading
import time
import warnings

import numpy as np
import pytest
from support import Numbers, augment, epochs, frozen, wait_until

from shmloader import DataLoader, ImageFolder, SequentialLoader, ShmLoaderError


class Drawn:
    """Shows the samples of another dataset in an order that it can draw again."""

    def __init__(self, dataset):
        self.dataset = dataset
        self.draw(0)

    def draw(self, seed):
        self.indices = np.random.default_rng(seed).permutation(len(self.dataset)).tolist()

    def __len__(self):
        return len(self.indices)

    def read(self, i):
        return self.dataset.read(self.indices[i])

    def decode(self, i, data):
        return self.dataset.decode(self.indices[i], data)


class AsyncDrawn(Drawn):
    async def read(self, i):
        return super().read(i)


class DrawnFolder(ImageFolder):
    """The cache keeps its pixels, and not its bytes."""

    shift = 0

    def draw(self, seed):
        self.shift = seed

    def read(self, i):
        return super().read((i + self.shift) % len(self))


DATASETS = {
    "wrapper": lambda folder: Drawn(ImageFolder(folder, augment())),
    "async": lambda folder: AsyncDrawn(Numbers(23)),
    "subclass": lambda folder: DrawnFolder(folder, augment()),
}


def epoch(loader):
    return [frozen(batch) for batch in loader]


def check_redraws(dataset, **options):
    oracle, hits = SequentialLoader(dataset, 5, True), []
    with (
        DataLoader(dataset, 5, True, cache="1GB", **options) as loader,
        pytest.warns(UserWarning, match="starts afresh.*other bytes") as caught,
    ):
        for seed in (0, 1, 1, 2):
            dataset.draw(seed)
            assert epoch(loader) == epoch(oracle)
            hits.append(loader.stats().cache_hits)
    assert sum("afresh" in str(each.message) for each in caught) == 1
    return hits


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("backend", ["process", "thread"])
@pytest.mark.parametrize("name", DATASETS)
@pytest.mark.slow
def test_a_redrawn_dataset_gives_its_new_samples(folder, name, backend, persistent):
    hits = check_redraws(DATASETS[name](folder), backend=backend, persistent_workers=persistent)
    assert hits[2] > 0 if persistent else hits == [0, 0, 23, 0]


@pytest.mark.slow
def test_also_in_spawned_workers():
    dataset = Drawn(Numbers(23))
    dataset.ballast = bytes(4 << 20)  # more than a socket takes at once
    assert check_redraws(dataset, multiprocessing_context="spawn", persistent_workers=True)[2]


class Logged(Numbers):
    """It opens its log on first use, and draws a random number for each read."""

    log = None

    def __init__(self, size, path):
        super().__init__(size)
        self.path = path

    def read(self, i):
        self.log = self.log or os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(self.log, b"%d\n" % i)
        random.random()
        return super().read(i)

    def decode(self, i, data):
        return int(data), os.getpid()


@pytest.mark.slow
def test_an_unchanged_dataset_keeps_its_cache_and_workers_and_is_not_read_here(tmp_path):
    dataset, state = Logged(200, tmp_path / "log"), random.getstate()
    options = dict(persistent_workers=True, n_decoders=1, read_slots=1, batch_slots=2)
    loader = DataLoader(dataset, 5, cache="1GB", **options)
    first, *later = epochs(loader, 3)
    assert later == [first, first] and loader.stats().cache_hits == 200
    assert dataset.log is None and random.getstate() == state
    reads = dataset.path.read_text().split()
    assert len(reads) < 300 and set(reads[-8:]) != set(reads[-16:-8])


class InOneFile(Numbers):
    """It reads from a buffered file that was opened before the fork."""

    def __init__(self, size, file):
        super().__init__(size)
        self.file, self.lock = file, threading.Lock()

    def read(self, i):
        with self.lock:
            self.file.seek(3000 * i)
            return self.file.read(3000)

    def decode(self, i, data):
        return os.getpid(), int(data)


@pytest.mark.slow
def test_persistent_workers_never_share_an_open_file_with_the_check(tmp_path):
    (path := tmp_path / "numbers").write_bytes(b"".join(b"%3000d" % i for i in range(60)))
    options = dict(cache=30_000, persistent_workers=True, read_slots=4, n_readers=1)
    with path.open("rb") as file, DataLoader(InOneFile(60, file), 60, **options) as loader:
        [(old_pids, first)], [(new_pids, second)] = list(loader), list(loader)
    assert first.tolist() == second.tolist() == list(range(60)) and loader.stats().cache_hits
    assert set(old_pids).isdisjoint(new_pids)


class Troubled(Numbers):
    trouble = staticmethod(lambda i: None)

    def read(self, i):
        self.trouble(i)
        return super().read(i)


@pytest.mark.parametrize("trouble", [lambda: 1 / 0, lambda: time.sleep(100)], ids=["raise", "hang"])
@pytest.mark.slow
def test_one_read_that_fails_or_hangs_changes_nothing(trouble):
    dataset = Troubled(6)
    with DataLoader(dataset, 2, cache="1GB", sample_timeout=2) as loader:
        first = epoch(loader)
        dataset.trouble = lambda i: i == 3 and trouble()
        assert epoch(loader) == first and not loader.errors


def test_a_cache_of_which_nothing_can_be_confirmed_starts_afresh():
    dataset = Troubled(6)
    with DataLoader(dataset, 2, cache="1GB", backend="thread") as loader:
        epoch(loader)
        dataset.trouble = lambda i: 1 / 0
        with pytest.warns(UserWarning, match="afresh.*by zero"), pytest.raises(ShmLoaderError):
            epoch(loader)


def test_the_old_cache_is_gone_even_if_the_warning_is_an_error():
    dataset = Drawn(Numbers(9))
    with DataLoader(dataset, 3, cache="1GB", backend="thread", persistent_workers=True) as loader:
        epoch(loader)
        dataset.draw(1)
        with warnings.catch_warnings(), pytest.raises(UserWarning, match="afresh"):
            warnings.simplefilter("error")
            iter(loader)
        assert epoch(loader) == epoch(SequentialLoader(dataset, 3))


@pytest.mark.slow
def test_close_ends_a_check_that_hangs(tmp_path):
    dataset, started = Troubled(6), tmp_path / "started"
    loader = DataLoader(dataset, 2, cache="1GB")
    epoch(loader)
    dataset.trouble = lambda i: (started.touch(), time.sleep(100))
    closer = threading.Thread(target=lambda: (wait_until(started.exists), loader.close()))
    closer.start()
    with pytest.raises(ShmLoaderError, match="closed"):
        iter(loader)
    closer.join()


def test_a_cache_that_holds_nothing_is_not_checked():
    dataset = Drawn(Numbers(9))
    with DataLoader(dataset, 3, cache=1, backend="thread") as loader:
        epoch(loader)
        dataset.draw(1)
        assert epoch(loader) == epoch(SequentialLoader(dataset, 3))
