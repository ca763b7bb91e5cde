"""shuffle="blocks" on several ranks: what each rank reads, and saved states."""

import hashlib
import itertools
import json
import os
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Computed, Numbers, Threaded, encode, epochs, frozen, labels, noise

from shmloader import DataLoader, ImageFolder, ImageList, OptionError, SequentialLoader
from shmloader.epoch import order, splits
from shmloader.epoch.order import OrderSampler
from shmloader.storage.filesystem import FileSystem

# Release 1 saved each state, resumed it, and hashed two epochs of each rank as `digest` does.
RELEASE_1 = json.loads(
    (Path(__file__).parents[1] / "stored" / "ranks-blocks-states-1.json").read_text()
)


def noisy(size=3001):
    return Computed(size, lambda i: (np.random.randint(1 << 30), i))


def digest(batches):
    text = json.dumps([[x.tolist(), y.tolist()] for x, y in batches])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def ranks_of(dataset, rows, ranks, state=None, kind=SequentialLoader, **options):
    loaders = [
        kind(dataset, rows, "blocks", rank=rank, world_size=ranks, **options)
        for rank in range(ranks)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def samplers_of(size, rows, block, ranks, drop_last=False, earlier=(), position=0):
    now = splits.continued(earlier, position, ranks)
    return [
        OrderSampler(size, rows, True, drop_last, 3, block, rank=rank, world_size=ranks, splits=now)
        for rank in range(ranks)
    ]


RUNS = st.tuples(st.integers(1, 7), st.integers(1, 6), st.integers(0, 12), st.booleans())


@given(st.integers(0, 300), st.integers(1, 20), st.lists(RUNS, min_size=1, max_size=6))
@pytest.mark.slow
def test_an_epoch_holds_each_sample_once_however_often_the_ranks_change(size, block, runs):
    seen, position, earlier = [], 0, ()
    for ranks, rows, steps, drop_last in [*runs, (1, 1, size, False)]:
        samplers = samplers_of(size, rows, block, ranks, drop_last, earlier, position)
        try:
            batches = samplers[0].batches_left(position)
        except OptionError:
            continue
        for sampler in samplers:
            requests = list(sampler.requests(1, position))
            lengths = {len(request.indices) for request in requests}
            assert len(requests) == batches
            assert lengths <= ({rows} if drop_last else set(range(1, rows + 1)))
            seen += [index for request in requests[:steps] for index in request.indices.tolist()]
        for _ in range(min(steps, batches)):
            position = samplers[0].next_position(position)
        saved = json.loads(json.dumps(splits.before(samplers[0].splits, position)))
        earlier = splits.parse(saved, position, size)
        assert len(seen) == position
    assert sorted(seen) == list(range(size))


@given(st.integers(8, 400), st.integers(2, 9), st.integers(1, 30), st.integers(1, 8))
def test_a_rank_reads_whole_blocks_and_knows_how_far_it_may_read(size, rows, block, ranks):
    seeks = 0
    for sampler in samplers_of(size, rows, block, ranks):
        requests = list(sampler.requests(1))
        turns = np.concatenate([request.turns for request in requests])
        indices = np.concatenate([request.indices for request in requests])
        seeks += np.count_nonzero(np.diff(indices[np.argsort(turns)]) != 1)
        delays = np.arange(len(turns)) - (turns - turns.min())
        assert np.abs(delays).max() < order.BLOCKS_MIXED * block < sampler.lookahead
        stops = itertools.accumulate(len(request.turns) for request in requests)
        assert [each.settled for each in requests] == [min(turns[n:], default=size) for n in stops]
    assert seeks <= size // block + 1


@given(*map(st.integers, (0, 1, 1, 0), (200, 9, 20, 200)), st.booleans())
def test_a_single_rank_has_the_order_of_release_1(size, rows, block, position, drop_last):
    position = min(position, size)
    [new] = samplers_of(size, rows, block, 1, drop_last, [splits.Split(0, 1)], position)
    old = OrderSampler(size, rows, True, drop_last, 3, block)
    assert frozen(list(new.requests(1, position))) == frozen(list(old.requests(1, position)))


@pytest.mark.slow
def test_four_ranks_together_read_as_much_as_one(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for number in range(1000):
            archive.writestr(f"{number % 3}/{number}.png", encode(noise(16, 16, number), "PNG"))
    dataset, read_range, lengths = ImageFolder(tmp_path / "a.zip"), FileSystem.read_range, []

    def counted(self, path, start, stop):
        lengths.append(stop - start)
        return read_range(self, path, start, stop)

    def bytes_read(ranks, state=None):
        lengths.clear()
        for loader in ranks_of(dataset, 25, ranks, state, Threaded, n_decoders=1):
            assert len(labels(loader)) == 1000 // ranks
        return sum(lengths)

    monkeypatch.setattr(FileSystem, "read_range", counted)
    monkeypatch.setattr(order, "_BLOCK_BYTES", 50_000)
    alone = bytes_read(1)
    assert 0.9 < alone / os.path.getsize(tmp_path / "a.zip") < 1.05
    assert 0.99 < bytes_read(4) / alone < 1.05
    assert bytes_read(4, ranks_of(dataset, 25, 1)[0].state_dict() | {"version": 1}) / alone > 3


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.slow
def test_persistent_workers_resume_on_other_ranks_as_the_sequential_loader_does(drop_last):
    before = ranks_of(Numbers(3001), 50, 3)[0]
    list(itertools.islice(before, 4))
    given = Numbers(3001), 64, 2, before.state_dict()
    ours = ranks_of(*given, DataLoader, drop_last=drop_last, persistent_workers=True)[1]
    expected = epochs(ranks_of(*given, drop_last=drop_last)[1], 3)
    assert epochs(ours, 3) == expected
    fresh = ranks_of(*given[:3], drop_last=drop_last)[1]
    fresh.set_epoch(1)
    assert epochs(fresh, 2) == expected[1:]


@pytest.mark.parametrize("stop", [0, 1, 7, 8, 9])
def test_the_same_ranks_resume_with_the_bytes_of_an_unbroken_run(stop):
    unbroken = [epochs(loader)[0] for loader in ranks_of(noisy(97), 4, 3)]
    saver = ranks_of(noisy(97), 4, 3)[2]
    list(itertools.islice(saver, stop))
    for loader, whole in zip(ranks_of(noisy(97), 4, 3, saver.state_dict()), unbroken, strict=True):
        assert loader.state_dict() == saver.state_dict()
        loader.set_epoch(0)
        assert epochs(loader)[0] == whole[stop % len(whole) :]


@pytest.mark.slow
def test_any_ranks_state_resumes_after_several_changes_in_one_epoch():
    state, seen = None, []
    for ranks, rows, steps in [(4, 16, 5), (4, 9, 2), (7, 8, 0), (1, 30, 4), (3, 16, 6), (5, 9, 3)]:
        loaders = ranks_of(Numbers(3001), rows, ranks, state)
        seen += [i for loader in loaders for i in labels(itertools.islice(loader, steps))]
        state = loaders[-1].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
    assert (state["version"], state["splits"]) == (2, [[0, 4], [392, 1], [512, 3], [800, 5]])
    assert len(json.dumps(state)) < 250
    loaders = ranks_of(Numbers(3001), 16, 2, state)
    assert sorted(seen + [i for loader in loaders for i in labels(loader)]) == list(range(3001))
    assert loaders[0].state_dict() == state | {"epoch": 1, "position": 0, "splits": []}


@pytest.mark.parametrize("case", RELEASE_1, ids=lambda case: str(case["state"]["position"]))
@pytest.mark.slow
def test_a_state_of_release_1_gives_its_batches_also_after_another_save(case):
    def resumed(state):
        given = noisy(), case["batch_size"], len(case["digests"]), state
        return ranks_of(*given, drop_last=case["drop_last"])

    for rank, expected in enumerate(case["digests"]):
        loader = resumed(case["state"])[rank]
        assert loader.state_dict() == case["state"]
        first = [next(iter(loader))]
        loader = resumed(loader.state_dict())[rank]
        assert [digest([*first, *loader]), digest(loader)] == expected


@pytest.mark.parametrize("kind", [SequentialLoader, DataLoader])
@pytest.mark.filterwarnings("ignore:In epoch")
@pytest.mark.slow
def test_augmentation_and_replacements_do_not_depend_on_the_number_of_ranks(kind):
    def rows(loaders):
        return sorted(pair for each in loaders for x, y in each for pair in zip(x, y, strict=True))

    dataset = Computed(700, lambda i: (np.random.randint(1 << 30), i + 0 // (i % 97)))
    options = {"on_error": "replace", "max_errors": 1.0}
    alone = rows(ranks_of(dataset, 16, 1, **options))
    assert rows(ranks_of(dataset, 16, 3, None, kind, **options)) == alone


def test_a_later_state_ends_the_order_of_release_1():
    [loader, _], [fresh, _] = (
        ranks_of(noisy(), 32, 2, RELEASE_1[1]["state"]),
        ranks_of(noisy(), 32, 2),
    )
    loader.load_state_dict(fresh.state_dict())
    assert digest(itertools.islice(loader, 2)) == digest(itertools.islice(fresh, 2))


def test_version_2_of_the_state_never_changes_its_meaning():
    state = ranks_of(Numbers(3001), 4, 1, seed=7)[0].state_dict()
    state |= {"epoch": 2, "position": 1100, "splits": [[0, 4], [800, 3]]}
    assert [labels([next(iter(each))]) for each in ranks_of(Numbers(3001), 3, 2, state)] == [
        [38, 97, 2457],
        [388, 2119, 327],
    ]


def test_other_shuffles_still_save_version_1():
    state = SequentialLoader(Numbers(9), 2, True, world_size=2).state_dict()
    assert state["version"] == 1 and "splits" not in state


DAMAGED = [None, "", [], [[0]], [[0, 0]], [[0, "2"]], [[4, 2]], [[0, 2], [0, 4]], [[0, 2], [60, 2]]]


@pytest.mark.parametrize("damaged", [*DAMAGED, [[0, 7]], [[0, 10**12]]], ids=str)
def test_damaged_splits_are_refused_and_change_nothing(damaged):
    [loader] = ranks_of(Numbers(100), 4, 1)
    state = loader.state_dict()
    with pytest.raises(OptionError, match="damaged"):
        loader.load_state_dict(state | {"seed": 5, "position": 40, "splits": damaged})
    assert loader.state_dict() == state


def test_a_state_of_a_later_release_is_refused():
    [loader] = ranks_of(Numbers(9), 4, 1)
    with pytest.raises(OptionError, match="Upgrade"):
        loader.load_state_dict(loader.state_dict() | {"version": 4})


def test_a_small_set_that_is_sorted_by_class_draws_a_warning_only_on_several_ranks():
    dataset = ImageList([os.devnull] * 200, np.arange(200) // 50)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ranks_of(dataset, 4, 1)
        assert not caught
    with pytest.warns(UserWarning, match="shmloader pack"):
        ranks_of(dataset, 4, 2)
