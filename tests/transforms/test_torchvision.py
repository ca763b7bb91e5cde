"""The transforms against torchvision's own, where that is installed."""

import itertools
import random

import numpy as np
import pytest
from support import MEAN, STD, noise

from shmloader import transforms as T

V = pytest.importorskip("torchvision.transforms")

RECIPES = [
    lambda m: [m.Resize(20), m.CenterCrop(17), m.ToTensor(), m.Normalize(0.4, 0.3)],
    lambda m: [m.Resize(30, V.InterpolationMode.BICUBIC, 33), m.PILToTensor()],
    lambda m: [m.RandomHorizontalFlip(1), m.Resize((9, 70), V.InterpolationMode.NEAREST)],
    lambda m: [m.CenterCrop((61, 12)), m.RandomVerticalFlip(1), m.ToTensor()],
    lambda m: [m.Resize((8, 8)), m.RandomCrop((12, 10), (1, 2), fill=7)],
    lambda m: [m.Resize((8, 8)), m.RandomCrop(14, 3, padding_mode="reflect")],
    lambda m: [m.RandomResizedCrop(11, scale=(5, 6))],  # never fits: the central fallback
]


@pytest.mark.parametrize("mode", ["RGB", "L", "P", "RGBA", "1", "F"])
@pytest.mark.parametrize("size", [(50, 37), (23, 60)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_images_come_out_the_same(recipe, size, mode):
    image = noise(*size).convert(mode)
    ours, theirs = (np.asarray(m.Compose(recipe(m))(image)) for m in (T, V))
    np.testing.assert_array_equal(ours, theirs, strict=True)


def test_arrays_come_out_the_same():
    ours, theirs = (
        m.Compose([m.ToTensor(), m.Normalize(MEAN, STD), m.Resize(20), m.CenterCrop(24)])(
            noise(50, 37)
        )
        for m in (T, V)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_random_resized_crops_have_the_same_distribution():
    import torch

    from shmloader.imaging.planned import PlannedImage

    random.seed(0)
    torch.manual_seed(0)
    image, step = noise(200, 120), T.RandomResizedCrop(8)
    plans = [step._apply(PlannedImage(image)).plan for _ in range(4000)]
    ours = np.array([(y.start, x.start, y.length, x.length) for x, y, _ in plans])
    theirs = [V.RandomResizedCrop.get_params(image, step.scale, step.ratio) for _ in range(4000)]
    quantiles = [np.quantile(boxes, [0.1, 0.5, 0.9], axis=0) for boxes in (ours, theirs)]
    np.testing.assert_allclose(*quantiles, atol=4)


@pytest.mark.parametrize("ours", list(itertools.product([False, True], repeat=3)), ids=str)
def test_our_steps_and_torchvisions_mix_in_any_way(ours):
    from torchvision.transforms import v2

    pairs = [
        (V.ToTensor(), T.ToTensor()),
        (v2.RandomHorizontalFlip(1), T.RandomHorizontalFlip(1)),
        (v2.Normalize(MEAN, STD), T.Normalize(MEAN, STD)),
    ]
    last = v2.RandomVerticalFlip(1)
    mixed = T.Compose([*(pair[mine] for pair, mine in zip(pairs, ours, strict=True)), last])
    theirs = V.Compose([*(pair[0] for pair in pairs), last])
    np.testing.assert_allclose(mixed(noise(9, 7)), theirs(noise(9, 7)), atol=1e-6)
