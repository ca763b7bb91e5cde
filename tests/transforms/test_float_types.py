import pickle
import random
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import MEAN, STD, Threaded, encode, epochs, frozen, is_shared, noise

from shmloader import DataLoader, ImageFolder, OptionError, SequentialLoader, decode_image
from shmloader import transforms as T
from shmloader.batch.dtypes import dtype_named
from shmloader.batch.records import Deferred
from shmloader.imaging import context, engines
from shmloader.imaging.planned import PlannedImage
from shmloader.transforms.compose import transform_image

ml_dtypes = pytest.importorskip("ml_dtypes")

KINDS = [("float16", False), ("float16", True), ("bfloat16", False), ("bfloat16", True)]
KINDS += [("float32", True)]
every_kind = pytest.mark.parametrize(("dtype", "channels_last"), KINDS)


def rounded(floats, dtype, channels_last):
    if isinstance(floats, list):
        return [rounded(view, dtype, channels_last) for view in floats]
    return (np.moveaxis(floats, -3, -1) if channels_last else floats).astype(dtype)


def later_steps(channels):
    mean, std = (*MEAN, 0.5)[:channels], (*STD, 0.3)[:channels]
    return [
        *(T.Normalize(mean, std), T.Normalize(0.3, 0.7), T.RandomApply([T.Normalize(mean, 3)])),
        *(T.RandomHorizontalFlip(), T.RandomVerticalFlip(), T.RandomCrop(5, 3, True, fill=0.3)),
        *(T.RandomErasing(1, value=mean), T.RandomErasing(1, value="random"), T.Resize((7, 3))),
        T.RandomErasing(1, value=1 + 2**-11 + 2**-30),  # float32 makes it a tie for float16
    ]


@pytest.mark.parametrize("engine", ["avx2", "plain", "pillow"])
@given(st.sampled_from(KINDS), st.sampled_from(["RGB", "RGB", "L", "RGBA"]), st.data())
@pytest.mark.slow
def test_values_are_the_float32_ones_rounded_once(engine, kind, mode, data):
    sides, seed = st.integers(1, 40), data.draw(st.integers(0, 999))
    exif = Image.Exif()
    exif[274] = data.draw(st.integers(1, 8))
    image = noise(data.draw(sides), data.draw(sides), seed, channels=len(mode))
    formats = st.sampled_from(["PNG"] if mode == "RGBA" else ["PNG", "JPEG"])
    file = encode(image, data.draw(formats), exif=exif)
    first = [T.RandomResizedCrop((data.draw(sides), data.draw(sides)))] * (seed % 2)
    later = data.draw(st.lists(st.sampled_from(later_steps(len(mode))), max_size=4))
    if data.draw(st.integers(0, 5)) == 0:
        later = [T.MultiCrop([T.Compose(later), T.RandomVerticalFlip()])]

    def result(to_tensor):
        random.seed(seed)
        return decode_image(file, T.Compose([*first, to_tensor, *later]), mode=mode)

    expected = rounded(result(T.ToTensor()), *kind)
    natively = engine != "pillow" and engines.HAS_KERNELS
    with pytest.MonkeyPatch.context() as patch, context.using("native" if natively else "pillow"):
        patch.setattr(engines, "simd", engines.simd and engine == "avx2")
        assert frozen(result(T.ToTensor(*kind))) == frozen(expected)


@every_kind
@pytest.mark.parametrize("std", [STD, (1e-6, 1e5, -1)])
def test_every_level_is_rounded_as_numpy_does(dtype, channels_last, std):
    levels = Image.fromarray(np.arange(256, dtype=np.uint8).reshape(16, 16)).convert("RGB")
    ours, floats = (
        T.Compose([step, T.Normalize(MEAN, std)])(levels)
        for step in (T.ToTensor(dtype, channels_last), T.ToTensor())
    )
    with np.errstate(over="ignore"):
        assert frozen(ours) == frozen(rounded(floats, dtype, channels_last))


def recipe(*kind):
    later = [T.Normalize(MEAN, STD), T.RandomHorizontalFlip(), T.RandomErasing(value="random")]
    return T.Compose([T.RandomCrop(16), T.ToTensor(*kind), *later])


@every_kind
def test_the_usual_steps_write_straight_to_the_slot(dtype, channels_last):
    result = transform_image(PlannedImage(noise(20, 20)), recipe(dtype, channels_last))
    assert isinstance(result, Deferred) and result.dtype == dtype


@pytest.mark.parametrize("kind", [("bfloat16", True), ("float16", False)])
@pytest.mark.parametrize(
    "options",
    [
        dict(multiprocessing_context="spawn"),
        dict(multiprocessing_context="fork", cache="1GB"),
        dict(backend="thread", sample_timeout=60),
    ],
    ids=["spawn", "cache", "thread"],
)
@pytest.mark.slow
def test_a_loader_gives_them_for_each_view(folder, kind, options):
    def dataset(*kind):
        return ImageFolder(folder, T.Compose([T.Resize(24), T.MultiCrop([recipe(*kind)] * 2)]))

    floats = SequentialLoader(dataset(), 5, True)
    expected = [[frozen((rounded(x, *kind), y)) for x, y in floats] for _ in range(2)]
    assert epochs(DataLoader(dataset(*kind), 5, True, **options), 2) == expected
    assert epochs(SequentialLoader(dataset(*kind), 5, True), 2) == expected


def test_a_batch_of_bfloat16_is_a_view_of_its_slot(folder):
    with Threaded(ImageFolder(folder, recipe("bfloat16")), 5) as loader:
        images, _ = next(iter(loader))
        assert images.dtype == ml_dtypes.bfloat16 and is_shared(images)


@every_kind
@pytest.mark.parametrize("mean", [MEAN, 0.5])
def test_a_users_step_gets_the_rounded_array_and_normalize_rounds_again(dtype, channels_last, mean):
    image, seen = noise(9, 7), []

    def look(array):
        seen.append(frozen(array))
        return array

    later = [T.Normalize(mean, 0.3), T.RandomHorizontalFlip(1), T.Resize((5, 6))]
    ours = T.Compose([T.ToTensor(dtype, channels_last), T.Lambda(look), *later])(image)
    assert seen == [frozen(rounded(T.ToTensor()(image), dtype, channels_last))]
    floats = T.Compose(later)(T.ToTensor(dtype)(image).astype(np.float32))
    assert frozen(ours) == frozen(rounded(floats, dtype, channels_last))


def test_other_steps_take_a_users_array_of_bfloat16():
    array = T.ToTensor("bfloat16")(noise(9, 7))
    expected = T.Resize((5, 6))(array.astype(np.float32)).astype(array.dtype)
    assert frozen(T.Resize((5, 6))(array)) == frozen(expected)
    assert T.RandomErasing(1, value="random")(array).dtype == array.dtype


def test_an_array_with_many_channels_keeps_its_order():
    bands, mean = np.random.default_rng(0).random((4, 3, 6), np.float32), np.arange(6.0)
    steps = T.Compose([T.ToTensor(channels_last=True), T.Normalize(mean, 1)])
    expected = bands - mean.astype(np.float32)
    assert np.array_equal(steps(bands), expected)
    assert np.array_equal(T.Normalize(mean, 1)(bands.T), expected.T)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_totensor_refuses_its_own_result(mode):
    with pytest.raises(TypeError, match="tensor already"):
        T.Compose([T.ToTensor(channels_last=True), T.ToTensor()])(noise(9, 7).convert(mode))


@pytest.mark.parametrize("dtype", [np.float16, np.dtype("float32"), "half", ml_dtypes.bfloat16])
def test_a_dtype_may_be_numpys(dtype):
    step = pickle.loads(pickle.dumps(T.ToTensor(dtype)))
    assert step.dtype == np.dtype(dtype).name and step(noise(2, 2)).dtype == dtype


@pytest.mark.parametrize("dtype", ["float64", np.uint8, "fp16", None, 16, True, float, [1], "a,("])
def test_other_dtypes_are_refused(dtype):
    with pytest.raises(OptionError, match="bfloat16"):
        T.ToTensor(dtype)


def test_channels_last_is_a_flag():
    with pytest.raises(OptionError, match="channels_last"):
        T.ToTensor(channels_last="yes")


def test_bfloat16_names_the_package_that_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    dtype_named.cache_clear()
    with pytest.raises(OptionError, match="pip install ml_dtypes"):
        T.ToTensor("bfloat16")
    assert T.ToTensor("float16")(noise(2, 2)).dtype == np.float16
