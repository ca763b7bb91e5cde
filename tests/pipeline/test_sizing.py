"""Rings and numbers of workers fit the whole dataset and the host, whatever sample comes first."""

import random

import numpy as np
import pytest
from support import Numbers, Threaded, run_script

from shmloader import DataLoader, system
from shmloader.pipeline import sizing
from shmloader.pipeline.feeder.readers import Readers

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


def test_one_huge_first_file_leaves_the_read_ring_small(tmp_path):
    ring, _ = load(DataLoader, [20 * MIB] + [100] * 40, tmp_path / "log")
    assert ring.slots * ring.slot_bytes <= 40 * MIB


@pytest.mark.parametrize("kind", [DataLoader, Threaded])
@pytest.mark.parametrize("options", [{}, {"read_slots": 1}, {"sample_timeout": 60}])
@pytest.mark.slow
def test_read_slots_grow_when_most_files_do_not_fit(tmp_path, kind, options):
    ring, reads = load(kind, [9] + [600_000] * 99, tmp_path / "log", **options)
    assert ring.slot_bytes >= 600_000 and reads < 130


def test_a_few_large_files_do_not_make_the_slots_grow(tmp_path):
    ring, _ = load(DataLoader, ([9] * 19 + [MIB]) * 10, tmp_path / "log")
    assert ring.slot_bytes < MIB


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
def test_slots_shrink_to_the_mean_file_and_larger_files_still_load(quick_reads, options):
    lengths = random.Random(0).choices([0, 9_000, 20_000, 70_000], [1, 4, 4, 1], k=1500)
    options = options | {"n_decoders": 2, "n_readers": 4, "multiprocessing_context": "fork"}
    if "backend" in options:
        del options["multiprocessing_context"]
    loader = DataLoader(Varied(lengths), 64, **options)
    assert np.concatenate(list(loader)).all()
    assert loader.stats().read_ring.slot_bytes < 40_000
    assert loader.stats().bytes_read == sum(lengths)


@pytest.mark.parametrize(("batch_size", "options"), [(4, {}), (64, {"read_slots": 200})])
def test_short_runs_and_a_given_ring_keep_slots_for_whole_files(quick_reads, batch_size, options):
    loader = Threaded(Varied([20_000] * 1000), batch_size, n_decoders=2, **options)
    assert np.concatenate(list(loader)).all()
    assert loader.stats().read_ring.slot_bytes == MIB // 2


@pytest.mark.parametrize(("cached_below", "longest"), [(99, 64), (0, 32)])
def test_only_the_quickest_reads_come_in_runs_of_64(
    quick_reads, monkeypatch, cached_below, longest
):
    lengths, submit = [], Readers.submit

    def recording(readers, runs):
        lengths.extend(map(len, runs))
        submit(readers, runs)

    monkeypatch.setattr("shmloader.pipeline.feeder.read_stage._CACHED", cached_below)
    monkeypatch.setattr(Readers, "submit", recording)
    assert np.concatenate(list(Threaded(Varied([20_000] * 1500), 64, n_decoders=2))).all()
    assert max(lengths) == longest and sum(lengths) == 1500


def test_fitted_slots_grow_again_for_later_files_that_are_larger(quick_reads):
    loader = Threaded(Varied([5_000] * 1500 + [90_000] * 1500), 64, n_decoders=2)
    assert np.concatenate(list(loader)).all()
    assert 90_000 <= loader.stats().read_ring.slot_bytes < MIB // 2


@pytest.mark.parametrize("seed", range(5))
def test_files_whose_mean_keeps_changing_replace_few_rings(seed):
    rng, sizer, slot_bytes, rings = random.Random(seed), sizing.SlotSizer(), MIB // 2, 0
    for _ in range(1000):
        sizer.record(1000, 1000 * rng.choice([10_000, 300_000]))
        if fitted := sizer.fitted_slot(slot_bytes, 32, 10**6):
            slot_bytes, rings = fitted, rings + 1
    assert 1 <= rings <= 7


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


def test_rings_grow_for_long_runs_only_with_enough_samples_and_memory(monkeypatch):
    options = DataLoader([1], 64)._options

    def slots(samples, memory):
        monkeypatch.setattr(system, "available_memory", lambda: memory)
        read = sizing.read_ring(options, 16, 16, samples, MIB // 2)
        return read.slots, sizing.batch_ring(options, 16, samples, 32 * MIB).slots

    assert slots(10**6, 1 << 40) == (768, 10)
    assert slots(100, 1 << 40) == (272, 3)
    assert slots(10**6, 1 << 30) == (272, 4)


def test_one_late_file_after_long_runs_does_not_make_reads_count_as_slow():
    sizer = sizing.RunSizer(0.002)
    for _ in range(9):
        sizer.record(32, 32 * 0.00003)
    sizer.record(1, 0.004)
    assert sizer.seconds_each < 0.0002
    sizer.record(32, 32 * 0.004)
    assert sizer.seconds_each > 0.002
