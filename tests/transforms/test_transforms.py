import random
import zlib
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from reference import draw_operations, on_image, on_picture
from support import MEAN, STD, encode, noise, run_script

from shmloader import ImageFolder, OptionError, decode_image
from shmloader import transforms as T
from shmloader.imaging import context
from shmloader.imaging.planned import PlannedImage
from shmloader.transforms.compose import compiled
from shmloader.transforms.values import ArrayImage


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


def coordinates(width, height):
    """Red is x and green is y, so a crop shows where it came from."""
    y, x = np.mgrid[:height, :width]
    return Image.fromarray(np.stack([x, y, 0 * x], -1).astype(np.uint8))


@given(st.integers(1, 60), st.integers(1, 60), st.sampled_from(["RGB", "L", "RGBA"]), st.data())
def test_a_plan_on_the_pillow_engine_equals_its_steps(width, height, mode, data):
    image = noise(width, height, channels=4).convert(mode)
    operations = draw_operations(data, image.size, most=6)
    with context.using("pillow"):
        ours = on_picture(PlannedImage(image), operations).to_pil()
    assert ours.mode == mode and np.array_equal(ours, on_image(image, operations))


@given(st.integers(1, 60), st.integers(1, 60), st.data())
def test_steps_on_an_array_equal_steps_on_the_image(width, height, data):
    image = noise(width, height)
    operations = draw_operations(data, image.size)
    planes = on_picture(
        ArrayImage(np.moveaxis(np.asarray(image), -1, 0), channels_last=True), operations
    )
    assert np.array_equal(planes.to_array(), on_image(image, operations))


@pytest.mark.parametrize(
    ("step", "before", "after"),
    [
        (T.Resize(20), (50, 37), (27, 20)),
        (T.Resize([20]), (37, 50), (20, 27)),
        (T.Resize((20, 30)), (50, 37), (30, 20)),
        (T.Resize(20, max_size=25), (50, 37), (25, 18)),
        (T.CenterCrop((4, 60)), (50, 37), (60, 4)),
        (T.RandomCrop(60, pad_if_needed=True), (50, 37), (60, 60)),
        (T.RandomResizedCrop((7, 9)), (1, 1), (9, 7)),
        (T.RandomResizedCrop(5), (200, 1), (5, 5)),
    ],
    ids=str,
)
def test_sizes(step, before, after):
    assert step(noise(*before)).size == after


@pytest.mark.parametrize(("width", "left"), [(5, 0), (6, 1), (7, 2), (9, 2)])
def test_a_centre_crop_rounds_half_to_even(width, left):
    assert T.CenterCrop(4)(coordinates(width, 4)).getpixel((0, 0))[0] == left


@pytest.mark.parametrize(
    ("mode", "row"),
    [
        ("constant", [9, 9, 1, 2, 3, 9]),
        ("edge", [1, 1, 1, 2, 3, 3]),
        ("reflect", [3, 2, 1, 2, 3, 2]),
        ("symmetric", [2, 1, 1, 2, 3, 3]),
    ],
)
def test_padding_modes(mode, row):
    step = T.RandomCrop((1, 6), padding=(2, 0, 1, 0), fill=9, padding_mode=mode)
    grey = Image.fromarray(np.array([[1, 2, 3]], np.uint8))
    assert np.asarray(step(grey)).tolist() == [row]
    assert np.asarray(step(grey.convert("RGB"))).tolist() == [[[level] * 3 for level in row]]
    assert step(np.array([[[1.0, 2, 3]]] * 2)).tolist() == [[row]] * 2


def test_a_random_crop_reaches_every_position_evenly():
    image, step = coordinates(5, 4), T.RandomCrop(3)
    corners = Counter(step(image).getpixel((0, 0))[:2] for _ in range(1200))
    assert set(corners) == {(x, y) for x in range(3) for y in range(2)}
    assert min(corners.values()) > 160
    with pytest.raises(ValueError, match="pad_if_needed"):
        T.RandomCrop(5)(image)


@pytest.mark.slow
def test_a_random_resized_crop_keeps_to_its_scale_and_ratio():
    image = coordinates(200, 200)
    step = T.RandomResizedCrop(200, scale=(0.1, 0.3), ratio=(0.5, 2), interpolation="nearest")
    spans = np.array([np.ptp(np.asarray(step(image)), axis=(0, 1))[:2] + 1.0 for _ in range(300)])
    areas, ratios = spans.prod(1) / 200**2, np.log2(spans[:, 0] / spans[:, 1])
    assert np.allclose([areas.min(), areas.mean(), areas.max()], [0.1, 0.2, 0.3], atol=0.01)
    assert np.allclose([ratios.min(), ratios.mean(), ratios.max()], [-1, 0, 1], atol=0.1)


def test_flips_happen_with_probability_p():
    image = coordinates(2, 2)
    steps = T.Compose([T.RandomHorizontalFlip(0.2), T.RandomVerticalFlip(0.9)])
    shares = np.mean([steps(image).getpixel((0, 0))[:2] for _ in range(1500)], axis=0)
    assert np.allclose(shares, [0.2, 0.9], atol=0.03)


def test_a_callable_gets_a_pil_image_and_later_the_array():
    seen = []

    def spy(value):
        seen.append(value)
        return value

    steps = [spy, T.Resize((4, 6)), spy, T.ToTensor(), spy, T.Normalize(0.5, 0.5), spy]
    result = decode_image(encode(noise(9, 8), "PNG"), T.Compose(steps))
    assert [(image.mode, image.size) for image in seen[:2]] == [("RGB", (9, 8)), ("RGB", (6, 4))]
    assert [(array.dtype, array.shape) for array in seen[2:]] == [("float32", (3, 4, 6))] * 2
    assert np.array_equal(result, (seen[2] - 0.5) / 0.5)


def test_steps_after_totensor_work_on_channels_first():
    image = noise(3, 8)  # three wide, so that it could be taken for channels last
    tail = [T.RandomHorizontalFlip(1), T.CenterCrop((4, 3))]
    early = T.Compose([*tail, T.PILToTensor()])(image)
    assert np.array_equal(T.Compose([T.PILToTensor(), *tail])(image), early)
    assert T.Compose([T.ToTensor(), T.Resize((5, 7))])(image).shape == (3, 5, 7)


def test_normalising_twice_applies_both():
    steps = T.Compose([T.ToTensor(), T.Normalize(1, 2), T.Normalize([0, 1, 2], 1)])
    assert steps(Image.new("RGB", (1, 1))).ravel().tolist() == [-0.5, -1.5, -2.5]


def test_totensor_takes_other_modes_and_arrays():
    assert T.ToTensor()(Image.new("L", (3, 2), 255)).tolist() == [[[1.0] * 3] * 2]
    assert T.ToTensor()(np.full((2, 5, 3), 51, np.uint8)).shape == (3, 2, 5)
    assert T.ToTensor()(np.full((2, 5), 51.0)).max() == 51


def test_a_subclass_that_overrides_call_is_called():
    class Halved(T.Resize):
        def __call__(self, image):
            return super().__call__(image).reduce(2)

    assert T.Compose([Halved(8)])(noise(9, 9)).size == (4, 4)


def test_totensor_refuses_what_is_channels_first_already():
    with pytest.raises(TypeError, match="tensor already"):
        T.Compose([T.PILToTensor(), T.ToTensor()])(noise(9, 8))


def test_normalize_explains_what_it_lacks():
    with pytest.raises(TypeError, match="ToTensor before"):
        T.Normalize(MEAN, STD)(noise(4, 4))
    with pytest.raises(ValueError, match=r"\(3, H, W\), not \(1, 4, 4\)"):
        T.Compose([T.ToTensor(), T.Normalize(MEAN, STD)])(noise(4, 4).convert("L"))


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: T.Resize(0), "size"),
        (lambda: T.Resize((1, 2, 3)), "size"),
        (lambda: T.Resize(8, "cubic"), "interpolation"),
        (lambda: T.Resize(8, max_size=8), "max_size"),
        (lambda: T.RandomCrop(8, padding=-1), "padding"),
        (lambda: T.RandomCrop(8, padding_mode="wrap"), "padding_mode"),
        (lambda: T.RandomResizedCrop(8, scale=(1, 0.1)), "scale"),
        (lambda: T.RandomResizedCrop(8, ratio=(0, 1)), "ratio"),
        (lambda: T.RandomHorizontalFlip(50), "p must"),
        (lambda: T.Normalize(0, 0), "std"),
        (lambda: T.Normalize([0, 0], STD), "length"),
        (lambda: T.Compose([T.ToTensor]), r"ToTensor\(\.\.\.\)"),
        (lambda: T.Compose(T.ToTensor()), "list"),
    ],
)
def test_a_nonsensical_argument_is_named(make, named):
    with pytest.raises(OptionError, match=named):
        make()


@pytest.mark.slow
def test_without_the_extensions_pillow_does_the_work(folder):
    out = run_script(
        """
        import importlib, zlib
        from shmloader.imaging import engines
        vars(sys.modules["shmloader.imaging"]).pop("_kernels", None)
        sys.modules["shmloader.imaging._kernels"] = None
        importlib.reload(engines)
        print(zlib.crc32(b"".join(image for image, _ in ImageFolder(sys.argv[1], T.Resize(9)))))
        try:
            ImageFolder(sys.argv[1], engine="native")
        except OptionError as error:
            print(error)
        """,
        folder,
    )
    checksum, message = out.splitlines()
    assert int(checksum) == zlib.crc32(b"".join(i for i, _ in ImageFolder(folder, T.Resize(9))))
    assert "not built" in message and "compiler" in message


STEPS = [
    *(T.Resize(9), T.Resize((5, 7)), T.CenterCrop((5, 7)), T.RandomCrop((5, 7))),
    *(T.RandomResizedCrop((5, 7)), T.RandomHorizontalFlip(), T.RandomVerticalFlip()),
    T.ToTensor("float16"),
    *(T.ToTensor(), T.PILToTensor(), T.Compose([T.RandomCrop(4), T.ToTensor(), T.Normalize(1, 2)])),
]


@pytest.mark.parametrize("step", STEPS, ids=repr)
def test_a_step_does_what_it_declares_and_leaves_its_input_alone(step):
    random.seed(0)
    image = PlannedImage(noise(20, 15))
    results = [np.asarray(step(image)) for _ in range(20)]
    program = compiled(step)
    size, dtype = program.size, program.conversion and program.conversion.result_dtype
    assert np.array_equal(image.to_pil(), noise(20, 15))
    assert step._is_random == (len({result.tobytes() for result in results}) > 1)
    assert results[0].dtype == (dtype or "uint8")
    assert results[0].shape[0 if dtype else -1] == 3
    assert size in (None, results[0].shape[1:] if dtype else results[0].shape[:2])
