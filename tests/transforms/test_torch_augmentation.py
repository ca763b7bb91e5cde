"""The augmentation steps against torchvision's: the same pixels, and the same distributions."""

import random

import numpy as np
import pytest
from support import noise, photo

from shmloader import ImageFolder
from shmloader import transforms as T
from shmloader.imaging.planned import PlannedImage
from shmloader.transforms.auto_augment import _OPERATIONS, _SIGNED
from shmloader.transforms.recipes import recipe

torch = pytest.importorskip("torch")
V = pytest.importorskip("torchvision.transforms")
Mode = V.InterpolationMode

DRAWS = 2000
FIXED = [
    lambda m: m.ColorJitter(brightness=(1.25, 1.25)),
    lambda m: m.ColorJitter(contrast=(0.5, 0.5)),
    lambda m: m.ColorJitter(saturation=(1.75, 1.75)),
    lambda m: m.ColorJitter(hue=(-0.125, -0.125)),
    lambda m: m.ColorJitter(hue=(0.5, 0.5)),
    lambda m: m.Grayscale(),
    lambda m: m.Grayscale(3),
    lambda m: m.RandomGrayscale(1),
    lambda m: m.RandomSolarize(99.5, 1),
    lambda m: m.RandomRotation((33, 33), Mode.BICUBIC, True, fill=9),
    lambda m: m.RandomRotation((-20, -20), center=(0, 0)),
    lambda m: m.RandomAffine((17, 17), None, (1.25, 1.25), (5, 5, -9, -9), Mode.BILINEAR, 70),
    lambda m: m.RandomAffine((-100, -100), shear=(8, 8), center=(3, 20)),
    lambda m: m.Pad((1, 2, 3, 4), 8),
    lambda m: m.Pad((3, 2), padding_mode="symmetric"),
]


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    torch.manual_seed(0)


def assert_same_distribution(ours, theirs):
    """A Kolmogorov-Smirnov test of each column, which equal distributions fail once in 10,000."""
    for a, b in zip(*(np.sort(np.float32(rows).T) for rows in (ours, theirs)), strict=True):
        points = np.concatenate([a, b])
        below = [np.searchsorted(each, points, "right") / len(each) for each in (a, b)]
        assert np.abs(below[0] - below[1]).max() < 2.23 * (1 / len(a) + 1 / len(b)) ** 0.5


@pytest.fixture
def edits(monkeypatch):
    """Records the arguments of each change that our steps ask for, and skips the change."""
    calls = []
    monkeypatch.setattr(PlannedImage, "edit", lambda self, _, *given: calls.append(given) or self)
    return calls


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("make", FIXED)
def test_given_parameters_give_the_same_pixels(make, mode):
    image = noise(50, 37).convert(mode)
    ours, theirs = (np.asarray(make(m)(image)) for m in (T, V))
    np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
@pytest.mark.parametrize(("size", "sigma"), [(23, 2.0), ((3, 9), 0.7), (1, 0.1)])
def test_the_blur_is_within_one_level(size, sigma, mode):
    image = noise(50, 37).convert(mode)
    ours, theirs = (np.int16(m.GaussianBlur(size, sigma)(image)) for m in (T, V))
    assert np.abs(ours - theirs).max() <= 1


@pytest.mark.parametrize("bins", [31, 10, 17])
@pytest.mark.parametrize("name", ["RandAugment", "TrivialAugmentWide"])
@pytest.mark.parametrize("interpolation", [Mode.NEAREST, Mode.BILINEAR])
def test_every_operation_gives_the_same_pixels_at_every_strength(name, bins, interpolation):
    image = photo(45, 34)
    options = {"num_magnitude_bins": bins, "interpolation": interpolation, "fill": [9, 8, 7]}
    ours, theirs = (getattr(m, name)(**options) for m in (T, V))
    space = theirs._augmentation_space(bins, *[(34, 45)] * (name == "RandAugment"))
    assert tuple(space) == _OPERATIONS
    for operation, (amounts, signed) in list(space.items())[1:]:
        assert signed == (operation in _SIGNED)
        for magnitude, amount in enumerate(amounts.reshape(-1).tolist()):
            sign = -1 if signed and magnitude % 2 else 1
            mine = ours._amount(operation, magnitude, image.size)
            assert mine == pytest.approx(amount, rel=1e-6)
            expected = V.autoaugment._apply_op(
                image, operation, sign * amount, interpolation, [9, 8, 7]
            )
            result = ours._operate(image, operation, sign * mine)
            assert result.tobytes() == expected.tobytes(), (operation, magnitude)


@pytest.mark.parametrize("name", ["RandAugment", "TrivialAugmentWide"])
@pytest.mark.slow
def test_operations_are_drawn_alike(name, edits, monkeypatch):
    image, theirs = noise(45, 34), []

    def record(img, operation, amount, **_):
        theirs.extend([(operation, amount)] * (operation != "Identity"))
        return img

    monkeypatch.setattr(V.autoaugment, "_apply_op", record)
    for step in [getattr(m, name)() for m in (T, V)] * DRAWS:
        step(image)
    assert len(edits) == pytest.approx(len(theirs), rel=0.04)
    assert_same_distribution(
        *([(_OPERATIONS.index(op), amount) for op, amount in rows] for rows in (edits, theirs))
    )


def test_colour_jitter_is_drawn_alike(edits):
    ours, theirs = (m.ColorJitter(1.5, 0.4, (0.5, 3), 0.1) for m in (T, V))
    mine, expected = [], []
    for _ in range(DRAWS):
        ours(noise(1, 1))
        names = [edit[0].__name__ if len(edit) == 2 else "hue" for edit in edits]
        places = [names.index(name) for name in ("Brightness", "Contrast", "Color", "hue")]
        mine.append(places + [edits[place][-1] for place in places])
        edits.clear()
        limits = theirs.brightness, theirs.contrast, theirs.saturation, theirs.hue
        order, *factors = theirs.get_params(*limits)
        expected.append(order.argsort().tolist() + factors)
    assert_same_distribution(mine, expected)


@pytest.mark.parametrize("shear", [10, (-5, 9, 20, 30)])
def test_affine_parameters_are_drawn_alike(edits, shear):
    ours, theirs = (m.RandomAffine((-10, 40), (0.1, 0.3), (0.5, 2), shear) for m in (T, V))
    image, limits = noise(45, 34), (theirs.degrees, theirs.translate, theirs.scale, theirs.shear)
    expected = [np.hstack(theirs.get_params(*limits, image.size)) for _ in range(DRAWS)]
    for _ in range(DRAWS):
        ours(image)
    mine = [(angle, *shift, scale, *shear) for _, shear, shift, angle, scale in edits]
    assert_same_distribution(mine, expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.RandomRotation(70),
        lambda m: m.RandomGrayscale(),
        lambda m: m.RandomSolarize(50, 0.3),
        lambda m: m.RandomApply([m.Grayscale(3)], 0.7),
        lambda m: m.RandomChoice([m.Grayscale(3), m.Pad(0)], [1, 3]),
        lambda m: m.GaussianBlur(5),
    ],
)
@pytest.mark.slow
def test_results_have_the_same_distribution(make):
    image = noise(9, 9)
    results = ([step(image).getpixel((2, 3)) for _ in range(DRAWS)] for step in map(make, (T, V)))
    assert_same_distribution(*results)


@pytest.mark.parametrize("value", [5, "random"])
@pytest.mark.slow
def test_erased_rectangles_have_the_same_distribution(value):
    def rectangle(result):
        assert isinstance(result, torch.Tensor)
        rows, columns = np.nonzero(array := result.numpy()[1])
        if not len(rows):
            return [-1] * 5
        return rows[0], columns[0], rows[-1], columns[-1], array[rows[0], columns[0]]

    zeros, steps = torch.zeros(3, 20, 45), (m.RandomErasing(0.8, value=value) for m in (T, V))
    assert_same_distribution(*([rectangle(step(zeros)) for _ in range(DRAWS)] for step in steps))
    assert not zeros.any()


@pytest.mark.parametrize(("num_workers", "cache"), [(0, None), (2, None), (2, "1GB")])
@pytest.mark.slow
def test_the_drop_in_gives_a_tensor_for_each_view(folder, num_workers, cache):
    from shmloader.torch import DataLoader

    views = [T.Compose([T.Resize((n, n)), T.Grayscale(3), T.ToTensor()]) for n in (96, 8)]
    dataset = ImageFolder(folder, T.MultiCrop(views))
    loader = DataLoader(dataset, 5, num_workers=num_workers, cache=cache)
    torch.testing.assert_close(list(loader), list(torch.utils.data.DataLoader(dataset, 5)))
    assert type(next(iter(loader))[0]) is list
    dino = DataLoader(ImageFolder(folder, recipe("multicrop", 28)), 5, num_workers=2)
    assert "made by row" in dino.explain()
