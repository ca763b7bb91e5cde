"""Promise 3: the native engine gives Pillow's pixels, with vector code and with plain C."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from reference import (
    FILTERS,
    chunk,
    draw_operations,
    exif,
    jpeg,
    needs_native,
    on_image,
    on_picture,
    pillows,
    png,
)
from support import MEAN, SHARED, STD, augment, encode, epochs, needs_shared, noise, photo

from shmloader import ImageError, ImageFolder, SequentialLoader, decode_image
from shmloader import transforms as T
from shmloader.imaging import engines, native, pillow
from shmloader.imaging.plan import Axis, Conversion, Form
from shmloader.imaging.planned import PlannedImage

pytestmark = [] if os.environ.get("CI") else needs_native  # a failed build must not pass CI

sides = st.integers(1, 20) | st.integers(1, 150)
seeds = st.integers(0, 1000)


@pytest.fixture(params=["vector", "plain"], autouse=True)
def instructions(request, monkeypatch):
    if request.param == "vector" and not engines.kernels.best_simd():
        pytest.skip("this CPU has neither AVX2 nor NEON")
    monkeypatch.setattr(engines, "simd", request.param == "vector")


@pytest.fixture
def without_pillow(monkeypatch):
    """Falling back would pass any comparison with Pillow."""
    for name in ("decode", "write"):
        monkeypatch.setattr(pillow, name, lambda *_, **__: pytest.fail("Pillow was used"))


def pixels_of(picture):
    out = np.empty((*picture.size[::-1], 3), np.uint8)
    picture.write(out, Conversion(Form.HWC))
    return out


def check_file(file, data):
    image = pillows(file)
    operations = draw_operations(data, image.size)
    picture = on_picture(PlannedImage.open(file, exif_transpose=True), operations)
    np.testing.assert_array_equal(pixels_of(picture), on_image(image, operations), strict=True)


@settings(max_examples=400)
@given(sides, sides, seeds, st.data())
def test_any_run_of_crops_flips_and_resizes(without_pillow, width, height, seed, data):
    image = noise(width, height, seed)
    operations = draw_operations(data, image.size, most=6)
    ours = pixels_of(on_picture(PlannedImage(image), operations))
    np.testing.assert_array_equal(ours, on_image(image, operations), strict=True)


@pytest.mark.parametrize("resample", FILTERS, ids=lambda resample: resample.name)
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((1, 1), (37, 5)),
        ((500, 375), (224, 224)),
        ((300, 500), (224, 224)),
        ((3000, 7), (1, 3)),
        ((5, 900), (9, 40)),
        ((64, 64), (640, 13)),
    ],
    ids=str,
)
@pytest.mark.slow
def test_every_filter_in_both_orders_of_passes(without_pillow, resample, before, after):
    image = noise(*before).point(lambda level: 255 * (level > 127))  # the most overshoot
    assert np.array_equal(T.Resize(after[::-1], resample)(image), image.resize(after, resample))


@given(sides, st.integers(1, 9), seeds)
@pytest.mark.slow
def test_each_form_of_output(without_pillow, width, height, seed):
    image = noise(width, height, seed)
    planes = np.asarray(image).transpose(2, 0, 1)
    unit = planes.astype(np.float32) / np.float32(255)
    mean, std = (np.float32(values)[:, None, None] for values in (MEAN, STD))
    normalise = T.Compose([T.ToTensor(), T.Normalize(MEAN, STD)])
    np.testing.assert_array_equal(T.PILToTensor()(image), planes, strict=True)
    np.testing.assert_array_equal(T.ToTensor()(image), unit, strict=True)
    np.testing.assert_array_equal(normalise(image), (unit - mean) / std, strict=True)


def test_every_level_becomes_the_float_that_a_division_gives(without_pillow):
    levels = np.arange(256, dtype=np.uint8)
    ours = T.ToTensor()(Image.fromarray(np.stack([levels[None]] * 3, axis=-1)))
    assert ours.tobytes() == 3 * (levels.astype(np.float32) / np.float32(255)).tobytes()


@pytest.mark.parametrize("sampling", ["4:4:4", "4:2:2", "4:2:0", "4:4:0", "4:1:1", "grey"])
@settings(max_examples=120)
@given(sides, sides, seeds, st.booleans(), st.integers(1, 8), st.sampled_from([0, 0, 3]), st.data())
@pytest.mark.slow
def test_any_region_of_a_jpeg(
    without_pillow, sampling, width, height, seed, progressive, orientation, restarts, data
):
    file = jpeg(
        noise(width, height, seed),
        sampling,
        quality=20 + seed % 81,
        progressive=progressive,
        exif=exif(orientation),
        restart_marker_blocks=restarts,
        optimize=seed % 2 == 1 and seed % 81 < 60,  # Pillow's buffer is too small above that
    )
    check_file(file, data)


@pytest.mark.parametrize("sampling", ["4:2:2", "4:2:0", "4:4:0", "4:1:1"])
@pytest.mark.parametrize("restarts", [0, 1])
@pytest.mark.slow
def test_every_edge_of_a_region_of_a_subsampled_jpeg(without_pillow, sampling, restarts):
    file = jpeg(noise(70, 67), sampling, quality=95, restart_marker_blocks=restarts)
    whole = np.asarray(pillows(file))
    for start in range(67):
        for size in {1, 2, 17, 67 - start}:
            if start + size <= 67:
                picture = PlannedImage.open(file, exif_transpose=True)
                picture = picture.crop(start, start, size, size)
                assert np.array_equal(pixels_of(picture), whole[start:, start:][:size, :size])


@pytest.mark.parametrize("sampling", ["4:4:4", "4:2:0", "grey"])
@pytest.mark.parametrize("quality", [10, 75, 95, 100])
@pytest.mark.parametrize("restarts", [0, 1, 7, 40])
@pytest.mark.slow
def test_regions_of_jpegs_with_empty_sparse_and_full_blocks(
    without_pillow, sampling, quality, restarts
):
    """Large enough for our own Huffman stage, with long codes and long runs of zeros."""
    image = photo(320, 240).filter(ImageFilter.GaussianBlur(2))
    image.paste(noise(90, 240).point(lambda level: 255 * (level > 127)), (100, 0))
    image.paste((0, 0, 0), (0, 60, 320, 90))
    image.paste(Image.fromarray(np.uint8(np.indices((40, 320)).sum(0) % 2 * 30)), (0, 120))
    rng = np.random.default_rng(quality)
    for optimize in (False, quality < 90):
        options = {"quality": quality, "restart_marker_blocks": restarts, "optimize": optimize}
        file = jpeg(image, sampling, **options)
        whole = np.asarray(pillows(file))
        assert np.array_equal(decode_image(file), whole)
        for left, top, width, height in rng.integers(1, [220, 160, 100, 80], (12, 4)).tolist():
            picture = PlannedImage.open(file, exif_transpose=True)
            picture = picture.crop(left, top, width, height)
            assert np.array_equal(pixels_of(picture), whole[top:, left:][:height, :width])


@pytest.mark.parametrize("channels", [1, 3, 4])
@settings(max_examples=120)
@given(
    sides,
    st.lists(st.integers(0, 4), min_size=1, max_size=40) | st.integers(1, 40).map([4].__mul__),
    seeds,
    st.sampled_from([3, 8, 256]),  # few levels make many ties
    st.integers(1, 8),
    st.data(),
)
@pytest.mark.slow
def test_any_region_of_a_png(without_pillow, channels, width, filters, seed, levels, turn, data):
    before = chunk(b"eXIf", exif(turn)[6:]) if turn > 1 else b""
    check_file(png(width, channels, filters, seed, levels, before), data)


@pytest.mark.parametrize("channels", [3, 4])
@pytest.mark.parametrize("levels", [5, 256])
@pytest.mark.parametrize("filters", [[4] * 400, [4, 3, 1, 4, 4, 2, 0, 3, 4] * 45], ids=["4", "all"])
@pytest.mark.slow
def test_a_large_png(without_pillow, channels, levels, filters):
    file = png(1001, channels, filters, levels=levels, after=chunk(b"tEXt", b"date:create\0today"))
    assert np.array_equal(decode_image(file), pillows(file))


def test_an_orientation_behind_a_pngs_pixels_counts():
    file = png(5, 3, [0] * 9, after=chunk(b"eXIf", exif(6)[6:]))
    assert decode_image(file).shape == (5, 9, 3)
    assert np.array_equal(decode_image(file), pillows(file))


def test_doubtful_jpegs_go_to_pillow():
    baseline = jpeg(photo(64, 64), "4:2:0")
    progressive = jpeg(photo(64, 64), "4:2:0", progressive=True)
    for file in [
        baseline[:-300] + b"\xff\xd9",
        baseline.replace(b"\xff\xdb", b"junk\xff\xdb", 1),
        progressive[: progressive.rindex(b"\xff\xda")] + b"\xff\xd9",
        encode(photo(64, 64).convert("CMYK"), "JPEG"),
    ]:
        assert np.array_equal(decode_image(file), pillows(file))


@pytest.mark.parametrize(
    "file",
    [
        jpeg(photo(200, 200), "4:4:4")[:-100],
        png(200, 3, [1] * 200)[:-100],
        png(200, 3, [1] * 199 + [5]),
    ],
    ids=["cut-off JPEG", "cut-off PNG", "unknown PNG filter"],
)
def test_a_file_that_ends_badly_fails_whatever_the_crop(file):
    for transform in (None, T.CenterCrop(8)):
        with pytest.raises(ImageError):
            decode_image(file, transform)


def test_known_steps_run_natively_among_unknown_ones(without_pillow, monkeypatch):
    image, resize = photo(90, 70), Image.Image.resize
    file = encode(image, "PNG")
    expected = resize(resize(image, (60, 50), 2).rotate(180), (40, 30), 2)
    expected = np.asarray(resize(expected, (20, 10), 2)).transpose(2, 0, 1)
    monkeypatch.setattr(Image.Image, "resize", lambda *_: pytest.fail("Pillow resized"))
    steps = [
        T.Compose([T.Compose([T.Resize((50, 60))])]),
        lambda image: image.rotate(180),
        lambda image: T.Resize((30, 40))(image),
        T.Resize((10, 20)),
        T.PILToTensor(),
    ]
    assert np.array_equal(decode_image(file, T.Compose(steps)), expected)


def test_the_pillow_engine_never_calls_the_kernels(folder, monkeypatch):
    steps = T.Compose([T.Resize(30), lambda image: T.Resize(25)(image), augment()])
    native = epochs(SequentialLoader(ImageFolder(folder, steps, engine="native"), 5))
    monkeypatch.setattr(engines, "kernels", None)
    monkeypatch.setattr(engines, "jpeg", None)
    assert epochs(SequentialLoader(ImageFolder(folder, steps, engine="pillow"), 5)) == native


@needs_shared
@pytest.mark.parametrize("name", ["imagenet-sample", "ffhq-sample"])
@pytest.mark.slow
def test_real_photos_have_the_same_bytes_on_both_engines(name):
    native, plain = (
        epochs(SequentialLoader(ImageFolder(SHARED / name, augment(96), engine=engine), 50))
        for engine in ("native", "pillow")
    )
    assert native == plain


@pytest.mark.parametrize(
    "change",
    [
        {"pixels": np.zeros((4, 3, 3), np.uint8)},
        {"pixels": np.zeros((4, 4, 3), np.uint8)[::-1]},
        {"pixels": np.zeros((4, 4, 4), np.uint8)},
        {"left": 1},
        {"x": Axis(0, 4, False, 4, 1, 4, False)},
        {"resample": 9},
        {"out": np.zeros(47, np.uint8)},
        {"form": Form.FLOAT},
    ],
    ids=lambda change: next(iter(change)),
)
def test_the_kernel_refuses_arguments_that_do_not_fit(change):
    arguments = {
        "pixels": np.zeros((4, 4, 3), np.uint8),
        "left": 0,
        "top": 0,
        "x": Axis.whole(4),
        "y": Axis.whole(4),
        "resample": 2,
        "vertical_first": False,
        "out": np.zeros(48, np.uint8),
        "form": Form.HWC,
    }
    engines.kernels.render(*arguments.values(), MEAN, STD, engines.simd)
    with pytest.raises(ValueError):
        engines.kernels.render(*(arguments | change).values(), MEAN, STD, engines.simd)


def with_thumbnail(file):
    body = b"JFXX\0\x10" + jpeg(photo(16, 16), "4:2:0")
    return file[:2] + b"\xff\xe0" + (2 + len(body)).to_bytes(2, "big") + body + file[2:]


LAYOUTS = [{}, {"progressive": True}, {"restart_marker_blocks": 3}]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("trailer", [b"\0" * 9, b"\xff", b"\n", b"SEFT\xff\xd8\xff\xd9\xff\xda."])
def test_bytes_after_the_end_marker_leave_a_jpeg_native(without_pillow, layout, trailer):
    file = with_thumbnail(jpeg(photo(200, 200), "4:2:0", **layout))
    for transform in (None, T.CenterCrop(8)):
        expected = decode_image(file, transform)
        assert np.array_equal(decode_image(file + trailer, transform), expected)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("lost", [1, 2, 100])
def test_a_thumbnails_end_marker_does_not_hide_a_truncation(layout, lost):
    file = with_thumbnail(jpeg(photo(200, 200), "4:2:0", **layout))[:-lost]
    assert native.recognise(file, False) is None
    if lost > 2:
        with pytest.raises(ImageError, match="truncated"):
            decode_image(file, T.CenterCrop(8))
