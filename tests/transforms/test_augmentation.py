"""The colour, affine, erasing and multi-crop steps, alone and in the loaders."""

import pickle
import random

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import MEAN, STD, encode, epochs, frozen, is_shared, noise, photo

from shmloader import DataLoader, ImageFolder, OptionError, SequentialLoader, decode_image
from shmloader import transforms as T
from shmloader.datasets.source import source_for
from shmloader.hooks.pending import Pending
from shmloader.imaging import engines
from shmloader.imaging.jpeg import Jpeg
from shmloader.imaging.planned import PlannedImage
from shmloader.transforms.compose import compiled, transform_image
from shmloader.transforms.recipes import recipe

needs_native = pytest.mark.skipif(not engines.HAS_JPEG, reason="the native engine is not built")

ON_IMAGES = [
    *(T.ColorJitter(0.4, 0.4, 0.4, 0.1), T.Grayscale(3), T.RandomGrayscale(0.5)),
    *(T.GaussianBlur((5, 9)), T.RandomSolarize(100), T.RandomRotation(40, "bicubic", fill=9)),
    T.RandomAffine(20, (0.1, 0.2), (0.8, 1.2), 10, "bilinear", fill=(1, 2, 3)),
    *(T.RandAugment(3), T.TrivialAugmentWide(interpolation="bilinear")),
    *(T.Pad((1, 2), 7), T.Pad(3, padding_mode="reflect"), T.RandomErasing(value=(1, 2, 3))),
    T.RandomApply([T.ColorJitter(hue=0.5), T.RandomVerticalFlip()]),
    T.RandomChoice([T.Grayscale(3), T.GaussianBlur(3)], p=[1, 2]),
]
FLOATS = [T.ToTensor(), T.Normalize(MEAN, STD)]
# The kernels leave images of under 8192 pixels to Pillow, so these are larger.
PIPELINES = {
    "all": T.Compose([T.RandomResizedCrop(96), *ON_IMAGES[2:], T.ColorJitter(1, 1, 1), *FLOATS]),
    "grey": T.Compose([T.Resize((96, 99)), T.Grayscale(), T.Pad(1), T.RandAugment(), T.ToTensor()]),
    "first": T.Compose([T.RandAugment(), T.RandomRotation(30, expand=True), T.Resize((9, 9))]),
    "erased": T.Compose([T.Resize((20, 20)), *FLOATS, T.RandomErasing(value="random")]),
    "multicrop": recipe("multicrop", 96),
    "user's view": T.Compose(
        [T.Resize((96, 96)), T.MultiCrop([ImageOps.invert, T.RandAugment(), T.Grayscale()])]
    ),
}


@pytest.mark.parametrize("step", ON_IMAGES, ids=lambda step: type(step).__name__)
def test_a_step_does_what_it_declares_and_leaves_its_input_alone(step):
    random.seed(0)
    image, steps = noise(20, 15), T.Compose([T.CenterCrop((15, 20)), step])
    results = [np.asarray(pickle.loads(pickle.dumps(steps))(image)) for _ in range(20)]
    assert image.tobytes() == noise(20, 15).tobytes()
    assert step._is_random == (len({result.tobytes() for result in results}) > 1)
    assert {result.shape for result in results} == {(*compiled(steps).size, 3)}


@pytest.mark.parametrize("step", ON_IMAGES, ids=lambda step: type(step).__name__)
def test_arrays_of_bytes_come_out_as_images_do(step):
    image, results = noise(20, 15), []
    for given, before in (image, []), (np.array(image), []), (image, [T.PILToTensor()]):
        random.seed(1)
        results.append(np.asarray(T.Compose([*before, step])(given)))
    assert np.array_equal(results[0], results[1])
    assert np.array_equal(results[0], results[2].transpose(1, 2, 0))


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.slow
def test_every_engine_backend_and_the_cache_give_the_same_bytes(folder, name):
    dataset, plain = (ImageFolder(folder, PIPELINES[name], engine=e) for e in ("auto", "pillow"))
    expected = epochs(SequentialLoader(plain, 5, True), 2)
    assert epochs(SequentialLoader(dataset, 5, True), 2) == expected
    for options in {"cache": "1GB"}, {"backend": "thread"}:
        with DataLoader(dataset, 5, True, **options) as loader:
            assert epochs(loader, 2) == expected


@needs_native
def test_in_a_loader_the_pixels_never_become_pillows(folder, monkeypatch):
    steps = T.Compose([T.RandomResizedCrop(96), *ON_IMAGES[:11], *FLOATS])
    dataset, calls = ImageFolder(folder, steps), []
    assert not source_for(dataset).traits.runs_user_code
    monkeypatch.setattr(Pending, "_make_core", lambda self: calls.append("core"))
    monkeypatch.setattr(Image, "fromarray", lambda *_: calls.append("fromarray"))
    monkeypatch.setattr(Jpeg, "info", lambda self: calls.append("metadata"))
    assert sum(len(labels) for _, labels in SequentialLoader(dataset, 5)) == 23
    assert calls == []


@pytest.mark.parametrize("container", [T.RandomApply, T.RandomChoice, T.MultiCrop])
def test_a_users_step_in_a_container_counts_as_users_code(folder, container):
    assert source_for(ImageFolder(folder, container([ImageOps.invert]))).traits.runs_user_code
    assert not source_for(ImageFolder(folder, container([T.Grayscale()]))).traits.runs_user_code


@needs_native
@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("before", [[], [T.Resize(50)]])
def test_all_views_come_from_one_decode(monkeypatch, before, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data, decodes, region = encode(photo(90, 70), "JPEG", exif=exif), [], Jpeg.decode
    views = [T.CenterCrop(9), T.Resize((20, 30)), T.Compose([T.Grayscale(), T.ToTensor()])]
    expected = [decode_image(data, T.Compose([*before, view])) for view in views]
    monkeypatch.setattr(Jpeg, "decode", lambda *given: decodes.append(1) or region(*given))
    assert frozen(decode_image(data, T.Compose([*before, T.MultiCrop(views)]))) == frozen(expected)
    assert len(decodes) == 1


def test_a_batch_has_one_array_in_the_slot_for_each_view(folder):
    dataset = ImageFolder(folder, recipe("multicrop", 28))
    shapes = [(3, 28, 28)] * 2 + [(3, 12, 12)] * 8
    assert [view.shape for view in dataset[0][0]] == shapes
    with DataLoader(dataset, 4) as loader:
        views, labels = next(iter(loader))
        assert [view.shape for view in views] == [(4, *shape) for shape in shapes]
        assert is_shared(views[0]) and len(labels) == 4
        assert not np.array_equal(views[2], views[3])


def test_erased_views_are_written_straight_to_their_place():
    view = T.Compose([*FLOATS, T.RandomErasing(1, (0.25, 0.25), (1, 1), value=7)])
    for deferred in transform_image(PlannedImage(noise(10, 10)), T.MultiCrop([view] * 2)):
        deferred.write(out := np.zeros((3, 10, 10), np.float32))
        assert (out == 7).sum() == 75


def test_steps_after_erasing_see_the_erased_array():
    steps = [T.ToTensor(), T.RandomErasing(1, (0.25, 0.25), (1, 1), value=7), T.Normalize(1, 2)]
    assert (T.Compose([*steps, T.RandomHorizontalFlip()])(noise(10, 10)) == 3).sum() == 75


def test_a_users_step_after_them_gets_the_metadata():
    data = encode(photo(30, 20), "JPEG", comment=b"kept")
    view = T.Compose([T.ColorJitter(1), T.GaussianBlur(3), lambda image: image.info["comment"]])
    assert decode_image(data, T.MultiCrop([view, view])) == [b"kept"] * 2


def test_choices_follow_their_probabilities():
    random.seed(0)
    choice = T.RandomChoice([lambda _, n=n: n for n in range(3)], p=[1, 0, 3])
    step = T.RandomApply([choice], p=0.8)
    shares = np.bincount([step(3) for _ in range(4000)]) / 4000
    np.testing.assert_allclose(shares, [0.2, 0, 0.6, 0.2], atol=0.025)


def test_a_size_that_depends_on_chance_is_not_declared():
    first, small = T.Resize((8, 8)), T.Resize((4, 4))
    varying = T.RandomApply([small]), T.RandomChoice([first, small]), T.RandomRotation(9, 0, True)
    for step in *varying, T.MultiCrop([small, T.Resize(4)]):
        assert compiled(T.Compose([first, step])).size is None


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: T.ColorJitter(brightness=-1), "brightness"),
        (lambda: T.ColorJitter(contrast=(2, 1)), "contrast"),
        (lambda: T.ColorJitter(hue=0.6), "hue"),
        (lambda: T.Grayscale(2), "1 or 3"),
        (lambda: T.GaussianBlur(4), "odd"),
        (lambda: T.GaussianBlur(3, 0), "sigma"),
        (lambda: T.RandomSolarize("high"), "threshold"),
        (lambda: T.RandomRotation(-5), "degrees"),
        (lambda: T.RandomRotation(5, "lanczos"), "'bicubic'"),
        (lambda: T.RandomAffine(0, translate=(2, 0)), "translate"),
        (lambda: T.RandomAffine(0, shear=(1, 2, 3)), "shear"),
        (lambda: T.RandAugment(magnitude=31), "below num_magnitude_bins"),
        (lambda: T.TrivialAugmentWide(1), "num_magnitude_bins"),
        (lambda: T.RandomErasing(value="noise"), "'random'"),
        (lambda: T.RandomErasing(scale=(0.5, 2)), "scale"),
        (lambda: T.Pad(-1), "padding"),
        (lambda: T.RandomApply(T.Grayscale()), "RandomApply takes a list"),
        (lambda: T.RandomChoice([T.Grayscale()], p=[0]), "weights"),
        (lambda: T.MultiCrop([]), "at least one"),
    ],
)
def test_invalid_arguments_are_named(make, words):
    with pytest.raises(OptionError, match=words):
        make()


@pytest.mark.parametrize(
    ("steps", "mode", "words"),
    [
        ([T.ToTensor(), T.ColorJitter(1)], "RGB", "before ToTensor"),
        ([T.RandAugment()], "RGBA", 'mode="RGB"'),
        ([T.RandomErasing(value="random")], "RGB", "ToTensor first"),
        ([T.MultiCrop([T.Resize(4)]), T.ToTensor()], "RGB", "each view"),
        ([T.RandomRotation(9, fill=(1, 2, 3))], "L", "fill has 3"),
    ],
)
def test_an_unusable_input_gives_the_remedy(steps, mode, words):
    with pytest.raises((TypeError, ValueError), match=words):
        T.Compose(steps)(noise(9, 9).convert(mode))
