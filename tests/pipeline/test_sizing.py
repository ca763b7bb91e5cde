"""Rings and numbers of workers fit the whole dataset and the host, whatever sample comes first."""

import errno
import os
import random

import numpy as np
import pytest
from support import PNG, Numbers, Threaded, labels, run_script

from shmloader import DataLoader, ImageList, system
from shmloader.options import Options
from shmloader.pipeline import sizing
from shmloader.pipeline.feeder.read_ring import ReadRing
from shmloader.pipeline.feeder.readers import Readers
from shmloader.pipeline.feeder.tuning import FileSizes, RunSizer

MIB = 1 << 20


class Files(Numbers):
    """Files of the given lengths. Each read is noted in `log`."""

    def __init__(self, lengths, log):
        self.size, self.lengths, self.log = len(lengths), lengths, log

    def read(self, i):
        with self.log.open("a") as file:
            file.write(".")
        return bytes([i]) * self.lengths[i]

    def decode(self, i, data):
        return data == bytes([i]) * self.lengths[i]


def load(kind, lengths, log, **options):
    loader = kind(Files(lengths, log), 4, n_decoders=2, n_readers=4, **options)
    assert np.concatenate(list(loader)).all()
    return loader.stats().read_ring, len(log.read_text())


@pytest.fixture
def reserved(monkeypatch):
    """The ends of the parts of the read ring that got memory, in the thread backend."""
    ends, init = [], ReadRing.__init__

    def recording(ring, memory, reserve):
        init(ring, memory, lambda start, size: (reserve(start, size), ends.append(start + size)))

    monkeypatch.setattr(ReadRing, "__init__", recording)
    return ends


def test_one_huge_first_file_leaves_the_read_ring_small(tmp_path, reserved):
    load(Threaded, [20 * MIB] + [100] * 40, tmp_path / "log")
    assert 20 * MIB < max(reserved) <= 48 * MIB


@pytest.mark.parametrize("kind", [DataLoader, Threaded])
@pytest.mark.parametrize("options", [{}, {"read_slots": 1}, {"sample_timeout": 60}])
def test_files_that_are_far_larger_than_the_first_are_read_once(tmp_path, kind, options):
    ring, reads = load(kind, [9] + [600_000] * 99, tmp_path / "log", **options)
    assert ring.slot_bytes >= 500_000 and reads == 100


def test_a_few_large_files_do_not_make_the_ring_large(tmp_path, reserved):
    _, reads = load(Threaded, ([9] * 19 + [MIB]) * 10, tmp_path / "log")
    assert max(reserved) < 32 * MIB and reads == 200


def test_a_jump_in_the_size_of_the_files_takes_little_memory(tmp_path, reserved, quick_reads):
    small, large = tmp_path / "small.png", tmp_path / "large.png"
    small.write_bytes(PNG)
    large.write_bytes(PNG + bytes(4 * MIB))
    dataset = ImageList([small] * 600 + [large] * 200, list(range(800)))
    assert labels(Threaded(dataset, 64, n_decoders=2)) == list(range(800))
    assert max(reserved) < 200 * MIB


@pytest.mark.parametrize("room", [0, MIB])
def test_decoders_read_the_files_for_which_the_ring_gets_no_memory(tmp_path, monkeypatch, room):
    def refusing(fd, start, size, reserve=system.reserve):
        if os.fstat(fd).st_size > 64 * MIB and start + size > room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        reserve(fd, start, size)

    monkeypatch.setattr(system, "reserve", refusing)
    _, reads = load(Threaded, [200_000] * 30 + [2 * MIB], tmp_path / "log")
    assert 31 < reads <= 62


class Varied(Numbers):
    """Files of the given lengths, each with bytes of its own."""

    def __init__(self, lengths):
        self.size, self.lengths = len(lengths), lengths

    def read(self, i):
        return (i.to_bytes(2, "little") * self.lengths[i])[: self.lengths[i]]

    def decode(self, i, data):
        return data == self.read(i)


@pytest.fixture
def quick_reads(monkeypatch):
    monkeypatch.setattr("shmloader.pipeline.feeder.read_stage._SLOW", 99)


@pytest.mark.parametrize("options", [{}, {"backend": "thread"}, {"sample_timeout": 60}])
def test_the_ring_follows_the_mean_file_and_larger_files_still_load(quick_reads, options):
    lengths = random.Random(0).choices([0, 9_000, 20_000, 70_000], [1, 4, 4, 1], k=1500)
    options = options | {"n_decoders": 2, "n_readers": 4, "multiprocessing_context": "fork"}
    if "backend" in options:
        del options["multiprocessing_context"]
    loader = DataLoader(Varied(lengths), 64, **options)
    assert np.concatenate(list(loader)).all()
    assert loader.stats().read_ring.slot_bytes < 40_000
    assert loader.stats().bytes_read == sum(lengths)


def test_quick_reads_come_in_long_runs(quick_reads, monkeypatch):
    lengths, submit = [], Readers.submit

    def recording(readers, runs):
        lengths.extend(map(len, runs))
        submit(readers, runs)

    monkeypatch.setattr(Readers, "submit", recording)
    assert np.concatenate(list(Threaded(Varied([20_000] * 1500), 64, n_decoders=2))).all()
    assert max(lengths) == 64 and sum(lengths) == 1500


def test_fewer_files_are_held_when_later_files_are_larger(quick_reads, reserved):
    loader = Threaded(Varied([5_000] * 1500 + [200_000] * 1500), 64, n_decoders=2)
    assert np.concatenate(list(loader)).all()
    assert 150_000 <= loader.stats().read_ring.slot_bytes < MIB // 2
    assert loader.stats().read_ring.slots < 150 and max(reserved) < 100 * MIB


def test_the_room_for_a_photograph_is_a_little_above_the_mean_and_seldom_changes():
    rng, sizes, chosen = random.Random(0), FileSizes(), []
    for _ in range(1000):
        sizes.record([int(rng.lognormvariate(11.5, 0.6)) for _ in range(32)])
        chosen.append(sizes.bytes_each)
    assert 1.1 < np.median(chosen) / np.exp(11.5 + 0.6**2 / 2) < 1.4
    assert np.count_nonzero(np.diff(chosen)) < 20


@pytest.mark.slow
@pytest.mark.parametrize("method", ["read", "__getitem__"])
def test_workers_are_added_only_while_descriptors_are_left(method):
    out = run_script(f"""
        import resource
        def slow(self, i):
            with open(os.devnull):
                time.sleep(0.02)
            return b"1" if {method!r} == "read" else 1
        base = Numbers if {method!r} == "read" else Computed
        dataset = type("Slow", (base,), {{{method!r}: slow}})(600, 1)
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        loader = DataLoader(dataset, 20)
        print(len(list(loader)))
    """)
    assert out == "30\n"


def test_the_batch_ring_grows_for_long_runs_only_with_enough_samples_and_memory(monkeypatch):
    def slots(samples, memory):
        monkeypatch.setattr(system, "available_memory", lambda: memory)
        return sizing.batch_ring(Options(batch_size=64), 16, samples, 32 * MIB).slots

    assert [slots(10**6, 1 << 40), slots(100, 1 << 40), slots(10**6, 1 << 30)] == [10, 3, 4]


def test_one_late_file_after_long_runs_does_not_make_reads_count_as_slow():
    sizer = RunSizer(0.002)
    for _ in range(9):
        sizer.record(32, 32 * 0.00003)
    sizer.record(1, 0.004)
    assert sizer.seconds_each < 0.0002
    sizer.record(32, 32 * 0.004)
    assert sizer.seconds_each > 0.002
