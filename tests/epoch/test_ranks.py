"""rank and world_size, and saved states, on the core loaders."""

import itertools
import json
import os
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Computed, Numbers, Threaded, epochs, frozen, labels, zip_of

from shmloader import (
    DataLoader,
    DatasetError,
    ImageFolder,
    OptionError,
    SampleError,
    SequentialLoader,
)
from shmloader.epoch.order import OrderSampler

both = pytest.mark.parametrize("kind", [SequentialLoader, DataLoader, Threaded])


def noisy(size):
    return Computed(size, lambda i: (np.random.rand(3), i))


def by_index(loaders):
    rows = [
        (i, row.tobytes())
        for loader in loaders
        for x, y in loader
        for row, i in zip(x, y.tolist(), strict=True)
    ]
    assert len(dict(rows)) == len(rows)
    return dict(rows)


@given(*map(st.integers, (0, 1, 1, 0), (200, 9, 9, 200)), st.booleans(), st.sampled_from([0, 3]))
@pytest.mark.slow
def test_ranks_share_the_rest_of_an_epoch_in_equally_many_steps(
    size, rows, ranks, begin, drop, block
):
    begin = min(begin, size)
    left = size - begin
    orders = [
        OrderSampler(size, rows, True, drop, 0, block, rank=r, world_size=ranks)
        for r in range(ranks)
    ]
    if not drop and (0 < left < ranks or (rows == 1 and left % ranks)):
        with pytest.raises(OptionError, match="drop_last=True"):
            orders[0].batches_left(begin)
        return
    shares = [list(order.requests(2, begin)) for order in orders]
    assert {len(steps) for steps in shares} == {orders[0].batches_left(begin)}
    lengths = {len(step.indices) for steps in shares for step in steps}
    assert lengths <= ({rows} if drop else set(range(1, rows + 1)))
    whole = [
        int(step.indices[0]) for step in OrderSampler(size, 1, True, False, 0, block).requests(2)
    ]
    dealt = [i for steps in zip(*shares, strict=True) for step in steps for i in step.indices]
    assert dealt == whole[begin : size - left % (rows * ranks) * drop]


@pytest.mark.parametrize("kind", [SequentialLoader, DataLoader])  # threads share np.random
def test_augmentation_does_not_depend_on_the_number_of_ranks(kind):
    alone = by_index([SequentialLoader(noisy(41), 4, True)])
    assert by_index(kind(noisy(41), 4, True, rank=r, world_size=3) for r in range(3)) == alone


@both
def test_a_split_that_cannot_be_even_is_refused(kind):
    with pytest.raises(OptionError, match="larger batch_size"):
        iter(kind(Numbers(7), 1, world_size=2))
    with pytest.raises(OptionError, match="rank"):
        kind(Numbers(7), rank=2, world_size=2)


@both
@pytest.mark.filterwarnings("ignore:In epoch")
@pytest.mark.slow
def test_a_batch_with_every_sample_skipped_is_still_a_step(kind):
    def loader(bad):
        dataset = Computed(16, lambda i: (np.ones(5) * (1 // (i not in bad)), str(i)))
        return kind(dataset, 2, on_error="skip", max_errors=1.0, world_size=2)

    batches = list(loader({0, 1, 4, 5, 12, 13}))
    assert [x.shape for x, _ in batches] == [(0, 5), (0, 5), (2, 5), (0, 5)]
    assert [names for _, names in batches] == [[], [], ["8", "9"], []]
    with pytest.raises(DatasetError, match="No sample of this rank"):
        list(loader(range(16)))


@both
@pytest.mark.slow
def test_with_several_ranks_a_peek_does_not_advance_the_epoch(kind):
    expected = epochs(SequentialLoader(Numbers(20), 2, True, world_size=2), 3)
    with kind(Numbers(20), 2, True, world_size=2) as loader:
        next(iter(loader))
        with pytest.warns(UserWarning, match="unfinished"):
            assert [frozen(batch) for batch in loader] == expected[0]
        assert frozen(next(iter(loader))) == expected[1][0]
        loader.set_epoch(2)
        assert [frozen(batch) for batch in loader] == expected[2]


@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.parametrize("stop", [0, 1, 5, 6, 8])
@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.slow
def test_a_resumed_run_gives_the_bytes_of_an_unbroken_one(shuffle, stop, sets_epoch):
    def run(loader, first):
        for epoch in range(first, 3):
            if sets_epoch:
                loader.set_epoch(epoch)
            yield from map(frozen, loader)

    unbroken = list(run(SequentialLoader(noisy(23), 4, shuffle, seed=9), 0))
    with DataLoader(noisy(23), 4, shuffle, seed=9, persistent_workers=True) as loader:
        list(itertools.islice(run(loader, 0), stop))
        state = json.loads(json.dumps(loader.state_dict()))
    for resumed in (
        DataLoader(noisy(23), 4, shuffle, n_decoders=3),
        SequentialLoader(noisy(23), 4, shuffle),
    ):
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert list(run(resumed, state["epoch"])) == unbroken[stop:]


def test_resuming_reads_nothing_again(tmp_path):
    class Once(Numbers):
        def read(self, i):
            (tmp_path / str(i)).touch()
            return super().read(i)

    first = SequentialLoader(Once(40), 4, True)
    done = labels(itertools.islice(first, 6))
    for name in os.listdir(tmp_path):
        (tmp_path / name).unlink()
    (second := DataLoader(Once(40), 4, True)).load_state_dict(first.state_dict())
    assert len(batches := iter(second)) == 4
    assert set(labels(batches)) == set(map(int, os.listdir(tmp_path))) == set(range(40)) - set(done)


def test_any_ranks_state_resumes_at_another_world_size():
    before = [SequentialLoader(noisy(53), 3, True, rank=r, world_size=4) for r in range(4)]
    done = by_index(itertools.islice(loader, 2) for loader in before)
    assert all(loader.state_dict() == before[0].state_dict() for loader in before)
    after = [DataLoader(noisy(53), 5, True, rank=r, world_size=3) for r in range(3)]
    for loader in after:
        loader.load_state_dict(before[3].state_dict())
    rest = by_index(after)
    assert len(done) + len(rest) == 53 and done | rest == by_index(
        [SequentialLoader(noisy(53), 1, True)]
    )


def test_a_batch_that_raised_counts_as_passed():
    loader = DataLoader(Computed(9, lambda i: 1 // (i != 4)), 2)
    with pytest.raises(SampleError):
        list(loader)
    assert loader.state_dict()["position"] == 6


def test_a_state_follows_the_files_but_not_to_another_dataset(awkward, tmp_path):
    state = SequentialLoader(ImageFolder(awkward), 2, True).state_dict()
    assert len(json.dumps(state)) < 200
    pack = ImageFolder(zip_of(awkward, tmp_path / "a.zip"))
    DataLoader(pack, 2, True).load_state_dict(state)
    moved = shutil.copytree(awkward, tmp_path / "moved")
    (moved / "cat/1.jpg").rename(moved / "dog/1.jpg")
    for other in (ImageFolder(moved), Numbers(15)):
        with pytest.raises(DatasetError, match="another dataset"):
            DataLoader(other, 2, True).load_state_dict(state)
    blocks = DataLoader(ImageFolder(awkward), 2, "blocks").state_dict()
    with pytest.raises(OptionError, match="shuffle"):
        DataLoader(pack, 2, "blocks").load_state_dict(blocks)


@pytest.mark.parametrize(
    "change",
    [{"version": 2}, {"shmloader": "torch"}, {"shuffle": False}, {"position": 99}, {"epoch": "1"}],
    ids=str,
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(change):
    loader = SequentialLoader(Numbers(9), 2, True)
    state = loader.state_dict()
    with pytest.raises(OptionError):
        loader.load_state_dict(state | {"seed": 5} | change)
    assert loader.state_dict() == state


def test_the_rest_of_an_epoch_may_split_evenly_where_the_whole_would_not():
    first = SequentialLoader(Numbers(5))
    next(iter(first))
    ranks = [SequentialLoader(Numbers(5), rank=rank, world_size=2) for rank in range(2)]
    for loader in ranks:
        loader.load_state_dict(first.state_dict())
    assert [labels(loader) for loader in ranks] == [[1, 3], [2, 4]]
