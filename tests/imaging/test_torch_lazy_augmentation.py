"""torchvision's and timm's augmentation gives the same images and draws with the hooks."""

import random
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from augmentation_calls import KERNELS
from lazy_support import count_kernels, lazily, opened, outcome, plainly
from PIL import Image
from support import encode, photo
from torch_support import torch

# isort: split
from torchvision import transforms as v1
from torchvision.transforms import functional as F
from torchvision.transforms import v2

from shmloader.hooks import cores
from shmloader.imaging import engines

pytestmark = pytest.mark.skipif(not engines.HAS_JPEG, reason="needs the native engine")
needs_floats = pytest.mark.skipif(not cores.FLOATS_MATCH, reason="Pillow rounds otherwise")
either_api = pytest.mark.parametrize("api", [v1, v2], ids=["v1", "v2"])

PHOTO = photo(101, 83)
FILES = [encode(PHOTO, "JPEG"), encode(PHOTO.convert("L"), "JPEG"), encode(PHOTO, "BMP")]
BILINEAR, BICUBIC = v1.InterpolationMode.BILINEAR, v1.InterpolationMode.BICUBIC
AUTOMATIC = {"affine", "blend", "convert", "filter_3x3", "histogram", "look_up"}

# Each recipe, with the kernels that it must reach.
RECIPES = {
    "RandAugment": (lambda api: api.RandAugment(3), AUTOMATIC),
    "filled": (lambda api: api.RandAugment(3, interpolation=BILINEAR, fill=128), AUTOMATIC),
    "TrivialAugment": (lambda api: api.TrivialAugmentWide(interpolation=BILINEAR), AUTOMATIC),
    "ColorJitter": (lambda api: api.ColorJitter(0.4, 0.4, 0.4, 0.1), {"blend", "split", "merge"}),
    "RandomAffine": (
        lambda api: api.RandomAffine(30, (0.1, 0.1), (0.5, 2), 9, BICUBIC),
        {"affine"},
    ),
}


def augmented(step, seed):
    """Return the image, and the next draw of each generator."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    image = opened(FILES[seed % 3])
    image = step(image if seed % 2 else image.convert("RGB"))
    draws = torch.rand(1).item(), random.random(), np.random.random()
    return image.mode, image.size, image.info, zlib.crc32(image.tobytes()), draws


def assert_same_from_each_seed(monkeypatch, step, kernels):
    runs = count_kernels(monkeypatch, KERNELS)
    for seed in range(90):
        expected = outcome(augmented, step, seed)
        assert lazily(outcome, augmented, step, seed) == expected, f"seed {seed}"
    assert set(+runs) >= kernels


@needs_floats
@either_api
@pytest.mark.parametrize("name", RECIPES)
def test_torchvisions_recipes_give_the_same(monkeypatch, api, name):
    make, kernels = RECIPES[name]
    assert_same_from_each_seed(monkeypatch, make(api), kernels)


@needs_floats
@pytest.mark.slow
@pytest.mark.parametrize("policy", ["rand-m9-mstd0.5-inc1", "rand-m20-n3-mmax30"])
def test_timms_rand_augment_gives_the_same(monkeypatch, policy):
    timm = pytest.importorskip("timm.data.auto_augment")
    step = timm.rand_augment_transform(policy, {"img_mean": (124, 116, 104)})
    assert_same_from_each_seed(monkeypatch, step, AUTOMATIC)


CROPS = [((0.08, 1.0), ratio) for ratio in ((3 / 4, 4 / 3), [0.1, 9.0], (1.0, 1.0), (1, 2))]
CROPS += [((0.9, 3.0), (5.0, 6.0)), ((0.5, 1.0), (2.0, 1.0)), ((0.5, 1.0), (0.0, 1.0))]
CROPS += [((0.5, 1.0), (-1.0, 1.0)), ((1.0, 0.5), (0.5, 2.0)), ((0.5, 1.0), (1.0,))]


def crop_draws(scale, ratio):
    torch.default_generator.manual_seed(0)
    images = [PHOTO, Image.new("L", (1, 1)), torch.empty(3, 500, 7)] * 10
    boxes = [outcome(v1.RandomResizedCrop.get_params, image, scale, ratio) for image in images]
    return boxes, torch.get_rng_state().tolist()


@pytest.mark.parametrize(("scale", "ratio"), CROPS)
def test_a_random_crop_makes_torchvisions_draws(scale, ratio):
    assert lazily(crop_draws, scale, ratio) == crop_draws(scale, ratio)


def test_a_random_crop_takes_its_logarithms_once(monkeypatch):
    calls, log = [], torch.log
    monkeypatch.setattr(torch, "log", lambda tensor: calls.append(tensor) or log(tensor))
    lazily(crop_draws, *CROPS[0])
    assert len(calls) == 1


def test_a_random_crop_works_within_and_after_inference_mode():
    def twice():
        with torch.inference_mode():
            first = crop_draws(*CROPS[0])
        return first, crop_draws(*CROPS[0])

    assert lazily(twice) == twice()


def test_threads_do_not_read_each_others_crop_draws():
    """Each thread has ranges that allow only one size, and the generator ends where it would."""

    def sizes(side):
        scale, image = [(side / 100) ** 2] * 2, Image.new("L", (100, 100))
        return {v1.RandomResizedCrop.get_params(image, scale, (1.0, 1.0))[2:] for _ in range(200)}

    states, sides = [], [10, 30, 50, 70]
    for way in (plainly, lazily):
        torch.default_generator.manual_seed(0)
        with ThreadPoolExecutor(len(sides)) as pool:
            assert list(pool.map(way, [sizes] * 4, sides)) == [{(side, side)} for side in sides]
        states.append(torch.get_rng_state().tolist())
    assert states[0] == states[1]


@needs_floats
@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation", "hue"])
def test_each_adjustment_of_a_lazy_image_gives_torchvisions_image_or_error(name):
    adjust, numbers = getattr(F, f"adjust_{name}"), random.Random(0)

    def adjusted(data, box, factor):
        result = adjust(opened(data).convert("RGB").crop(box), factor)
        return result.mode, result.size, result.info, result.tobytes()

    for factor in [0.0, 1.0, 0.5, -0.5, 2, *(numbers.gauss(0, 1) for _ in range(40))]:
        box = 0, 0, numbers.randint(1, 101), numbers.randint(1, 83)
        for data in FILES[:2]:
            arguments = adjusted, data, box, factor
            assert outcome(lazily, *arguments) == outcome(plainly, *arguments)
