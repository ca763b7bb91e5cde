"""weights= and num_samples=."""

import inspect
import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    PNG,
    Computed,
    Numbers,
    Threaded,
    augment,
    epochs,
    frozen,
    labels,
    tar_with,
    zip_of,
)

from shmloader import (
    DataLoader,
    ImageFolder,
    ImageList,
    ImageShards,
    OptionError,
    SampleError,
    SequentialLoader,
)
from shmloader.epoch.weights import weighted_choice
from shmloader.rng.seeds import substitutes

fronts = pytest.mark.parametrize("kind", [SequentialLoader, DataLoader])
backends = pytest.mark.parametrize("kind", [DataLoader, Threaded])
some_weights = st.lists(st.just(0) | st.floats(0.01, 100), min_size=1, max_size=12).filter(any)


def drawn(dataset, weights, count):
    return weighted_choice(weights, dataset).draw(0, 0, 0, count)


def with_targets(targets, size=None):
    dataset = Numbers(len(targets) if size is None else size)
    dataset.targets = targets
    return dataset


def test_the_draw_and_the_state_never_change():
    weights = [1, 0, 2.5, 0.1, 4]
    loader = SequentialLoader(Numbers(5), 6, seed=7, weights=weights, num_samples=12)
    assert [labels(loader), labels(loader)] == [
        [2, 2, 4, 2, 4, 4, 4, 2, 4, 4, 4, 4],
        [4, 4, 4, 0, 2, 0, 2, 0, 4, 4, 2, 4],
    ]
    assert list(substitutes(7, 0, 3, 4, weighted_choice(weights, Numbers(5)))) == [0, 2, 3]
    assert loader.state_dict() == {
        "shmloader": "loader",
        "version": 3,  # earlier releases refuse it
        "dataset": "Numbers of 5 samples",
        "shuffle": True,
        "seed": 7,
        "epoch": 2,
        "position": 0,
        "weights": "digest 0cf040985adf78fa",
        "num_samples": 12,
    }


@given(some_weights, st.sampled_from([1e-315, 1e-30, 1, 1e306]), st.integers(), st.integers(0, 99))
def test_frequencies_follow_the_weights(weights, scale, seed, epoch):
    choice = weighted_choice(np.multiply(weights, scale), range(len(weights)))
    counts = np.bincount(choice.draw(seed, epoch, 0, 20_000), minlength=len(weights))
    expected = 20_000 * np.divide(weights, sum(weights))
    assert (abs(counts - expected) <= 5 * np.sqrt(expected) + 3 * (expected > 0)).all()


@given(some_weights, st.integers(0, 999))
def test_replacements_are_the_other_samples_that_have_a_weight(weights, place):
    choice = weighted_choice(weights, range(len(weights)))
    [failed] = choice.draw(0, 0, place, place + 1).tolist()
    tried = substitutes(0, 0, place, failed, choice)
    assert sorted([failed, *tried]) == np.flatnonzero(weights).tolist()


def test_replacements_follow_the_weights_however_heavy_the_failed_sample_is():
    choice = weighted_choice([1, 1e9, 0, 3], range(4))
    first = [next(substitutes(0, 0, place, 1, choice)) for place in range(2000)]
    assert np.bincount(first) / 2000 == pytest.approx([0.25, 0, 0, 0.75], abs=0.04)
    assert list(substitutes(0, 0, 0, 1, weighted_choice([1e-300, 1e300], range(2)))) == [0]


@settings(max_examples=40)
@given(some_weights, st.integers(1, 40), st.integers(1, 5), st.integers(1, 4), st.integers(0, 9))
def test_ranks_share_one_draw_and_resume_it(weights, count, rows, ranks, stop):
    dataset = Computed(len(weights), lambda i: np.random.rand())
    options = {"weights": weights, "num_samples": count, "with_indices": True, "pad_last": True}

    def real(batches):
        return [row for batch in batches for row in zip(*batch, strict=True) if row[0] >= 0]

    whole = SequentialLoader(dataset, 3, seed=5, **options)
    expected, first = real(whole), SequentialLoader(dataset, 2, seed=5, **options)
    before = [batch for _, batch in zip(range(min(stop, len(first) - 1)), first, strict=False)]
    after = []
    for rank in range(ranks):
        loader = SequentialLoader(dataset, rows, rank=rank, world_size=ranks, **options)
        loader.load_state_dict(json.loads(json.dumps(first.state_dict())))
        after.append(list(loader))
    assert real(before + [batch for step in zip(*after, strict=True) for batch in step]) == expected
    assert len({value for _, value in expected}) == count  # a repeat is augmented anew


@backends
@pytest.mark.slow
@pytest.mark.parametrize("cache", ["cache", "cache_dir"])
def test_persistent_workers_and_caches_give_the_same_batches(kind, cache, folder, tmp_path):
    dataset = ImageFolder(zip_of(folder, tmp_path / "all.zip"), augment())
    options = {"weights": np.arange(23) % 3, "num_samples": 70, "with_indices": True}
    cached = {cache: "50MB" if cache == "cache" else tmp_path / "cache"}
    loader = kind(dataset, 32, persistent_workers=True, **options, **cached)
    assert epochs(loader, 3) == epochs(SequentialLoader(dataset, 32, **options), 3)
    assert loader.stats().cache_hits == 70


@backends
@pytest.mark.slow
def test_workers_resume_a_weighted_epoch(kind):
    options = {"weights": range(9), "num_samples": 30, "rank": 1, "world_size": 2}
    first, resumed = (make(Numbers(9), 4, **options) for make in (SequentialLoader, kind))
    batches = iter(first)
    next(batches)
    resumed.load_state_dict(first.state_dict())
    assert epochs(resumed) == [list(map(frozen, batches))]


@fronts
def test_shuffle_makes_no_difference_but_blocks_are_refused(kind):
    dataset = with_targets([0, 0, 0, 1])
    plain, shuffled = (kind(dataset, 2, shuffle, weights="balanced") for shuffle in (False, True))
    shuffled.load_state_dict(plain.state_dict())
    assert len(plain) == 2 and epochs(plain) == epochs(shuffled)
    assert json.loads(plain.stats().to_json())["parameters"]["weights"] == "balanced"
    with pytest.raises(OptionError, match="Remove one of the two"):
        kind(dataset, 2, "blocks", weights="balanced")


@pytest.mark.parametrize(
    "targets",
    [
        [5] * 9 + [-1],
        ["cat"] * 9 + ["dog"],
        ["cat"] * 9 + [1],
        np.array(["cat"] * 9 + ["dog"]),
        np.arange(10) == 9,
        (0.0,) * 9 + (1.0,),
    ],
)
def test_balanced_makes_the_classes_equally_likely(targets):
    for dataset in (with_targets(targets), ImageList(["a.jpg"] * 10, targets)):
        shares = np.bincount(drawn(dataset, "balanced", 20_000)) / 20_000
        assert shares == pytest.approx([1 / 18] * 9 + [1 / 2], abs=0.015)


@pytest.mark.parametrize("label", ["cls", "txt"])
def test_balanced_uses_the_labels_of_shards(label, tmp_path):
    members = [
        (f"{n}.{extension}", data)
        for n in range(10)
        for extension, data in [("png", PNG), (label, b"%d" % (n == 9))]
    ]
    dataset = ImageShards(tar_with(tmp_path / "0.tar", members), label=label)
    assert (drawn(dataset, "balanced", 5000) == 9).mean() == pytest.approx(0.5, abs=0.03)


def test_balanced_uses_the_targets_of_a_subclass():
    class Relabelled(ImageList):
        targets = (0, 0, 0, 1)

    share = (drawn(Relabelled(["a.jpg"] * 4), "balanced", 5000) == 3).mean()
    assert share == pytest.approx(0.5, abs=0.03)


@pytest.mark.slow
def test_weights_and_targets_may_be_tensors():
    torch = pytest.importorskip("torch")
    expected = drawn(range(3), [1, 1, 2], 50).tolist()
    for dtype in (torch.int32, torch.float32, torch.bfloat16):
        weights = torch.tensor([1, 1, 2], dtype=dtype, requires_grad=dtype.is_floating_point)
        assert drawn(range(3), weights, 50).tolist() == expected
    for targets in (torch.tensor([4, 4, 7]), list(torch.tensor([4, 4, 7]))):
        assert drawn(with_targets(targets), "balanced", 50).tolist() == expected


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (Numbers(2), "Numbers has no attribute `targets`"),
        (with_targets([0, 1], size=3), "each of the 3 samples"),
        (with_targets([[0], [1, 2]]), "each of the 2 samples"),
        (with_targets([[0, 1], [1, 0]]), "one whole number or string"),
        (with_targets([0.5, 1.5]), "one whole number or string"),
        (with_targets([0, np.nan]), "one whole number or string"),
        (with_targets([{}, {}]), "one whole number or string"),
        (with_targets([]), "No sample has a weight"),
    ],
)
def test_balanced_says_why_it_cannot_use_the_labels(dataset, message):
    with pytest.raises(OptionError, match=message):
        SequentialLoader(dataset, weights="balanced")


@fronts
@pytest.mark.parametrize(
    ("weights", "count", "message"),
    [
        ([1, 2], None, "has 3 samples, but weights has 2"),
        ([1, -2, 1], None, r"weights\[1\] is -2"),
        ([1, 1, np.nan], None, r"weights\[2\] is nan"),
        ([np.inf, 1, 1], None, r"weights\[0\] is inf"),
        ([0, 0, 0], None, "No sample has a weight above 0"),
        (np.ones((3, 1)), None, r"shape \(3,\), not \(3, 1\)"),
        *(
            (weights, None, "one number for each sample")
            for weights in ("even", True, {0: 1}, list("123"), [1j] * 3, [[1], 2, 3], [10**400] * 3)
        ),
        (None, 5, "needs that too"),
        ([1, 1, 1], 0, "num_samples must be at least 1"),
        ([1, 1, 1], 2.5, "num_samples must be a whole number"),
        ([1, 1, 1], 10**30, "num_samples must be at most"),
    ],
)
def test_bad_weights_are_refused_at_once(kind, weights, count, message):
    with pytest.raises(OptionError, match=message):
        kind(Numbers(3), weights=weights, num_samples=count)


@pytest.mark.parametrize(
    ("saved", "own", "name"),
    [
        ({"weights": [1, 2, 3]}, {"weights": [1, 2, 4]}, "weights"),
        ({"weights": [1, 2, 3]}, {}, "weights"),
        ({}, {"weights": [1, 1, 1]}, "weights"),
        ({"weights": [1, 2, 3]}, {"weights": [1, 2, 3], "num_samples": 4}, "num_samples"),
    ],
)
def test_the_state_of_another_draw_is_refused(saved, own, name):
    state = SequentialLoader(Numbers(3), shuffle=True, **saved).state_dict()
    with pytest.raises(OptionError, match=f"saved with {name}="):
        SequentialLoader(Numbers(3), shuffle=True, **own).load_state_dict(state)


def test_the_loader_keeps_the_weights_that_it_was_given():
    dataset, weights = Numbers(3), np.array([0.0, 1.0, 0.0])
    loader = SequentialLoader(dataset, weights=weights)
    weights[:] = 1
    assert labels(loader) == labels(pickle.loads(pickle.dumps(loader))) == [1, 1, 1]
    dataset.size = 4
    with pytest.raises(OptionError, match="the dataset now has 4"):
        iter(loader)


@fronts
def test_an_epoch_may_be_far_too_long_to_list(kind):
    with kind(Numbers(2), 8, weights=[0, 1], num_samples=10**15) as loader:
        assert labels([next(iter(loader))]) == [1] * 8 and len(loader) == 10**15 // 8


@fronts
def test_a_failed_sample_is_not_replaced_by_one_of_weight_0(kind):
    loader = kind(Computed(3, lambda i: 1 / i), weights=[1, 0, 0], on_error="replace", max_errors=9)
    with pytest.raises(SampleError, match="all that were tried in its place"):
        list(loader)


@fronts
def test_each_argument_of_pytorch_gets_advice(kind):
    advice = {"num_workers": "n_decoders=", "sampler": "weights=", "timeout": "sample_timeout="}
    others = "batch_sampler collate_fn pin_memory prefetch_factor worker_init_fn generator in_order"
    for name in (*advice, *others.split()):
        with pytest.raises(OptionError, match=f"^{name}= .*{advice.get(name, '')}") as caught:
            kind([1], **{name: None})
        assert isinstance(caught.value, TypeError)
        assert "shmloader.torch.DataLoader" in str(caught.value)
    assert not {"kwargs", *advice} & inspect.signature(kind).parameters.keys()
    with pytest.raises(TypeError, match="unexpected keyword argument 'sheffle'"):
        kind([1], sheffle=True)
