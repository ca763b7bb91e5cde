"""`dataset.split` gives disjoint parts that keep the classes' proportions, and never changes."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import PNG, tar_with

from shmloader import ImageList, ImageShards, OptionError
from shmloader.datasets.shards import dataset as shards_module


def labelled(labels, kind=ImageList):
    return kind([f"{number}.jpg" for number in range(len(labels))], labels)


def split(dataset, *arguments, **options):
    return [part.indices.tolist() for part in dataset.split(*arguments, **options)]


CLASSES = [0] * 10 + [1] * 6 + [2] * 4


def test_a_split_is_the_same_in_every_release():
    dataset = labelled(CLASSES)
    assert split(dataset, [0.6, 0.25, 0.15])[1:] == [[0, 3, 7, 11, 19], [2, 15, 17]]
    assert split(dataset, [0.75, 0.25], seed=-7)[1] == [4, 6, 11, 14, 18]
    assert split(dataset, [15, 5], stratify=False)[1] == [1, 3, 11, 16, 17]


@pytest.mark.filterwarnings("ignore:.* too few")
@given(
    st.lists(st.integers(1, 40), max_size=30),
    st.lists(st.integers(0, 20), min_size=1, max_size=6).filter(any),
    st.integers(),
)
def test_the_parts_are_disjoint_and_complete_and_have_their_shares(class_sizes, weights, seed):
    labels = np.random.default_rng(0).permutation(np.repeat(range(len(class_sizes)), class_sizes))
    fractions = [weight / sum(weights) for weight in weights]
    parts = labelled(labels - 1).split(fractions, seed)
    assert sorted(index for part in parts for index in part.indices) == list(range(len(labels)))
    for part, fraction in zip(parts, fractions, strict=True):
        assert abs(len(part) - fraction * len(labels)) < 1
        assert part.indices.tolist() == sorted(part.indices)
        counts = Counter(part.targets)
        for label, size in enumerate(class_sizes, -1):
            share = size * len(part) / len(labels)
            assert abs(counts[label] - share) <= (1 if len(parts) == 2 else 2)


@pytest.mark.parametrize("each", [1, 2, 3])
def test_many_tiny_classes_leave_the_sizes_as_asked(each):
    parts = labelled(np.arange(600) // each).split([0.7, 0.2, 0.1])
    assert list(map(len, parts)) == [420, 120, 60]


@pytest.mark.parametrize("stratify", [True, False])
def test_every_sample_is_equally_likely_to_be_held_out(stratify):
    dataset = labelled(CLASSES)
    held = Counter(i for seed in range(400) for i in split(dataset, [15, 5], seed, stratify)[1])
    assert all(65 < held[index] < 135 for index in range(20))


@pytest.mark.parametrize(
    "labels",
    [
        ["zebra", "ant", "bee"],
        np.array(["zebra", "ant", "bee"]),
        ["a", None, 3],
        [5, -1, 2],
        [0.0, float("nan"), 1.0],
        np.eye(3),
        [["a", "b"], ["a", "c"], ["d", "b"]],
    ],
)
def test_equal_labels_of_any_type_form_a_class(labels):
    given = labels[CLASSES] if isinstance(labels, np.ndarray) else [labels[n] for n in CLASSES]
    assert split(labelled(given), [0.5, 0.5]) == split(labelled(CLASSES), [0.5, 0.5])


@pytest.mark.parametrize("label", [str, float, lambda n: [n, 1.5], lambda n: {"class": n % 2}])
def test_labels_that_are_no_classes_give_a_plain_random_split(label):
    dataset = labelled(list(map(label, range(20))))
    assert split(dataset, [0.5, 0.5]) == split(dataset, [0.5, 0.5], stratify=False)


@pytest.mark.parametrize("label", ["cls", "txt", ("cls", "json"), ("txt", "json")])
def test_shards_are_stratified_by_their_first_label(tmp_path, label):
    members = [
        (f"{number}.{extension}", data)
        for number, value in enumerate(CLASSES)
        for extension, data in dict(
            cls=b"%d" % value, txt=b"x%d" % value, json=b"{}", png=PNG
        ).items()
    ]
    dataset = ImageShards(tar_with(tmp_path / "a.tar", members), label=label)
    assert split(dataset, [0.5, 0.5]) == split(labelled(CLASSES), [0.5, 0.5])
    assert split(dataset[4:], [0.5, 0.5]) == split(labelled(CLASSES)[4:], [0.5, 0.5])


def test_reading_many_labels_gets_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(shards_module, "_QUICK_TO_READ", 0)
    shard = tar_with(tmp_path / "a.tar", [("0.png", PNG), ("0.txt", b"a cat")])
    with pytest.warns(UserWarning, match="stratify=False"):
        ImageShards(shard, label="txt").split([1])


def test_a_subclass_is_stratified_by_its_own_targets():
    class Relabelled(ImageList):
        targets = CLASSES

    class Longer(ImageList):
        def __len__(self):
            return 20

    plain = labelled(CLASSES)
    assert split(labelled(range(20), Relabelled), [10, 10]) == split(plain, [10, 10])
    assert split(labelled([0, 0], Longer), [10, 10]) == split(plain, [10, 10], stratify=False)


def test_a_part_can_be_split_again():
    train, test = labelled(CLASSES).split([0.5, 0.5])
    first, second = split(train, np.array([0.8, 0.2], np.float32))
    assert sorted([*first, *second, *test.indices]) == list(range(20)) and len(second) == 2


def test_a_part_that_comes_out_empty_gets_a_warning():
    with pytest.warns(UserWarning, match=r"the parts have \[3, 0\]"):
        labelled([0, 0, 0]).split([0.9, 0.1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([0.8], r"such as \[0.8, 0.2\]"),
        ([[]], "must be a list"),
        ([[1.5, -0.5]], "at least 0"),
        ([[float("nan"), 1]], "at least 0"),
        ([{"train": 0.8, "test": 0.2}], "must be a list"),
        ([[0.8, 0.1]], "add up to 0.9"),
        ([[80, 20]], "the 20 samples"),
        ([[1], None], "seed"),
        ([[1], 0, CLASSES], "stratify"),
        ([[1], 0, np.array(CLASSES)], "stratify"),
    ],
)
def test_bad_arguments_get_a_clear_error(arguments, message):
    with pytest.raises(OptionError, match=message):
        labelled(CLASSES).split(*arguments)


@pytest.mark.parametrize("seed", range(5))
def test_a_group_never_spans_two_parts_and_each_part_gets_its_share(seed):
    rng = np.random.default_rng(seed)
    patients = rng.integers(0, 200, 1000)
    dataset = ImageList(["a.png"] * 1000, patients % 4)
    parts = dataset.split([0.7, 0.3, 0], seed, groups=[f"p{each}" for each in patients])
    train, test, _ = (part.indices for part in parts)
    assert sorted([*train, *test]) == list(range(1000))
    assert not set(patients[train]) & set(patients[test])
    largest = np.bincount(patients).max()
    shares = np.bincount(patients[test] % 4) - 0.3 * np.bincount(patients % 4)
    assert abs(len(test) - 300) <= largest and np.abs(shares).max() <= 2 * largest
    assert np.array_equal(dataset.split([0.7, 0.3, 0], seed, groups=patients)[1].indices, test)
    assert not np.array_equal(dataset.split([0.7, 0.3], 9, groups=patients)[1].indices, test)


def test_few_groups_leave_no_part_empty_and_bad_ones_are_refused():
    dataset = ImageList(["a.png"] * 10)
    assert list(map(len, dataset.split([0.9, 0.1], groups=[(0, 1), (0, 2)] * 5))) == [5, 5]
    with pytest.warns(UserWarning, match="too few"):
        dataset.split([0.5, 0.5], groups=[0] * 10)
    for wrong in ("patient_id", [1] * 9, [1] * 9 + [None], [1.0] * 9 + [np.nan], [{}] * 10):
        with pytest.raises(OptionError, match="group"):
            dataset.split([0.5, 0.5], groups=wrong)
