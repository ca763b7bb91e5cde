"""`verify` loads samples with and without the native engine."""

import itertools
import random

import numpy as np
import pytest
from lazy_support import is_lazy, opened
from PIL import Image
from support import Computed, augment, encode, photo
from torch_support import torch

# isort: split
from torchvision import datasets, transforms

from shmloader import ImageFolder, OptionError
from shmloader.imaging import engines
from shmloader.torch import verify

pytestmark = pytest.mark.skipif(not engines.HAS_JPEG, reason="needs the native engine")

JPEG = encode(photo(60, 50), "JPEG")
STEPS = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])


class Drawing:
    def __init__(self):
        self.rng, self.buffer, self.late = np.random.default_rng(1), np.zeros(1), None

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        self.late = self.late or random.Random()
        self.buffer[0] = self.rng.random()
        draws = random.random(), np.random.rand(), self.late.random(), self.buffer, float("nan")
        return {"tensor": STEPS(opened(JPEG)), "image": opened(JPEG), "draws": draws}


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, length=None):
        self.length = length

    def __iter__(self):
        offset = random.random()
        return (
            STEPS(opened(JPEG)) + offset for _ in itertools.islice(itertools.count(), self.length)
        )


def test_it_finds_no_difference_and_restores_the_generators():
    def states():
        numpy = np.random.get_state()[1].tobytes(), dataset.rng.bit_generator.state
        return random.getstate(), numpy, torch.get_rng_state().tolist(), torch.get_num_threads()

    dataset = Drawing()
    before, result = states(), verify(dataset, samples=5)
    assert states() == before
    assert result and (result.samples, result.differences, result.native_share) == (5, [], 1)
    assert str(result).startswith("0 of 5 samples differ.") and f"{result.gain:.1f}" in str(result)


def test_it_takes_image_folders(folder):
    for dataset in datasets.ImageFolder(folder, STEPS), ImageFolder(folder, augment()):
        result = verify(dataset)
        assert (result.samples, result.differences, result.native_share) == (23, [], 1)
    assert dataset._engine == "native"


@pytest.mark.parametrize(("length", "samples"), [(None, 6), (4, 4), (0, 0)])
def test_it_takes_streams(length, samples):
    result = verify(Stream(length), 6)
    assert (result.samples, result.differences, bool(result)) == (samples, [], samples > 0)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda lazy: {"x": [torch.ones(2) * 3 * lazy]}, "['x'][0]: the values differ by up to 3."),
        (lambda lazy: np.zeros(1 + lazy), ": the shape (1,) became (2,)."),
        (lambda lazy: Image.new("L", (1, 1), 9 * lazy), ": the values differ by up to 9."),
        (lambda lazy: Computed(int(lazy), None), ".size: 0 became 1."),
        (lambda lazy: [0][lazy], " error: none became IndexError: list index out of range."),
    ],
)
def test_it_says_what_differs(make, words):
    result = verify(Computed(10, lambda index: make(is_lazy(opened(JPEG).copy()) and index > 0)), 2)
    assert not result and result.differences == [f"Sample 5{words}"]
    assert words in str(result) and "two runs" not in str(result)


def test_it_says_when_a_dataset_does_not_repeat():
    calls = itertools.count()
    assert "two runs without the native engine" in str(verify(Computed(3, lambda _: next(calls))))


def test_it_lists_the_samples_that_raise():
    result = verify(Computed(2, lambda index: STEPS(opened(JPEG[:-300] if index else JPEG))))
    assert result and "Sample 1: OSError: image file is truncated" in str(result)
    assert not verify(Computed(2, lambda index: opened(b"no image")))
    with pytest.raises(OptionError, match="samples"):
        verify(Drawing(), 0)
