import functools
import inspect
import random

import pytest
from PIL import Image, ImageOps
from support import epochs, noise

from shmloader import DataLoader, ImageFolder, OptionError, SequentialLoader
from shmloader import transforms as T
from shmloader.transforms.compose import is_builtin, split_fixed

STEPS = [
    *(T.Resize(9, Image.Resampling.BICUBIC, 20), T.CenterCrop(3), T.RandomCrop(3, 1), T.Pad(2)),
    *(T.RandomResizedCrop(5), T.RandomHorizontalFlip(), T.RandomVerticalFlip(0.1)),
    *(T.ToTensor("float16", True), T.PILToTensor(), T.Normalize(0.1, (1, 2, 3))),
    *(T.ColorJitter(0.4, hue=0.1), T.Grayscale(), T.RandomGrayscale(), T.RandomSolarize(128)),
    *(T.GaussianBlur(3), T.RandomRotation(9), T.RandomAffine(9, shear=3), T.RandomErasing()),
    *(T.RandAugment(), T.TrivialAugmentWide(), T.Lambda(T.Pad(1))),
    *(kind([T.Pad(1)]) for kind in (T.Compose, T.RandomApply, T.RandomChoice, T.MultiCrop)),
]


def test_every_step_is_listed():
    assert {type(step).__name__ for step in STEPS} == set(T.__all__) - {"InterpolationMode"}


@pytest.mark.parametrize("step", STEPS, ids=lambda step: type(step).__name__)
def test_a_repr_is_a_call_with_every_argument_in_order(step):
    arguments = eval(repr(step).replace(type(step).__name__, "dict", 1), dict(vars(T)))
    assert list(arguments) == list(inspect.signature(type(step)).parameters)
    assert repr(type(step)(**arguments)) == repr(step)


def test_a_repr_names_filters_and_functions_and_has_no_address():
    assert repr(T.Resize(9)) == (
        "Resize(size=9, interpolation='bilinear', max_size=None, antialias=True)"
    )
    assert repr(T.Lambda(ImageOps.invert)) == "Lambda(lambd=<function invert>)"
    assert "0x" not in repr(T.Compose([lambda x: x, functools.partial(ImageOps.scale, factor=2)]))


def test_a_lambda_counts_as_the_users_code():
    steps = T.Compose([T.Resize(4), T.Lambda(ImageOps.invert), T.CenterCrop(2)])
    assert not is_builtin(steps) and len(split_fixed(steps)[0].transforms) == 1
    assert steps.transforms[1](noise(3, 3)) == ImageOps.invert(noise(3, 3))
    with pytest.raises(OptionError, match="callable"):
        T.Lambda("invert")


@pytest.mark.slow
def test_a_lambda_gives_the_batches_of_its_function_also_with_the_cache(folder):
    def turn(image):
        return image.rotate(360 * random.random())

    wrapped, bare = (
        ImageFolder(folder, T.Compose([T.Resize((9, 9)), step])) for step in (T.Lambda(turn), turn)
    )
    assert epochs(DataLoader(wrapped, 5, cache="1GB"), 2) == epochs(SequentialLoader(bare, 5), 2)
