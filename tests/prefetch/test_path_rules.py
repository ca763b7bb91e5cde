"""Learning which files each sample opens."""

import collections
import random

import pytest
from dataset_shapes import SHAPES, Made, a_list, whole

from shmloader.prefetch.rules import learn
from shmloader.storage.opens import Opened

COUNT = 90


def learnt(dataset, keys):
    return learn(dataset, [Opened(key, dataset.files(key)) for key in keys])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("seed", range(3))
def test_a_few_samples_give_the_paths_of_all(tmp_path, shape, seed):
    dataset = shape(tmp_path, COUNT).write()
    rule = learnt(dataset, random.Random(seed).sample(range(COUNT), 16))
    for key in range(COUNT):
        existing = {path for path in rule(key) if (tmp_path / path).exists()}
        assert existing == set(dataset.files(key))


def test_three_samples_of_one_class_are_enough(tmp_path):
    dataset = a_list(tmp_path, COUNT)
    assert learnt(dataset, [0, 3, 6])(89) == [dataset.items[89]]
    assert learnt(dataset, [0, 3])(89) == []


def test_a_file_that_is_chosen_at_random_gets_no_rule(tmp_path):
    views = [[f"{path}{view}" for view in "abcdef"] for path in whole(tmp_path, COUNT)]
    Made(COUNT, lambda d, i: views[i]).write()
    dataset = Made(COUNT, lambda d, i: d.views[i][i * 7 % 11 % 6], views=views)
    assert not learnt(dataset, range(16)).patterns


def test_none_of_the_users_code_runs(tmp_path):
    calls = []

    def spy(*arguments):
        calls.append(arguments)
        raise RuntimeError

    names = "__getattr__", "__getitem__", "__len__", "__iter__", "__fspath__", "__index__"
    methods = dict.fromkeys((*names, "__str__", "__eq__", "__bool__", "__missing__"), spy)
    methods |= {"lazy": property(spy), "__class__": property(spy)}
    spies = [type("Spy", (base,), methods)() for base in (object, list, dict)]
    growing = collections.defaultdict(spy)
    dataset = a_list(tmp_path, COUNT)
    vars(dataset).update(spies=spies, growing=growing, rows=[spies[0]] * COUNT, itself=dataset)
    samples = [Opened(key, (*dataset.files(key), f"/unknown/{hash(str(key))}")) for key in range(9)]
    assert learn(dataset, samples)(50) == [dataset.items[50]]
    assert not calls and not growing


def test_a_rule_follows_its_dataset_and_never_raises(tmp_path):
    dataset = a_list(tmp_path, COUNT)
    rule = learnt(dataset, range(4))
    dataset.items = ["a", None, 5, "nul\0"]
    assert [rule(key) for key in (0, 1, 2, 3, "text")] == [["a"], [], [], [], []]
    del dataset.items
    assert rule(0) == []
