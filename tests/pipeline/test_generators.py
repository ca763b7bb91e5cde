"""A user's generators are seeded for each sample, or the user is told why that will not work."""

import collections
import functools
import random
import sys
import types

import numpy as np
import pytest
from support import Computed, Numbers, epochs, noise

from shmloader import DataLoader, SequentialLoader
from shmloader import transforms as T
from shmloader.rng import seeds
from shmloader.rng.generators import numpy_seeder

KINDS = pytest.mark.parametrize("kind", [SequentialLoader, DataLoader])


@KINDS
@pytest.mark.parametrize("make", [random.Random, np.random.RandomState, np.random.default_rng])
def test_generators_with_one_seed_stay_in_step_and_others_stay_apart(kind, make):
    generators = make(5), make(6), make(5)
    [(first, other, twin)] = kind(Computed(9, lambda i: [g.random() for g in generators]), 9)
    assert np.array_equal(first, twin) and len({*first, *other}) == 18


class Part:
    def __init__(self, seed=None):
        self.transform = None if seed is None else [{"rng": np.random.default_rng(seed)}]

    def draw(self):
        return self.transform[0]["rng"].random()


def in_a_module(monkeypatch):
    helpers = types.ModuleType("helpers")
    helpers.rng = np.random.default_rng(0)
    monkeypatch.setattr(sys.modules[__name__], "helpers", helpers, raising=False)
    return lambda i: sum(helpers_draw() for _ in "a")


def module_with_a_generator():
    module = types.ModuleType("augment")
    module.rng = np.random.default_rng(0)
    return module


def helpers_draw():
    return (lambda: helpers.rng.random())()  # noqa: F821


def in_a_cached_function(_):
    get = functools.cache(lambda: np.random.default_rng(0))
    get()
    return lambda i: get().random()


PLACES = {
    "many parts": lambda _: lambda i, parts=[*map(Part, range(150))]: parts[-i].draw(),
    "late parts": lambda _: lambda i, parts=[Part()] * 900 + [Part(0)]: parts[-1].draw(),
    "deque": lambda _: lambda i, *, parts=collections.deque([Part(0)]): parts[0].draw(),
    "array": lambda _: lambda i, parts=np.array([Part(0)]): parts[0].draw(),
    "bits": lambda _: lambda i, bits=np.random.PCG64(0): np.random.Generator(bits).random(),
    "module": in_a_module,
    "module as a value": lambda _: lambda i, module=module_with_a_generator(): module.rng.random(),
    "spawn": lambda _: lambda i, rng=np.random.default_rng(0): rng.spawn(1)[0].random(),
    "seeds": lambda _: lambda i, seeds=np.random.SeedSequence(0): seeds.spawn(1)[0].pool[0],
    "cached function": in_a_cached_function,
}  # fmt: skip


@pytest.mark.parametrize("place", PLACES)
def test_no_generator_repeats_its_draws_wherever_it_is_kept(place, monkeypatch):
    dataset = Computed(8, PLACES[place](monkeypatch))
    loader = DataLoader(dataset, 4, n_decoders=2)
    assert len(np.unique([list(loader), list(loader)])) == 16
    assert epochs(DataLoader(dataset, 4)) == epochs(SequentialLoader(dataset, 4))


def test_nor_do_more_generators_than_are_seeded_for_each_sample():
    parts = [*map(Part, range(400))]
    loader = DataLoader(Computed(8, lambda i: parts[-1 - i % 2].draw()), 4, n_decoders=2)
    with pytest.warns(UserWarning, match="over 256 random generators"):
        assert len(np.unique([list(loader), list(loader)])) == 16


class MadeOnFirstUse(Numbers):
    generator = None

    def decode(self, i, data):
        self.generator = self.generator or np.random.default_rng(0)
        return self.generator.random()


def test_a_generator_that_is_made_on_first_use_is_seeded_too():
    loader = DataLoader(MadeOnFirstUse(12), 4, n_decoders=2)
    assert epochs(loader, 2) == epochs(SequentialLoader(MadeOnFirstUse(12), 4), 2)
    assert len(np.unique([list(loader), list(loader)])) == 24


@KINDS
def test_reseeding_only_numpy_around_our_steps_draws_one_warning(kind):
    image, crop = noise(20, 20), T.Compose([T.RandomCrop(4)])

    def pair(i):
        return [(np.random.seed(i), crop(image))[1] for _ in range(2)]

    with pytest.warns(UserWarning, match=r"pair calls numpy.random.seed\(\).*random.seed") as said:
        list(kind(Computed(8, pair), 2))
    assert [each.category for each in said].count(UserWarning) == 1  # Python may warn of the fork


def test_reseeding_is_fine_with_random_too_or_with_no_random_step():
    image, crop, resize = noise(20, 20), T.RandomCrop(4), T.Compose([T.Resize(4)])

    def both(i):
        return [(np.random.seed(i), random.seed(i), crop(image))[2] for _ in range(2)]

    def fixed(i):
        return [(np.random.seed(i), resize(image))[1] for _ in range(2)]

    for pair in (both, fixed):
        assert np.array_equal(*next(iter(SequentialLoader(Computed(8, pair), 8))))


def test_the_native_hash_is_the_python_one():
    rng = random.Random(0)
    for _ in range(500):
        words = [rng.getrandbits(rng.choice([3, 64, 90])) - 5 for _ in range(rng.randint(0, 5))]
        assert seeds.mix(*words) == seeds.mix_in_python(*words)


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
@pytest.mark.parametrize("seed", [0, 7, 2**32, 2**64 - 1, 0x0123456789ABCDEF])
def test_numpys_global_generator_is_seeded_as_numpy_would(seed, bits):
    def draws(seed_with):
        if type(np.random.get_bit_generator()) is np.random.MT19937:  # only its seeding drops it
            np.random.normal()  # this leaves a Gaussian number behind
        seed_with(seed)
        return np.random.normal(size=4).tolist(), np.random.bytes(3000)

    before, seeders = np.random.get_bit_generator(), [numpy_seeder()]
    expected = lambda: draws(lambda _: np.random.seed([seed >> 32, seed % 2**32]))  # noqa: E731
    assert draws(seeders[0]) == expected()
    np.random.set_bit_generator(bits())
    try:
        for seeder in (*seeders, numpy_seeder()):
            assert draws(seeder) == expected()
    finally:
        np.random.set_bit_generator(before)
