"""The augmentation kernels give Pillow's pixels and errors, through Pillow's own calls."""

import random
import zlib

import numpy as np
import pytest
from augmentation_calls import AUGMENTATIONS, KERNELS
from lazy_support import count_kernels, is_lazy, lazily, opened, outcome, plainly
from PIL import Image
from support import encode, noise

from shmloader.hooks import cores
from shmloader.hooks.pending import Pending
from shmloader.imaging import context, engines, photometric

pytestmark = pytest.mark.skipif(not engines.HAS_KERNELS, reason="needs the native engine")
needs_floats = pytest.mark.skipif(not cores.FLOATS_MATCH, reason="Pillow rounds otherwise")

SIDES = [1, 1, 2, 2, 3, 4, 5, 7, 11, 16, 17, 31, 32, 33, 47, 87]
CASES = 200


@pytest.fixture(params=["vector", "plain"])
def either_kernel(request, monkeypatch):
    monkeypatch.setattr(engines, "simd", request.param == "vector" and engines.simd)


def random_pixels(rng, width, height, channels):
    """Flat areas and hard edges show a wrong rounding or clipping that noise would hide."""
    pixels = np.random.default_rng(rng.getrandbits(32)).integers(0, 256, (height, width, channels))
    pixels = rng.choice([pixels, pixels, pixels // 128 * 255, pixels // 250 + rng.randrange(255)])
    return pixels.astype(np.uint8)


def image_with(pixels, mode, lazy):
    if lazy:
        return Pending(pixels, mode).to_image()
    height, width, _ = pixels.shape
    full = np.broadcast_to(pixels, (height, width, len(mode)))
    return Image.frombytes(mode, (width, height), full.tobytes())


def described(value):
    if isinstance(value, Image.Image):
        return repr(value.mode), value.size, value.info, zlib.crc32(value.tobytes())
    return list(map(described, value)) if isinstance(value, tuple) else value


def run_case(call, seed, lazy):
    """Return what the call gives, and its inputs, which it must not change."""
    rng = random.Random(seed)
    size = rng.choices(SIDES, k=2)
    mode, channels = rng.choice([("RGB", 3), ("RGB", 3), ("RGB", 1), ("L", 1), ("HSV", 3)])
    images = tuple(
        image_with(random_pixels(rng, *size, channels), mode, rng.random() < 0.85 and lazy)
        for _ in range(2)
    )
    images[0].info["note"] = seed
    return outcome(lambda: described(call(*images, rng))), described(images)


def compare(call, seeds):
    for seed in seeds:
        assert lazily(run_case, call, seed, True) == run_case(call, seed, False), f"seed {seed}"


@needs_floats
@pytest.mark.parametrize("name", AUGMENTATIONS)
@pytest.mark.slow
def test_a_kernel_equals_pillow(monkeypatch, either_kernel, name):
    monkeypatch.setattr(cores, "LEAST_PIXELS", 0)
    call, kernels = AUGMENTATIONS[name]
    runs = count_kernels(monkeypatch, kernels)
    compare(call, range(CASES))
    assert min(runs[kernel] for kernel in kernels) > CASES / 10


def test_floats_are_left_to_a_pillow_that_rounds_otherwise(monkeypatch):
    monkeypatch.setattr(cores, "FLOATS_MATCH", False)
    runs = count_kernels(monkeypatch, KERNELS)
    for call, _ in AUGMENTATIONS.values():
        compare(call, range(20))
    assert set(+runs) == {"look_up", "convert", "histogram", "split", "merge"}
    runs.clear()
    lazily(lambda: image_with(np.asarray(noise(9, 9)), "RGB", True).convert("HSV").convert("RGB"))
    assert not runs


@needs_floats
@pytest.mark.slow
@pytest.mark.parametrize(("source", "result"), [("RGB", "L"), ("RGB", "HSV"), ("HSV", "RGB")])
def test_every_colour_is_converted_as_pillow_does(monkeypatch, source, result):
    runs, best_simd = count_kernels(monkeypatch, ["convert"]), engines.simd
    for first in range(0, 1 << 24, 1 << 20):
        colours = np.arange(first, first + (1 << 20), dtype="<u4").view(np.uint8)
        pixels = colours.reshape(1024, 1024, 4)[..., :3].copy()
        expected = image_with(pixels, source, False).convert(result).tobytes()
        for simd in (best_simd, False):
            monkeypatch.setattr(engines, "simd", simd)
            ours = lazily(lambda image: image.convert(result), image_with(pixels, source, True))
            assert zlib.crc32(ours.tobytes()) == zlib.crc32(expected)
    assert runs["convert"] == 32


@needs_floats
def test_every_pair_of_levels_is_blended_as_pillow_does(either_kernel):
    first, second = np.indices((256, 256), np.uint8)[..., None]

    def blends(lazy):
        pair = [image_with(pixels, "L", lazy) for pixels in (first, second)]
        images = [Image.blend(*pair, tenths / 10) for tenths in range(-10, 31)]
        assert {is_lazy(image) for image in images} == {lazy}
        return described(tuple(images))

    assert lazily(blends, True) == blends(False)


def test_a_new_image_is_lazy_until_it_is_drawn_on():
    def draw():
        canvas = Image.new("RGB", (100, 90), (1, 2, 3))
        was_lazy, before = is_lazy(canvas), canvas.crop((2, 3, 50, 40))
        canvas.paste((9, 8, 7), (0, 0, 5, 5))
        return was_lazy, described((before, canvas))

    assert lazily(draw) == (True, draw()[1])


@pytest.mark.parametrize("when", ["before loading", "while loading"])
@pytest.mark.parametrize("name", ["new", "blend", "merge", "frombytes"])
def test_a_replaced_function_keeps_its_effect(name, when):
    array, stock = np.asarray(noise(100, 90)), getattr(Image, name)
    data = encode(noise(100, 90, 1), "PNG")

    def replace(patch, calls):
        original = getattr(Image, name)

        def replacement(*arguments):
            calls.append(name)
            result = original(*arguments)
            result.info["replaced"] = True
            return result

        patch.setattr(Image, name, replacement)

    def sample(patch, calls):
        if when == "while loading":
            replace(patch, calls)
        image = opened(data).convert("RGB")
        made = Image.fromarray(array), Image.new("RGB", image.size, (1, 2, 3))
        made += Image.blend(image, image.transpose(0), 0.3), Image.merge("RGB", image.split())
        return [each.getbbox() for each in made], described(made), calls

    results = []
    for way in (plainly, lazily):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Image, name, stock)  # so that no hook is left behind
            calls = []
            if when == "before loading":
                replace(patch, calls)
            results.append(way(sample, patch, calls))
    assert results[0][2] and results[1] == results[0]


ARRAYS = {
    "contiguous": (lambda pixels: pixels, True),
    "mirrored": (lambda pixels: pixels[:, ::-1, ::-1], True),
    "by column": (np.asfortranarray, True),
    "small": (lambda pixels: pixels[:9, :9], True),
    "empty": (lambda pixels: pixels[:0], False),
    "grey": (lambda pixels: pixels[..., 0], False),
    "with alpha": (lambda pixels: pixels[..., [0, 1, 2, 0]], False),
    "signed": (lambda pixels: pixels.view(np.int8), False),
    "floats": (lambda pixels: pixels / 255, False),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_fromarray_copies_an_rgb_array_as_pillow_does(name):
    change, expects_lazy = ARRAYS[name]
    were_lazy = []

    def sample():
        array = change(np.array(noise(110, 80)))
        image = Image.fromarray(array)
        were_lazy.append(is_lazy(image))
        array[...] = 0
        return described(image), bool(image.readonly)

    assert lazily(outcome, sample) == outcome(sample)
    assert any(were_lazy) == expects_lazy


@pytest.mark.parametrize("extra", [-1, 0, 1])
@pytest.mark.parametrize("layout", [("RGB", 0, 1), ("BGR", 0, 1), ("RGB", 0, -1)])
def test_frombytes_reads_any_length_and_layout_as_pillow_does(layout, extra):
    data = random.Random(0).randbytes(3 * 110 * 80 + extra)

    def sample():
        return described(Image.frombytes("RGB", (110, 80), data, "raw", layout))

    assert lazily(outcome, sample) == outcome(sample)


def test_the_gaussian_blur_gives_the_same_bytes_with_either_engine(monkeypatch, either_kernel):
    runs = count_kernels(monkeypatch, ["convolve"])
    for seed in range(CASES):
        rng = random.Random(seed)
        pixels = random_pixels(rng, *rng.choices(SIDES, k=2), rng.choice([1, 3, 3, 4]))
        pixels = rng.choice([pixels, pixels, pixels[::-1]])
        sizes = rng.choices([1, 3, 5, 9, 23], k=2)
        sigmas = [rng.uniform(0.01, rng.choice([2, 30])) for _ in sizes]
        with context.using("pillow"):
            expected = photometric.gaussian(pixels, sizes, sigmas)
        assert np.array_equal(photometric.gaussian(pixels, sizes, sigmas), expected), f"seed {seed}"
    assert runs["convolve"] > CASES / 4
