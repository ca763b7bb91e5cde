"""Rings and numbers of workers fit the whole dataset and the host, whatever sample comes first."""

import numpy as np
import pytest
from support import Numbers, Threaded, run_script

from shmloader import DataLoader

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
