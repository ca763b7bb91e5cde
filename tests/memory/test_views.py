"""Promises 4 and 7: batches are views of the ring, valid while held, in bounded memory."""

import gc
import os
import pickle
import time
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import psutil
import pytest
from support import (
    Numbers,
    augment,
    descriptors,
    is_shared,
    mapping_of,
    wait_until,
    workers,
)

from shmloader import DataLoader, ImageFolder
from shmloader.memory.ring import Block
from shmloader.pipeline.ipc.channel import Channel

MIB = 1 << 20


def ring_bytes_in_use():
    fds = [fd for fd, name in descriptors() if "/dev/shm/" in name or "memfd:" in name]
    return sum(os.fstat(fd).st_blocks * 512 for fd in fds)


@pytest.mark.slow
def test_a_plain_loop_gets_writable_views_of_one_ring(folder):
    addresses, files = set(), set()
    for images, labels in DataLoader(ImageFolder(folder, augment()), 2, batch_slots=4):
        assert (images.dtype, images.shape[1:], labels.dtype) == ("float32", (3, 16, 16), "int64")
        assert is_shared(images) and images.flags.writeable and images.flags.c_contiguous
        assert labels.flags.owndata
        addresses.add(images.ctypes.data)
        files.add(mapping_of(images)[0])
    assert len(addresses) <= 4
    assert [name.endswith("(deleted)") for name in files] == [True]
    assert issubclass(Block, SharedMemory)


def test_no_pixel_or_file_crosses_a_channel_and_no_batch_is_pickled(tmp_path, monkeypatch):
    class Bulky(Numbers):
        def read(self, i):
            return super().read(i).ljust(200_000)

    log = os.open(tmp_path / "log", os.O_CREAT | os.O_WRONLY | os.O_APPEND)
    post, dumps = Channel.post, pickle.dumps

    def logged_post(channel, message):
        os.write(log, f"post {sum(len(v) for v in message if isinstance(v, bytes))}\n".encode())
        post(channel, message)

    def logged_dumps(value, *arguments):
        os.write(log, f"pickle {type(value).__name__}\n".encode())
        return dumps(value, *arguments)

    monkeypatch.setattr(Channel, "post", logged_post)  # the forked workers inherit both
    monkeypatch.setattr(pickle, "dumps", logged_dumps)
    assert sum(rows.nbytes for rows, _ in DataLoader(Bulky(200, 50_000), 10)) == 40_000_000
    os.close(log)
    lines = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
    assert [what for kind, what in lines if kind == "pickle"] == ["Layout"]
    assert 200 * 48 < sum(int(what) for kind, what in lines if kind == "post") < 200 * 400


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("slots", [1, 2, 4])
@pytest.mark.parametrize(
    "keep",
    [lambda a: a, lambda a: a[1:, ::2], lambda a: a.reshape(-1)[3:].view(np.uint8)[4:], memoryview],
    ids=["batch", "slice", "view of views", "memoryview"],
)
@pytest.mark.slow
def test_what_is_kept_survives_later_epochs_and_close(keep, slots, persistent):
    with DataLoader(
        Numbers(24, 2000), 4, True, batch_slots=slots, persistent_workers=persistent
    ) as loader:
        kept = [(keep(rows), np.array(keep(rows))) for _ in range(3) for rows, _ in loader]
    gc.collect()
    assert all(np.array_equal(view, copy) for view, copy in kept)


@pytest.mark.slow
def test_batches_are_copies_only_while_too_many_are_held():
    batches = iter(DataLoader(Numbers(100), 2, batch_slots=4))
    held = [next(batches)[0] for _ in range(6)]
    assert [is_shared(rows) for rows in held] == [True] * 3 + [False] * 3
    del held
    assert all(is_shared(rows) for rows, _ in batches)


@pytest.mark.slow
def test_kept_labels_hold_no_slot():
    kept = []
    for rows, labels in DataLoader(Numbers(100), 2, batch_slots=3):
        assert is_shared(rows)
        kept.append(labels)
    assert np.concatenate(kept).tolist() == list(range(100))


def test_a_held_batch_keeps_only_its_own_pages():
    loader = DataLoader(Numbers(40, MIB // 4), 2, batch_slots=8)
    batches = iter(loader)
    first, second = next(batches)[0], next(batches)[0]
    assert ring_bytes_in_use() >= 16 * MIB
    loader.close()
    assert 4 * MIB <= ring_bytes_in_use() < 5 * MIB
    del first
    assert 2 * MIB <= ring_bytes_in_use() < 3 * MIB
    assert (second == [[2], [3]]).all()
    del second
    assert ring_bytes_in_use() == 0


def test_a_slow_consumer_stops_the_readers_when_the_rings_are_full(tmp_path):
    class Logged(Numbers):
        def read(self, i):
            (tmp_path / str(i)).touch()
            return super().read(i)

    batches = iter(DataLoader(Logged(1000), 4, read_slots=30, batch_slots=3))
    held = next(batches)
    wait_until(lambda: len(os.listdir(tmp_path)) >= 3 * 4 + 30)
    time.sleep(0.3)
    assert len(os.listdir(tmp_path)) == 3 * 4 + 30
    assert held[1].tolist() == [0, 1, 2, 3]


@pytest.mark.slow
def test_descriptors_do_not_grow_with_epochs():
    with DataLoader(Numbers(30), 4, persistent_workers=True) as loader:
        counts = []
        for _ in range(30):
            assert sum(len(rows) for rows, _ in loader) == 30
            counts.append(sum(process.num_fds() for process in [psutil.Process(), *workers()]))
    assert counts[-1] == counts[5]
