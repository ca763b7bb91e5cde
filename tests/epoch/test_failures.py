"""on_error, max_errors and loader.errors."""

import shutil
import time
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Numbers, Threaded, augment, epochs, frozen, labels, workers

from shmloader import DataLoader, ImageFolder, SampleError, SequentialLoader
from shmloader.pipeline.feeder.readers import Readers
from shmloader.rng.seeds import substitutes

both = pytest.mark.parametrize("kind", [SequentialLoader, DataLoader, Threaded])
quiet = pytest.mark.filterwarnings("ignore:In epoch")


class Flawed(Numbers):
    """Bad samples fail in turn on reading, on decoding, and halfway through their row."""

    def __init__(self, size, bad):
        super().__init__(size)
        self.bad = set(bad)

    def read(self, i):
        if i in self.bad and i % 3 == 0:
            raise OSError("unreadable")
        return super().read(i)

    def decode(self, i, data):
        if i in self.bad and i % 3 == 1:
            raise ValueError("undecodable")
        label = Unconvertible() if i in self.bad else i
        return super().decode(i, data)[0], label, f"name{i}", np.random.rand()


class Unconvertible:
    def __array__(self, *_, **__):
        raise ValueError("too late")


@quiet
@settings(max_examples=50)
@given(
    st.sampled_from(["skip", "replace"]),
    st.sets(st.integers(0, 24), max_size=24),
    st.integers(1, 9),
    st.booleans(),
    st.sampled_from([1, 2, None]),
    st.sampled_from([1, 3, None]),
)
@pytest.mark.slow
def test_both_loaders_agree_and_rows_stay_together(policy, bad, size, shuffle, reads, batches):
    dataset = Flawed(25, bad)
    options = {"on_error": policy, "max_errors": 1.0}
    oracle = SequentialLoader(dataset, size, shuffle, **options)
    with DataLoader(
        dataset,
        size,
        shuffle,
        read_slots=reads,
        batch_slots=batches,
        n_decoders=2,
        persistent_workers=True,
        **options,
    ) as loader:
        for _ in range(2):
            found = list(loader)
            assert frozen(found) == frozen(list(oracle))
            assert list(map(str, loader.errors)) == list(map(str, oracle.errors))
            assert sorted(error.index for error in loader.errors) == sorted(bad)
            assert set(labels(found)) == set(range(25)) - bad
            assert len(labels(found)) == (25 if policy == "replace" else 25 - len(bad))
            for rows, indices, names, _ in found:
                assert len(rows) and (rows == indices[:, None]).all()
                assert names == [f"name{i}" for i in indices]


@given(st.integers(1, 60), st.integers(0, 99), st.data())
def test_substitutes_are_all_different(size, position, data):
    failed = data.draw(st.integers(0, size - 1))
    tried = list(substitutes(0, 0, position, failed, size))
    assert len(set(tried) & set(range(size)) - {failed}) == len(tried) == min(size - 1, 32)


@quiet
@pytest.mark.parametrize("policy", ["skip", "replace"])
@pytest.mark.slow
def test_bad_files_are_listed_with_their_paths(folder, tmp_path, policy):
    dataset = ImageFolder(shutil.copytree(folder, tmp_path / "copy"), augment())
    paths = [tmp_path / dataset.samples[index][0] for index in (0, 1, 9)]
    for path in paths:
        path.write_bytes(path.read_bytes()[:-200])
    loader = DataLoader(dataset, 4, on_error=policy, max_errors=3)
    assert epochs(loader) == epochs(SequentialLoader(dataset, 4, on_error=policy, max_errors=3))
    assert [error.path for error in loader.errors] == list(map(str, paths))


@both
def test_one_warning_sums_up_each_epoch(kind):
    loader = kind(Flawed(100, [7, 50, 51]), 8, on_error="skip")
    for epoch in range(2):
        with pytest.warns(
            UserWarning, match=f"epoch {epoch}, 3 of 100 .* skipped.*sample 7"
        ) as seen:
            for _ in loader:
                pass
        assert [w.filename for w in seen if w.category is UserWarning] == [__file__]
        assert len(loader.errors) == 3
    loader.dataset.bad.clear()
    assert len(labels(loader)) == 100 and loader.errors == []


@both
@pytest.mark.parametrize("ending", ["break", "close"])
def test_an_unfinished_epochs_failures_are_not_silent(kind, ending):
    loader = kind(Flawed(100, [1, 90]), 8, on_error="replace")
    batches = iter(loader)
    next(batches)
    with pytest.warns(UserWarning, match="1 of 100 .* replaced"):
        if ending == "close":
            loader.close()
        else:
            del batches


@both
@pytest.mark.parametrize(("limit", "allowed"), [(0, 0), (3, 3), (0.05, 5), (0.29, 29), (1, 1)])
@pytest.mark.slow
def test_max_errors_is_a_count_or_a_share(kind, limit, allowed):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "In epoch")
        loader = kind(Flawed(100, range(allowed)), 8, on_error="skip", max_errors=limit)
        assert len(labels(loader)) == 100 - allowed
    loader.dataset.bad.add(99)
    with pytest.raises(SampleError, match=f"{allowed + 1} of .* max_errors={limit}") as caught:
        list(loader)
    assert caught.value.index == 99 and not workers()


@both
def test_replace_gives_up_when_nothing_loads(kind):
    with pytest.raises(SampleError, match="in its place"):
        list(kind(Flawed(50, range(50)), 4, on_error="replace", max_errors=1.0))


@both
def test_a_raised_error_is_listed_too(kind):
    loader = kind(Flawed(9, [4]), 3)
    with pytest.raises(SampleError):
        list(loader)
    assert [error.index for error in loader.errors] == [4]


def test_persistent_workers_survive_a_raised_error_and_keep_the_next_epochs_to_themselves():
    with DataLoader(Flawed(9, [0]), 3, persistent_workers=True) as loader:
        batches = iter(loader)
        with pytest.raises(SampleError):
            next(batches)
        before = workers()
        assert labels(batches) == list(range(3, 9))
        assert len(loader.errors) == 1 and before and set(before) <= set(workers())


@quiet
@pytest.mark.slow
def test_a_first_read_that_is_reported_after_a_substitute_has_loaded(monkeypatch):
    """The first read has no room in the ring, so its bytes are stored only when it is reported."""
    report = Readers._report

    def late_report(readers, run):
        time.sleep(0.5 * isinstance(run.results[0], memoryview))
        report(readers, run)

    class SlowToStart(Flawed):
        def decode(self, i, data):
            time.sleep(0.01)
            return super().decode(i, data)

    monkeypatch.setattr(Readers, "_report", late_report)  # the forked feeder inherits it
    dataset = SlowToStart(40, [0])
    loader = DataLoader(dataset, 4, on_error="replace", batch_slots=2)
    assert epochs(loader) == epochs(SequentialLoader(dataset, 4, on_error="replace"))


@quiet
@pytest.mark.parametrize("kind", [DataLoader, Threaded])
def test_the_first_good_sample_sets_the_layout_however_late_its_read_is(kind):
    class Odd(Numbers):
        def read(self, i):
            time.sleep(0.1 * (i == 1))
            return super().read(i)

        def decode(self, i, data):
            return np.full(2, 1 // i, np.float64 if i == 2 else np.float32), i

    loader = kind(Odd(5), 5, on_error="skip", max_errors=2)
    assert labels(loader) == [1, 3, 4]
