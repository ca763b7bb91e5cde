import itertools
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from shmloader.epoch import order
from shmloader.epoch.order import OrderSampler
from shmloader.rng import seeds


@given(st.integers(0, 300), st.integers(1, 40), st.booleans(), st.booleans(), st.integers())
def test_an_epoch_holds_each_sample_once(size, batch_size, shuffle, drop_last, seed):
    plan = OrderSampler(size, batch_size, shuffle, drop_last, seed)
    steps = list(plan.requests(3))
    indices = [index for step in steps for index in step.indices.tolist()]
    assert len(steps) == plan.batches_left(0)
    assert len(set(indices)) == len(indices) == size - (size % batch_size if drop_last else 0)
    assert set(indices) <= set(range(size))
    assert shuffle or indices == sorted(indices)


def test_the_hash_is_splitmix64():
    assert seeds.mix(0) == 0xE220A8397B1DCDAF  # the reference generator's first output for seed 0


def test_version_1_of_the_order_never_changes():
    assert order.VERSION == 1
    assert order.permutation(10, seed=0, epoch=0).tolist() == [7, 2, 8, 4, 5, 9, 3, 1, 6, 0]
    assert order.permutation(10, seed=-7, epoch=2).tolist() == [2, 0, 6, 5, 1, 3, 4, 8, 7, 9]
    assert seeds.sample_seed(1, 2, 3, 4) == 16656893083595943971


def test_every_order_is_about_equally_likely():
    seen = Counter(tuple(order.permutation(4, 0, epoch)) for epoch in range(4800))
    assert set(seen) == set(itertools.permutations(range(4)))
    assert sum((count - 200) ** 2 / 200 for count in seen.values()) < 50  # chi-squared, p = 0.001


def test_seed_and_epoch_are_not_interchangeable():
    assert order.permutation(50, 1, 0).tolist() != order.permutation(50, 0, 1).tolist()
