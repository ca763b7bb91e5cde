"""A ring of large batches takes memory for its slots one by one, and for the last if needed."""

import errno
import os

import numpy as np
import pytest
from support import Numbers, Threaded, is_shared

from shmloader import DataLoader, system
from shmloader.diagnostics.usage import Usage
from shmloader.memory.ring import Ring, RingSize, allocate, reserve_slot
from shmloader.pipeline.sizing import RingGrowth

MIB = 1 << 20


def large_batches(kind, batches=6, **options):
    return kind(Numbers(8 * batches, MIB // 4), 8, n_decoders=1, **options)


def is_batch(rows, number):
    return (rows == np.arange(8 * number, 8 * number + 8)[:, None]).all()


@pytest.mark.parametrize("kind", [DataLoader, Threaded])
@pytest.mark.parametrize(("given", "used"), [(None, 3), (4, 4)])
def test_a_plain_loop_leaves_the_last_slot_unused_unless_it_was_asked_for(kind, given, used):
    loader = large_batches(kind, 3, batch_slots=given)
    for number, (rows, _) in enumerate(loader):
        assert is_shared(rows) and is_batch(rows, number)
    assert loader.stats().parameters["batch_slots"] == loader.stats().batch_ring.slots == used


@pytest.mark.parametrize("kind", [DataLoader, Threaded])
def test_a_loop_that_keeps_batches_gets_the_last_slot_before_any_copy(kind):
    kept = [rows for rows, _ in large_batches(kind)]
    assert [is_shared(rows) for rows in kept] == [True] * 3 + [False] * 3
    assert all(is_batch(rows, number) for number, rows in enumerate(kept))


@pytest.mark.parametrize("slots", [1, 2])
def test_the_epoch_goes_on_if_a_later_slot_gets_no_memory(monkeypatch, slots):
    def refuse_later(fd, start, size, reserve=system.reserve):
        if start >= slots * size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        reserve(fd, start, size)

    monkeypatch.setattr(system, "reserve", refuse_later)
    loader = large_batches(Threaded)
    kept = [rows for rows, _ in loader]
    assert len(kept) == 6 and all(is_batch(rows, number) for number, rows in enumerate(kept))
    assert loader.stats().batch_ring.slots == slots


@pytest.mark.parametrize(
    ("period", "waited", "wanted"), [(1, 30, 4), (4, 30, 4), (20, 30, 3), (1, 0, 3), (1, 95, 3)]
)
def test_only_batches_that_are_often_late_call_for_the_last_slot(period, waited, wanted):
    with open(system.nameless_memory(4 * MIB), "rb") as file:
        growth = RingGrowth(file.fileno(), RingSize(4, MIB))
    assert growth.add_slot() and growth.add_slot()
    most = 0
    for batch in range(100):
        usage = Usage(elapsed=100, decoding=100, decoders_putting=0 if batch % period else 50)
        growth.waited += waited
        growth.note(usage, was_awaited=waited > 0)
        most = max(most, growth.wanted(batch))
    assert most == wanted
    growth.close()
    assert not growth.add_slot()


@pytest.mark.parametrize("room", [0, 1 << 40], ids=["memfd", "/dev/shm"])
def test_a_new_slot_takes_only_its_own_memory_and_leaves_the_others_intact(monkeypatch, room):
    monkeypatch.setattr(system, "free_shared_memory", lambda: room)
    size = RingSize(4, 5 * MIB + (64 << 10))  # so the slots do not start at huge pages
    with open(allocate(size, reserved=1), "rb") as file:
        slots = [np.frombuffer(slot, np.uint8) for slot in Ring(file.fileno(), *size).all_slots()]
        for number in (1, 2):
            slots[number - 1][:] = number
            reserve_slot(file.fileno(), number, size.slot_bytes)
        assert (slots[0] == 1).all() and (slots[1] == 2).all()
        assert 0 <= os.fstat(file.fileno()).st_blocks * 512 - 3 * size.slot_bytes <= 2 * MIB
