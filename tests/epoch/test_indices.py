"""with_indices= and pad_last=."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Numbers, Threaded, frozen, is_shared

from shmloader import DataLoader, DatasetError, SampleError, SequentialLoader

pytestmark = pytest.mark.filterwarnings("ignore:In epoch")
every = pytest.mark.parametrize("kind", [SequentialLoader, DataLoader, Threaded])
BOTH = {"with_indices": True, "pad_last": True}


class Marked(Numbers):
    """Every field of sample i shows i + 1. A bad one fails in reading, or halfway through a row."""

    def __init__(self, size, bad=()):
        super().__init__(size)
        self.bad = set(bad)

    def read(self, i):
        if i in self.bad and i % 2:
            raise OSError("unreadable")
        return b"%d" % (i + 1)

    def decode(self, i, data):
        label = np.ma.array(0) if i in self.bad else i + 1
        return np.full(64, int(data), np.int32), {"label": label, "name": f"name{i + 1}"}


def checked_epoch(loader):
    """Returns each batch's indices and bytes, or None for an error. The rows must match."""
    results, batches = [], iter(loader)
    while True:
        try:
            indices, (arrays, fields) = batch = next(batches)
        except StopIteration:
            return results
        except SampleError:
            results.append(None)
            continue
        assert indices.dtype == np.int64 and arrays.shape == (len(indices), 64)
        assert (indices + 1 == arrays.T).all() and (fields["label"] == indices + 1).all()
        assert fields["name"] == [f"name{i + 1}" if i >= 0 else "" for i in indices]
        results.append((indices.tolist(), frozen(batch)))


def indices_in(epoch):
    return [index for batch in epoch if batch for index in batch[0] if index >= 0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [DataLoader, Threaded])
@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
@settings(max_examples=8)
@given(random=st.randoms(use_true_random=True))
def test_indices_name_the_rows_under_each_error_policy(kind, on_error, random):
    size, rows, ranks = random.randint(3, 30), random.randint(2, 7), random.randint(1, 3)
    bad = random.sample(range(1, size), size // 3)
    weights = [1] + [random.choice([0, 1, 5]) for _ in range(size - 1)]
    order = random.choice([{}, {"shuffle": True}, {"shuffle": "blocks"}, {"weights": weights}])
    pads = ranks > 1 or random.random() < 0.5
    options = order | {"on_error": on_error, "max_errors": 99, "with_indices": True}
    options |= {"pad_last": pads, "rank": random.randrange(ranks), "world_size": ranks}
    reference = SequentialLoader(Marked(size, bad), rows, **options)
    with kind(Marked(size, bad), rows, persistent_workers=random.random() < 0.5, **options) as own:
        for _ in range(2):
            epoch = checked_epoch(own)
            assert epoch == checked_epoch(reference)
            assert not set(bad) & set(indices_in(epoch))
            assert not pads or all(len(batch[0]) == rows for batch in epoch if batch)
            assert "weights" not in order or all(weights[i] for i in indices_in(epoch))


@given(
    st.integers(1, 25),
    st.integers(1, 5),
    st.lists(st.integers(1, 6), min_size=2, max_size=2),
    st.sampled_from([False, True, "blocks"]),
    st.sets(st.integers(1, 24), max_size=6),
    st.integers(0, 5),
)
def test_ranks_count_each_sample_once_even_across_a_resume(size, rows, ranks, shuffle, bad, stop):
    def loaders(count):
        options = BOTH | {"on_error": "skip", "max_errors": 99, "world_size": count}
        dataset = Marked(size, bad)
        return [SequentialLoader(dataset, rows, shuffle, rank=r, **options) for r in range(count)]

    seen = []
    for loader in loaders(max(2, ranks[0])):
        for _, (indices, _) in zip(range(min(stop, len(loader) - 1)), loader, strict=False):
            seen += indices[indices >= 0].tolist()
    state, lengths = loader.state_dict(), set()
    for loader in loaders(ranks[1]):
        loader.load_state_dict(state)
        epoch = checked_epoch(loader)
        assert all(len(indices) == rows for indices, _ in epoch)
        seen += indices_in(epoch)
        lengths.add(len(epoch))
    assert sorted(seen) == sorted(set(range(size)) - bad) and len(lengths) == 1


@every
@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [False, "blocks"])
def test_a_rank_with_no_good_sample_gets_padding_and_only_its_own_errors(kind, shuffle):
    options = BOTH | {"on_error": "skip", "max_errors": 1, "world_size": 4}
    if kind is not SequentialLoader:
        options["persistent_workers"] = not shuffle
    seen, errors = [], []
    for rank in range(4):
        with kind(Marked(3, bad=[0, 1]), 2, shuffle, rank=rank, **options) as loader:
            for _ in range(2):
                [(indices, _)] = checked_epoch(loader)
                seen += indices
                errors += [error.index for error in loader.errors]
    assert sorted(seen) == [-1] * 14 + [2, 2] and sorted(errors) == [0, 0, 1, 1]


@every
def test_a_rank_says_why_it_cannot_learn_the_shapes(kind):
    with pytest.raises(DatasetError, match=r"No sample .* Cannot load sample 0"):
        list(kind(Marked(1, bad=[0]), pad_last=True, world_size=2))


def test_a_state_from_after_an_error_in_a_padded_batch_loads():
    loader = SequentialLoader(Marked(2, bad=[0, 1]), 1, "blocks", rank=2, world_size=3, **BOTH)
    with pytest.raises(SampleError):
        list(loader)
    loader.load_state_dict(loader.state_dict())
    assert list(loader) == []


@every
def test_a_dataset_smaller_than_a_batch_is_padded(kind):
    [(numbers, names)] = kind([(1.5, "a"), (2.5, "b")], 4, pad_last=True)
    assert (numbers.tolist(), names) == ([1.5, 2.5, 0, 0], ["a", "b", "", ""])
    assert list(kind(["a"], 2, pad_last=True)) == [["a", ""]]
    assert list(kind([], 2, pad_last=True)) == []


def test_drop_last_still_drops_and_padding_is_not_counted():
    options = BOTH | {"drop_last": True, "on_error": "skip", "max_errors": 1}
    loader = SequentialLoader(Marked(7, bad=[1]), 3, **options)
    assert [indices for indices, _ in checked_epoch(loader)] == [[0, 2, -1], [3, 4, 5]]
    assert loader.stats().images == 5


@pytest.mark.parametrize("kind", [DataLoader, Threaded])
def test_kept_indices_hold_no_slot_and_padding_hides_a_slots_old_rows(kind):
    loader, kept = kind(Marked(41), 4, batch_slots=4, **BOTH), []
    for indices, (arrays, _) in loader:
        assert is_shared(arrays) and (indices + 1 == arrays.T).all()
        kept += [indices]
    assert np.concatenate(kept).tolist() == [*range(41), -1, -1, -1]
    assert loader.stats().copies == 0
