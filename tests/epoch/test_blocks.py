"""shuffle="blocks"."""

import os
import tarfile
import time
import warnings
import zipfile
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    PNG,
    Computed,
    Numbers,
    augment,
    epochs,
    frozen,
    labels,
    run_script,
    tar_of,
    zip_of,
)

from shmloader import DataLoader, ImageFolder, ImageList, OptionError, SequentialLoader
from shmloader.epoch import order
from shmloader.epoch.order import OrderSampler
from shmloader.pipeline.feeder import read_ahead


class Task(NamedTuple):
    task_id: int
    row: int
    index: int


@given(st.integers(0, 400), st.integers(1, 40), st.integers(1, 30), st.booleans(), st.integers())
def test_each_sample_comes_once_and_never_far_from_its_turn(size, rows, block, drop_last, seed):
    stored = np.arange(size)[::-1]
    steps = list(OrderSampler(size, rows, True, drop_last, seed, block, lambda: stored).requests(1))
    indices = [index for step in steps for index in step.indices.tolist()]
    turns = [turn for step in steps for turn in step.turns.tolist()]
    assert len(set(indices)) == len(indices) == size - size % rows * drop_last
    assert all(abs(turn - at) < order.BLOCKS_MIXED * block for at, turn in enumerate(turns))
    for step in steps:
        assert step.settled == min(turns[step.start + rows :], default=size)
    if not drop_last:
        as_read = np.array(indices)[np.argsort(turns)]
        assert np.count_nonzero(np.diff(as_read) != -1) <= size // block + 1


def test_version_1_of_the_block_order_never_changes():
    places, turns = order.block_permutation(12, 2, seed=5, epoch=1)
    assert (places.tolist(), turns.tolist()) == (
        [2, 5, 6, 9, 1, 10, 11, 3, 4, 8, 0, 7],
        [1, 2, 3, 4, 0, 5, 6, 7, 8, 10, 11, 9],
    )
    assert [order.block_length(n) for n in (None, 0, 110_000, 2**30)] == [512, 8192, 610, 1]


def test_it_mixes_as_well_as_the_docs_say():
    size, block, rows = 50_000, 610, 64
    first, second = (order.block_permutation(size, block, 0, epoch)[0] for epoch in (0, 1))
    batch_in_second = np.argsort(second) // rows
    mates = batch_in_second[first[: size - size % rows]].reshape(-1, rows)
    again = ((mates[:, :, None] == mates[:, None, :]).sum((1, 2)) - rows).mean() / rows
    assert 0.25 < again < 0.27  # of a sample's 63 batch mates; a full shuffle gives 0.08
    assert abs(np.corrcoef(np.argsort(first), np.argsort(second))[0, 1]) < 0.2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_readers": 1, "n_decoders": 1, "read_slots": 1, "batch_slots": 1},
        {"persistent_workers": True, "n_readers": 7},
        {"persistent_workers": True, "cache": "200kB"},
    ],
    ids=str,
)
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The cache has kept nothing")
def test_the_loaders_agree(awkward, tmp_path, options):
    pack = ImageFolder(zip_of(awkward, tmp_path / "a.zip"), augment())
    for dataset, rows in ((pack, 4), (Numbers(3000), 50)):
        expected = epochs(SequentialLoader(dataset, rows, "blocks", drop_last=True), 3)
        assert epochs(DataLoader(dataset, rows, "blocks", drop_last=True, **options), 3) == expected
        assert expected[0] != expected[1]


def test_it_works_with_getitem():
    assert sorted(labels(DataLoader(Computed(700, lambda i: (i, i)), 9, "blocks"))) == [*range(700)]


@pytest.mark.slow
def test_failures_breaks_and_jumps_change_nothing():
    class Holed(Numbers):
        def read(self, i):
            return super().read(i + 0 // (i % 97))

    def story(loader):
        with loader, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            peeked = frozen(next(iter(loader)))
            loader.set_epoch(7)
            whole = [frozen(batch) for batch in loader]
            loader.set_epoch(0)
            return peeked, whole, [frozen(batch) for batch in loader]

    arguments = Holed(4000), 64, "blocks"
    ours = DataLoader(*arguments, on_error="replace", persistent_workers=True)
    assert story(ours) == story(SequentialLoader(*arguments, on_error="replace"))


@pytest.mark.slow
def test_a_dataset_is_read_in_long_runs_and_only_a_buffer_ahead(tmp_path):
    class Logged(Numbers):
        def read(self, i):
            with open(tmp_path / "log", "a") as log:
                print(i, file=log)
            return super().read(i)

    batches = iter(DataLoader(Logged(20_000), 64, "blocks", n_readers=1, n_decoders=2))
    next(batches)
    time.sleep(0.5)
    assert len((tmp_path / "log").read_text().split()) < 4000
    for _ in batches:
        pass
    read = np.loadtxt(tmp_path / "log")
    assert len(read) == 20_000 and np.count_nonzero(np.diff(read) != 1) <= 20_000 // 512 + 1


@pytest.mark.slow
def test_an_archive_is_read_in_few_requests(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for number in range(3000):
            archive.writestr(f"{number % 3}/{number}.png", PNG)
    out = run_script(
        """
        pread = os.pread
        def logged(fd, *rest):
            os.write(1, b"." * os.path.samefile(f"/proc/self/fd/{fd}", sys.argv[1]))
            return pread(fd, *rest)
        os.pread = logged
        list(DataLoader(ImageFolder(sys.argv[1]), 64, "blocks", multiprocessing_context="fork"))
        """,
        tmp_path / "a.zip",
    )
    assert 0 < len(out) < 10


def test_storage_that_is_sorted_by_class_draws_a_warning():
    paths = [os.devnull] * 2000
    with pytest.warns(UserWarning, match="shmloader pack"):
        DataLoader(ImageList(paths, np.arange(2000) // 500), shuffle="blocks")
    DataLoader(ImageList(paths, np.arange(2000) % 4), shuffle="blocks")
    DataLoader(ImageList(paths), shuffle="blocks")
    with pytest.raises(OptionError, match='"blocks"'):
        DataLoader([1], shuffle="block")


@pytest.mark.slow
def test_deflated_files_count_at_their_full_size_from_the_start_of_their_read(
    tmp_path, monkeypatch
):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for number in range(80):
            archive.writestr(f"{number:02}.bmp", bytes(1 << 20))
    monkeypatch.setattr(read_ahead, "MOST_HELD", 20 << 20)
    ahead = read_ahead.ReadAhead(ImageFolder(tmp_path / "a.zip")._files)
    ahead.add(tasks := [Task(n, n, n) for n in range(80)], 0, range(80), 80)
    runs = [ahead.take_reads(1024, tasks[0]) for _ in range(5)]
    assert list(map(len, runs)) == [16, 16, 0, 0, 0]
    for task in runs[0]:
        ahead.hold(task, memoryview(bytes(1 << 20)))
        ahead.release(task)
    assert ahead.take_reads(1024, tasks[16]) == tasks[32:48]


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_names_in_a_tar_do_not_change_the_length_of_a_block(tmp_path, format):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / f"{'long' * 40}.png").write_bytes(bytes(20_000))
    dataset = ImageFolder(tar_of(tmp_path / "set", tmp_path / "a.tar", format=format))
    shuffle = SequentialLoader(dataset, 1, "blocks").state_dict()["shuffle"]
    assert shuffle.startswith(f"blocks of {(64 << 20) // 20_512} ")


def test_large_files_fill_the_buffer_only_to_its_limit(monkeypatch):
    monkeypatch.setattr(read_ahead, "MOST_HELD", 1_000_000)
    ahead, tasks = read_ahead.ReadAhead(None), [Task(n, n, n) for n in range(3000)]
    ahead.add(tasks, 0, range(2999, -1, -1), 3000)  # what is due first is stored last
    read = []
    while run := ahead.take_reads(10, tasks[0]):
        read += run
        for task in run:
            ahead.hold(task, memoryview(bytes(10_000)))
    assert read == tasks[:-101:-1] + tasks[:16]  # beyond the limit, only those that are due soon


def test_a_full_buffer_changes_no_batch(monkeypatch):
    class Large(Numbers):
        def read(self, i):
            return super().read(i).ljust(10_000)

    monkeypatch.setattr(read_ahead, "MOST_HELD", 1_000_000)
    loader = DataLoader(Large(1200), 8, "blocks", read_slots=4, n_decoders=2, backend="thread")
    assert labels(loader) == labels(SequentialLoader(Numbers(1200), 8, "blocks"))
