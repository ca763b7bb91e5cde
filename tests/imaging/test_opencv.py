"""The hooks in OpenCV and albumentations give what those libraries give."""

import random
import warnings

import numpy as np
import pytest
from decoder_files import (
    CASES,
    agrees,
    is_cached,
    needs_engine,
    picture,
    random_files,
    real_files,
    saved,
)
from lazy_support import count_kernels, lazily, outcome
from PIL import Image

from shmloader.diagnostics import decodes
from shmloader.hooks import decoders, opencv, registry
from shmloader.imaging import context, engines

cv2 = pytest.importorskip("cv2")
pytestmark = needs_engine

FLAGS = [1, 1, 1, 1, -1, -1, 0, 0, 2, 3, 4, 6, 17, 128, 129, 256, 257, 258, 384, -2]


def described(array):
    if array is None:
        return None
    memory = array.strides, array.flags.owndata, array.flags.writeable
    return type(array), array.dtype, array.shape, memory, array.tobytes()


def call_for(rng, data, path):
    flags = rng.choice(FLAGS)
    path.write_bytes(data)
    return rng.choice(
        [
            lambda: described(cv2.imread(str(path))),
            lambda: described(cv2.imread(path, flags=flags)),
            lambda: described(cv2.imdecode(np.frombuffer(data, np.uint8), flags)),
            lambda: described(cv2.imdecode(np.frombuffer(data, np.uint8)[:, None], flags)),
        ]
    )


def photo(format):
    return saved(picture(random.Random(0), "RGB").resize((200, 150)), format)


@pytest.fixture
def unprobed():
    opencv._decoder.cache_clear()
    yield
    opencv._decoder.cache_clear()


@pytest.mark.parametrize("simd", {0, engines.simd})
def test_random_files_give_opencvs_arrays_and_messages(simd, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(engines, "simd", simd)
    native = sum(agrees(call_for(*case, tmp_path / "a"), capfd) for case in random_files())
    assert native > CASES // 10


def test_real_files_give_opencvs_arrays_and_messages(tmp_path, capfd):
    assert sum(agrees(call_for(*case, tmp_path / "a"), capfd) for case in real_files()) > 10


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_unusual_arguments_are_left_to_opencv(format, capfd):
    data = np.frombuffer(photo(format) + bytes(2), np.uint8)
    table = data[: len(data) // 2 * 2].reshape(2, -1)
    assert agrees(lambda: described(cv2.imdecode(buf=data, flags=1)), capfd)
    for given in [(data,), (data, 1.0), (data, 1 << 40), (table, 1), (data.tobytes(), 1)]:
        assert not agrees(lambda given=given: described(cv2.imdecode(*given)), capfd)


def test_each_file_is_counted_for_whoever_decoded_it():
    files = [np.frombuffer(photo(format), np.uint8) for format in ("JPEG", "PNG", "BMP")]
    decodes.take()
    lazily(lambda: [cv2.imdecode(data, 1) for data in files])
    assert decodes.take()[:2] == (2, 1)
    with context.using("pillow"):
        lazily(lambda: [cv2.imdecode(data, 1) for data in files])
    assert decodes.take()[:2] == (0, 0)
    assert all(is_cached(lambda data=data: described(cv2.imdecode(data, 1))) for data in files)


def test_a_run_of_tiny_files_is_left_to_opencv_until_larger_ones_come(monkeypatch):
    def counts(data, calls):
        decodes.take()
        lazily(lambda: [cv2.imdecode(np.frombuffer(data, np.uint8), 1) for _ in range(calls)])
        return decodes.take()[:2]

    monkeypatch.setattr(decoders, "_tiny_files", decoders._TinyFiles())
    native, others = counts(saved(Image.new("RGB", (32, 32)), "JPEG"), 600)
    assert native < 60 and native + others == 600
    counts(photo("JPEG"), decoders._TinyFiles.SKIPPED)
    assert counts(photo("JPEG"), 10) == (10, 0)


def test_a_build_with_other_jpeg_pixels_keeps_its_jpegs(unprobed, monkeypatch, capfd):
    def decode_whole(data, width, height, out, *others):
        is_done = real(data, width, height, out, *others)
        out[-1, -1] ^= 1
        return is_done

    real = engines.jpeg.decode_whole
    monkeypatch.setattr(engines.jpeg, "decode_whole", decode_whole)
    for format in ("JPEG", "PNG"):
        data = np.frombuffer(photo(format), np.uint8)
        is_native = agrees(lambda data=data: described(cv2.imdecode(data, 1)), capfd)
        assert is_native == (format == "PNG")
    assert "OpenCV: ordinary PNG files are decoded natively." in registry.explain()


def test_opencv_applies_its_own_size_limits(unprobed, monkeypatch, capfd):
    monkeypatch.setenv("OPENCV_IO_MAX_IMAGE_PIXELS", str(1 << 30))
    data = np.frombuffer(photo("JPEG"), np.uint8)
    assert not agrees(lambda: described(cv2.imdecode(data, 1)), capfd)


@pytest.fixture
def albumentations(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # or it would ask the internet
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip("albumentations")


@pytest.mark.slow
def test_views_become_albumentations_arrays(albumentations):
    steps = [albumentations.NoOp(), albumentations.Transpose(p=1), albumentations.D4()]
    for seed in range(CASES):
        rng = random.Random(seed)
        image = np.array(picture(rng, rng.choice(["RGB"] * 5 + ["RGBA"])))
        image = image[:: rng.choice([1, -1, 2]), :: rng.choice([1, -1, 2]), :: rng.choice([1, -1])]
        image = rng.choice([image, image.swapaxes(0, 1), image[..., :3], np.asfortranarray(image)])

        def call(step=rng.choice(steps), image=image, seed=seed):
            step.set_random_seed(seed)
            return described(step(image=image)["image"])

        assert lazily(call) == call(), seed


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_normalize_gives_albumentations_arrays(albumentations, monkeypatch):
    counts = count_kernels(monkeypatch, ["look_up"])
    for seed in range(CASES // 2):
        rng = random.Random(seed)
        image = np.array(picture(rng, rng.choice(["RGB"] * 5 + ["L", "RGBA"])))
        views = [image[::-1], image[:, ::2], image[..., ::-1], image.swapaxes(0, 1), image / 2]
        image = rng.choice([image, image, *views])
        mean, std = (
            rng.choice([rng.random(), *[tuple(rng.random() for _ in range(n)) for n in (1, 3, 3)]])
            for _ in range(2)
        )
        std = rng.choice([std] * 9 + [0.0])
        step = albumentations.Normalize(mean, std, rng.choice([255.0, 1.0]))

        def call(step=step, image=image):
            return described(step(image=image)["image"])

        assert outcome(lazily, call) == outcome(call), seed
    assert counts["look_up"] > CASES // 10
    assert "albumentations: Normalize of a uint8 image is one table look-up." in registry.explain()
