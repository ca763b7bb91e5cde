"""Slow storage: how many reads are in flight, in which order, and who waits for them."""

import asyncio
import os
import random
import resource
import threading
import time

import numpy as np
import pytest
from support import Computed, Numbers, augment, epochs, labels, run_script, wait_until

from shmloader import DataLoader, ImageFolder, OptionError, SampleError, SequentialLoader
from shmloader.pipeline import sizing
from shmloader.pipeline.feeder.scheduler import Batch, Scheduler
from shmloader.pipeline.feeder.tuning import ConcurrencyTuner


def counts_over_time(phases, demand=1600, seed=0):
    """Plays storage of (seconds, latency, requests it serves at once) against a tuner."""
    tuner, now, counts, noise = ConcurrencyTuner(4, 512, 0.0), 0.0, [], random.Random(seed)
    for seconds, latency, lanes in phases:
        counts.append([])
        for _ in range(int(seconds / latency)):
            busy = min(tuner.count, demand * latency) if lanes >= demand * latency else tuner.count
            each = latency * max(1, busy / lanes) * noise.uniform(0.95, 1.05)
            tuner.record(now, busy / each * latency, busy * latency)
            now += latency
            wanted = min(tuner.count, lanes) / latency < demand
            counts[-1].append(tuner.observe(now, wanted=wanted, needed=2 * busy))
    return counts


@pytest.mark.parametrize("seed", range(5))
def test_the_count_grows_while_that_helps_and_falls_back_when_it_does_not(seed):
    phases = [(2, 0.03, 999), (5, 0.001, 999), (60, 0.008, 1), (60, 0.03, 999), (200, 0.03, 12)]
    network, cached, one_head, network_again, raid = counts_over_time(phases, seed=seed)
    assert all(48 <= count <= 256 for count in network[6:])
    assert cached[-1] == 4 and np.median(one_head) == 4
    assert network_again[-1] >= 48 and np.median(raid) == 16


def test_hundreds_of_reads_get_under_way_on_a_distant_network():
    (counts,) = counts_over_time([(3, 0.1, 999)], demand=3000)
    assert np.median(counts) >= 256
    assert sizing.held_files(2, 4, n_readers=256, bytes_each=130_000) > 2 * 256


def test_slow_reads_sweep_the_disk_half_a_ring_at_a_time():
    scheduler = Scheduler(reads=True)
    scheduler.read_slots = 8
    scheduler.request(Batch(0, 0, range(3)), [9, 2, 7])
    scheduler.request(Batch(1, 0, range(3, 9)), [4, 8, 1, 0, 5, 3])
    taken = [task.index for _ in range(9) for task in scheduler.take_reads(1, lambda i: (0, i))]
    assert taken == [2, 4, 7, 9, 0, 1, 5, 8]


class Distant(Numbers):
    """Each sample tells how many reads were in flight when its own began."""

    def __init__(self, size):
        super().__init__(size)
        self.in_flight = set()

    def read(self, i):
        self.in_flight.add(i)
        count = len(self.in_flight)
        time.sleep(0.1)
        self.in_flight.remove(i)
        return b"%d" % count


class DistantAsync(Distant):
    async def read(self, i):
        assert threading.active_count() == 2
        self.in_flight.add(i)
        count = len(self.in_flight)
        await asyncio.sleep(0.1)
        self.in_flight.remove(i)
        return b"%d" % count


def most_in_flight(loader):
    return max(int(counts.max()) for counts, _ in loader)


@pytest.mark.parametrize("kind", [Distant, DistantAsync])
@pytest.mark.slow
def test_more_reads_get_under_way_by_themselves(kind):
    with DataLoader(kind(4000), 8, n_decoders=1) as loader:  # it starts with 4 readers
        assert any(counts.max() > 8 for counts, _ in loader)
        assert loader.stats().parameters["n_readers"] > 4


@pytest.mark.parametrize("kind", [Distant, DistantAsync])
@pytest.mark.parametrize("option", ["n_readers", "read_slots"])
@pytest.mark.slow
def test_a_given_count_is_kept_to(kind, option):
    assert 3 < most_in_flight(DataLoader(kind(60), 8, **{option: 6})) <= 6


class Awaited(Numbers):
    async def read(self, i):
        await asyncio.sleep(random.Random(i).random() / 200)
        if i % 50 == 7:
            raise [KeyError, SystemExit, asyncio.CancelledError][i // 50 % 3](i)
        return b"%*d" % ([1, 200_000, 900_000][(i > 90) + (i > 120)], i)


@pytest.mark.filterwarnings("ignore:In epoch")
@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.slow
def test_async_reads_give_the_same_batches_whatever_their_size_or_fate(on_error):
    ours, oracle = (k(Awaited(130), 8, on_error=on_error) for k in (DataLoader, SequentialLoader))
    assert epochs(ours, 2) == epochs(oracle, 2)
    assert [error.index for error in ours.errors] == [7, 57, 107]


def test_async_reads_work_where_a_loop_is_running_and_may_keep_a_session():
    class WithSession(Numbers):
        loop = None

        def __init__(self, size):
            super().__init__(size)
            self.pending = asyncio.get_running_loop().create_future()

        async def read(self, i):
            self.loop = self.loop or asyncio.get_running_loop()
            assert self.loop is asyncio.get_running_loop()
            return super().read(i)

    async def cell():
        return [epochs(kind(WithSession(9), 4), 2) for kind in (DataLoader, SequentialLoader)]

    assert asyncio.run(cell()) == [epochs(SequentialLoader(Numbers(9), 4), 2)] * 2


def test_an_async_read_behind_a_plain_decorator_is_awaited():
    class Decorated(Numbers):
        def read(self, i):
            return asyncio.sleep(0, super().read(i))

    assert labels(DataLoader(Decorated(9), 4)) == list(range(9))


@pytest.mark.slow
def test_a_slow_loop_holds_async_reads_back(tmp_path):
    class Counted(Numbers):
        async def read(self, i):
            (tmp_path / str(i)).touch()
            return super().read(i)

    with DataLoader(Counted(9999), 4, read_slots=20, batch_slots=3) as loader:
        next(batches := iter(loader))
        time.sleep(0.5)
        assert len(os.listdir(tmp_path)) <= 20 + 4 * 4 and next(batches)


@pytest.mark.slow
def test_a_stuck_async_read_is_cancelled(tmp_path):
    out = run_script(
        """
        import asyncio
        warnings.filterwarnings("ignore", "In epoch")
        class Sticky(Numbers):
            async def read(self, i):
                try:
                    await asyncio.sleep(600 * (i == 30))
                finally:
                    Path(sys.argv[1], str(i)).touch()
                return super().read(i)
        loader = DataLoader(Sticky(300), 4, on_error="skip", sample_timeout=0.5, read_slots=9)
        assert len(labels(loader)) == 299 and Path(sys.argv[1], "30").exists()
        print(loader.errors[0])
        """,
        tmp_path,
    )
    assert "sample 30: reading it timed out" in out


def test_a_sample_somewhat_larger_than_its_slot_is_read_once(tmp_path):
    class Uneven(Numbers):
        def read(self, i):
            (tmp_path / str(i)).touch(exist_ok=False)
            return super().read(i).ljust(i * 10_000)

    assert labels(DataLoader(Uneven(50), 4)) == list(range(50))


@pytest.mark.slow
def test_decoders_are_added_while_getitem_waits_and_not_while_it_computes():
    def pids(wait, **options):
        loader = DataLoader(Computed(500, lambda i: (wait(), os.getpid())[1]), 32, **options)
        return len({pid for batch in loader for pid in batch.tolist()})

    usual = DataLoader(Numbers(500))
    next(iter(usual))
    usual = usual.stats().parameters["n_decoders"]
    assert pids(lambda: time.sleep(0.02)) > usual or usual >= 32
    assert pids(lambda: time.sleep(0.002), n_decoders=2) == 2
    climbed = pids(lambda: sum(range(50_000)))
    assert climbed <= 4 * usual  # a host that takes the CPU away looks like a wait, for one try


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def skip_unless_on_a_disk(path):
    """Asks the kernel, because the loader's own count is what the tests check."""
    evict(path)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    with open(path, "rb") as file:
        file.read()
    if resource.getrusage(resource.RUSAGE_SELF).ru_inblock == before:
        pytest.skip("the temporary folder is not on a disk")


def test_path_of_has_each_file_read_before_its_getitem(tmp_path):
    def path_of(i):
        (tmp_path / f"asked {i}").touch()
        return [tmp_path / "image", str(tmp_path / "mask")] if i else None

    (tmp_path / "image").write_bytes(bytes(300_000))
    (tmp_path / "mask").write_bytes(bytes(5))
    dataset = Computed(40, lambda i: ((tmp_path / f"asked {i}").exists(), i))
    batches = list(loader := DataLoader(dataset, 4, path_of=path_of))
    assert all(asked.all() for asked, _ in batches) and labels(batches) == list(range(40))
    assert loader.stats().read_ring is None and loader.stats().bytes_read > 30 * 300_005


def test_path_of_names_a_failed_sample_and_its_own_faults_only_warn(tmp_path):
    os.mkfifo(tmp_path / "0")
    loader = DataLoader(Computed(9, lambda i: 1 // (i - 5)), path_of=lambda i: tmp_path / str(i))
    with (
        pytest.warns(UserWarning, match=r"path_of\(") as warned,
        pytest.raises(SampleError) as caught,
    ):
        list(loader)
    assert [w.category for w in warned].count(UserWarning) == 1
    assert caught.value.path == str(tmp_path / "5")
    with pytest.raises(OptionError, match="path_of"):
        DataLoader([1], path_of=["a.jpg"])


@pytest.mark.parametrize("kind", [DataLoader, SequentialLoader])
@pytest.mark.slow
def test_stats_tell_the_disk_from_the_page_cache(folder, kind):
    dataset = ImageFolder(folder, augment())
    epochs(loader := kind(dataset, 4), 2)
    total = sum(os.path.getsize(path) for path, _ in dataset.samples)
    assert loader.stats().read_from == "page cache" and 0 < loader.stats().bytes_read <= total
    skip_unless_on_a_disk(dataset.samples[0][0])
    for path, _ in dataset.samples:
        evict(path)
    epochs(loader)
    assert loader.stats().read_from == "disk" and "read from: disk" in str(loader.stats())


@pytest.mark.slow
def test_a_getitem_that_waits_for_the_disk_is_told_of_path_of(tmp_path):
    def sample(i):
        evict(path)
        time.sleep(0.01)
        return len(path.read_bytes())

    (path := tmp_path / "file").write_bytes(os.urandom(200_000))
    skip_unless_on_a_disk(path)
    list(loader := DataLoader(Computed(60, sample), 4, n_decoders=1))
    stats = loader.stats()
    assert stats.bottleneck == "storage" and "path_of=" in stats.advice


def test_folders_are_listed_at_once_with_no_stat_for_an_image(tmp_path, monkeypatch):
    for name in "abcd":
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.png").touch()
        (tmp_path / name / "2.png").symlink_to(f"../../{name}.png")
    scandir, stat, listing, statted = os.scandir, os.stat, [], []

    def together(path):
        listing.append(path)
        wait_until(lambda: len(listing) in (1, 5))
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", together)
        patch.setattr(os, "stat", lambda path, **k: statted.append(path) or stat(path, **k))
        assert len(ImageFolder(tmp_path)) == 8
    assert not [path for path in statted if os.fspath(path).endswith(".png")]
