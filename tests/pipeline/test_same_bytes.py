"""Promises 1 and 2: every sample once, and the sequential loader's bytes."""

import os
import random
from importlib.util import find_spec

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Computed, Numbers, augment, epochs, frozen, labels, noise, run_script

from shmloader import DataLoader, ImageFolder, SequentialLoader
from shmloader import transforms as T

shapes = st.fixed_dictionaries(
    {
        "n_readers": st.integers(1, 4),
        "n_decoders": st.integers(1, 4),
        "read_slots": st.sampled_from([1, 2, 3, 17, None]),
        "batch_slots": st.sampled_from([1, 2, 3, 7, None]),
        "persistent_workers": st.booleans(),
    }
)
orders = st.fixed_dictionaries(
    {
        "batch_size": st.integers(1, 30),
        "shuffle": st.booleans(),
        "drop_last": st.booleans(),
        "seed": st.integers(0, 5),
    }
)


@settings(max_examples=60)
@given(st.integers(0, 120), st.booleans(), orders, shapes)
@pytest.mark.slow
def test_every_sample_comes_once_in_the_sequential_order(size, splits, order, shape):
    dataset = Numbers(size) if splits else Computed(size, lambda i: (np.full(9, i), i))
    with DataLoader(dataset, **order, **shape) as loader:
        oracle = SequentialLoader(dataset, **order)
        for _ in range(2):
            batches = list(loader)
            assert frozen(batches) == frozen(list(oracle))
            assert len(batches) == len(loader)
            assert all((rows == indices[:, None]).all() for rows, indices in batches)
            dropped = size % order["batch_size"] if order["drop_last"] else 0
            assert len(set(labels(batches))) == len(labels(batches)) == size - dropped


@settings(max_examples=15)
@given(orders, shapes, st.sampled_from(["fork", "fork", "spawn"]))
@pytest.mark.slow
def test_augmented_images_have_the_sequential_bytes(folder, order, shape, context):
    dataset = ImageFolder(folder, augment())
    loader = DataLoader(dataset, **order, **shape, multiprocessing_context=context)
    assert epochs(loader, 2) == epochs(SequentialLoader(dataset, **order), 2)


def test_augmentation_follows_seed_and_epoch_but_not_batch_size(folder):
    def pixels(batch_size=4, seed=0, epoch=0):
        loader = SequentialLoader(ImageFolder(folder, augment()), batch_size, seed=seed)
        loader.set_epoch(epoch)
        return np.concatenate([images for images, _ in loader]).tobytes()

    assert pixels() == pixels(batch_size=7)
    assert len({pixels(), pixels(seed=1), pixels(epoch=1)}) == 3


def test_samples_larger_than_a_read_slot_load():
    class Growing(Numbers):
        def read(self, i):
            return bytes([i]) * (10 if i % 3 == 0 else 3_000_000 + i)

        def decode(self, i, data):
            return len(data), data[0], data[-1]

    assert epochs(DataLoader(Growing(10), 4)) == epochs(SequentialLoader(Growing(10), 4))


def test_files_around_the_size_of_a_read_slot_load(tmp_path, folder):
    small = (folder / "class1" / "01.jpg").read_bytes()
    slot = -(-max(65536, 64 * len(small)) // 4096) * 4096
    for number, size in enumerate([len(small), slot - 1, slot, slot + 1, 5 * slot]):
        (tmp_path / f"{number}.jpg").write_bytes(small.ljust(size, b"\0"))
    dataset = ImageFolder(tmp_path)
    assert epochs(DataLoader(dataset, 2)) == epochs(SequentialLoader(dataset, 2))


def test_reading_and_decoding_happen_in_separate_processes():
    class Pids(Numbers):
        def read(self, i):
            return str(os.getpid()).encode()

        def decode(self, i, data):
            return int(data), os.getpid()

    readers, decoders = (set(column) for column in next(iter(DataLoader(Pids(64), 64))))
    assert len(readers) == 1
    assert not readers & decoders
    assert os.getpid() not in readers | decoders


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.slow
def test_global_generators_are_seeded_for_each_sample(context):
    dataset = Computed(12, lambda i: (random.random(), np.random.rand()))
    loader = DataLoader(dataset, 12, n_decoders=3, multiprocessing_context=context)
    assert epochs(loader, 2) == epochs(SequentialLoader(dataset, 12), 2)
    assert len(np.unique([list(loader), list(loader)])) == 48


@pytest.mark.parametrize("kind", [SequentialLoader, DataLoader])
def test_the_callers_generators_are_left_alone(kind):
    private = np.random.default_rng(0)

    def draw():
        return random.random(), np.random.randn(), private.random()

    def draws_around(loader):
        random.seed(1)
        np.random.seed(1)
        private.bit_generator.state = np.random.PCG64(1).state
        return [draw() for _ in loader]

    assert draws_around(kind(Computed(5, lambda i: draw()))) == draws_around(range(5))


MODULE_GENERATOR = np.random.default_rng(5)


class Jitter:
    shared = random.Random(0)

    def __init__(self):
        self.parts = [{"a": np.random.default_rng(1)}, np.random.RandomState(1), random.Random(1)]

    def __call__(self, image):
        first, second, third = self.parts
        generators = first["a"], second, third, self.shared, MODULE_GENERATOR
        return np.array([generator.random() for generator in generators])


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.slow
def test_private_generators_do_not_repeat(folder, context):
    dataset = ImageFolder(folder, T.Compose([T.Resize(4), Jitter()]))
    loader = DataLoader(dataset, 23, n_decoders=2, multiprocessing_context=context)
    assert epochs(loader, 2) == epochs(SequentialLoader(dataset, 23), 2)
    assert len(np.unique([next(iter(loader))[0] for _ in range(2)])) == 2 * 23 * 5


class Slotted:
    __slots__ = ("generator", "unset")

    def __init__(self):
        self.generator = random.Random(0)


class Base(Numbers):
    inherited = np.random.default_rng(0)
    step = Slotted()

    def helper(self):
        return MODULE_GENERATOR.random()


class Derived(Base):
    def decode(self, i, data):
        return self.inherited.random(), self.step.generator.random(), self.helper()


def test_generators_on_classes_and_in_helpers_do_not_repeat():
    loader = DataLoader(Derived(8), 8, n_decoders=2)
    assert epochs(loader, 2) == epochs(SequentialLoader(Derived(8), 8), 2)
    assert len(np.unique([list(loader), list(loader)])) == 2 * 8 * 3


@pytest.mark.parametrize("kind", [SequentialLoader, DataLoader])
def test_reseeding_random_crops_an_image_and_its_mask_alike(kind):
    image, steps = noise(40, 40), T.Compose([T.RandomCrop(9), T.RandomHorizontalFlip()])

    def pair(i):
        state = random.getstate()
        first = steps(image)
        random.setstate(state)
        return first, steps(image.getchannel(0))

    [(images, masks)] = kind(Computed(16, pair), 16)
    assert np.array_equal(images[..., 0], masks) and len(np.unique(masks, axis=0)) == 16


@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
@pytest.mark.slow
def test_torchs_generator_is_seeded_even_if_a_sample_imports_it():
    run_script("""
        def draw(i):
            import torch
            return torch.rand(3)
        dataset = Computed(6, draw)
        ours = epochs(DataLoader(dataset, 2, n_decoders=1, persistent_workers=True), 2)
        assert ours == epochs(SequentialLoader(dataset, 2), 2) == epochs(DataLoader(dataset, 2), 2)
        import torch
        before = torch.get_rng_state()
        assert len(np.unique(list(SequentialLoader(dataset, 2)))) == 18
        assert torch.equal(before, torch.get_rng_state())
    """)
