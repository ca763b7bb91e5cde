"""Any sequence of Pillow calls gives the same on lazy images as on plain ones."""

import inspect
import random
import zlib
from collections import Counter

import numpy as np
import pytest
from augmentation_calls import KERNELS
from lazy_support import count_kernels, is_lazy, lazily, opened, outcome, plainly
from PIL import Image, ImageFile, ImageShow, PngImagePlugin
from pillow_calls import CALLS, METHODS, RECORDED
from reference import chunk, exif, jpeg, png
from support import SHARED, encode, needs_shared, noise, photo

from shmloader.hooks import cores
from shmloader.imaging import engines

pytestmark = pytest.mark.skipif(not engines.HAS_JPEG, reason="needs the native engine")

PHOTO = photo(61, 47)
TEXT = PngImagePlugin.PngInfo()
TEXT.add_text("title", "a photo")
JPEG = encode(PHOTO, "JPEG")
FILES = [
    *(jpeg(PHOTO, each) for each in ("4:4:4", "4:2:2", "4:2:0", "4:4:0", "4:1:1", "grey")),
    *(encode(PHOTO.convert(mode), "PNG") for mode in ("RGB", "L", "P", "RGBA", "LA", "1")),
    *(encode(PHOTO, kind) for kind in ("BMP", "GIF", "WEBP", "TIFF", "ICO")),
    *(encode(PHOTO, kind, exif=exif(turn)) for kind in ("JPEG", "PNG") for turn in (2, 3, 6)),
    *(encode(PHOTO, kind, save_all=True, append_images=[noise(61, 47)]) for kind in ("PNG", "MPO")),
    *(encode(noise(2, 230), kind) for kind in ("JPEG", "PNG")),
    encode(PHOTO, "JPEG", progressive=True),
    encode(PHOTO.convert("CMYK"), "JPEG"),
    encode(PHOTO, "PNG", transparency=(1, 2, 3), pnginfo=TEXT),
    encode(PHOTO.convert("L"), "PNG", transparency=7),
    encode(PHOTO.convert("P"), "PNG", transparency=bytes(range(200))),
    png(30, 3, [4] * 20, after=chunk(b"eXIf", exif(6)[6:]) + chunk(b"tEXt", b"late\0text")),
    png(30, 1, [1] * 20, after=chunk(b"zTXt", b"bad\0\1method")),
    JPEG[:-300],
    JPEG[:-300] + b"\xff\xd9",
    JPEG + b"trailer",
    encode(PHOTO, "PNG")[:-500],
]


@pytest.fixture(autouse=True)
def no_viewer(monkeypatch):
    monkeypatch.setattr(ImageShow, "_viewers", [])


def first_image(rng, files):
    if (choice := rng.random()) < 0.8:
        return opened(rng.choice(files))
    if choice < 0.85:
        return Image.new(rng.choice(["RGB", "L", "P"]), (100, 90), 5)
    image = Image.fromarray(np.array(noise(110, 80, channels=rng.choice([1, 1, 3]))))
    if image.mode == "L" and rng.random() < 0.5:
        image.putpalette(rng.randbytes(768))
    return image


def header(image):
    """All that can be seen of an image without computing its pixels."""
    palette = image.palette and (image.palette.mode, bytes(image.palette.palette))
    readonly = outcome(lambda: bool(image.readonly))  # it raises for a closed image
    return type(image), image.mode, image.size, repr(image.info), palette, readonly


def contents(image):
    return zlib.crc32(image.tobytes()), image.getpalette(None), header(image)


def run_calls(seed, files, lazy_calls):
    """Return what each call gave, and all the images. `lazy_calls` counts calls on lazy ones."""
    rng, images, log = random.Random(seed), [], []

    def seen(value):
        if isinstance(value, Image.Image):
            images.append(value)
            return header(value)
        if isinstance(value, np.ndarray):
            return value.dtype, value.shape, value.flags.writeable, zlib.crc32(value.tobytes())
        return (
            list(map(seen, value)) if isinstance(value, tuple) and len(value) < 9 else repr(value)
        )

    def call(name, image, other):
        lazy_calls[name] += is_lazy(image)
        return seen(CALLS[name](image, other, rng))

    for _ in range(16):
        if not images or rng.random() < 0.25:
            log.append(outcome(lambda: seen(first_image(rng, files))))
            if images and rng.random() < 0.6:
                log.append(outcome(call, "load", images[-1], None))
            continue
        name = rng.choice(RECORDED if rng.random() < 0.5 else sorted(CALLS))
        image = rng.choice(images[-1:] if rng.random() < 0.6 else images)
        log.append((name, outcome(call, name, image, rng.choice(images)), header(image)))
    # The others are first used when the sample has ended, and the hooks are gone.
    log += [outcome(contents, image) for image in images if rng.random() < 0.5]
    return log, images


def compare(seeds, files):
    lazy_calls = Counter()
    for seed in seeds:
        logs = []
        for way in (plainly, lazily):
            log, images = way(run_calls, seed, files, lazy_calls)
            logs.append(log + [outcome(contents, image) for image in images])
        for step, (theirs, ours) in enumerate(zip(*logs, strict=True)):
            assert ours == theirs, f"seed {seed}, step {step}"
    return lazy_calls


def test_the_calls_include_every_public_method():
    methods = inspect.getmembers(Image.Image, inspect.isfunction)
    assert {name for name, _ in methods if not name.startswith("_")} - METHODS.keys() == set()


@pytest.mark.parametrize(
    ("first", "simd", "least_pixels", "truncated"),
    [(0, True, 0, False), (1000, False, 0, True), (2000, True, cores.LEAST_PIXELS, False)],
)
@pytest.mark.slow
def test_random_calls_give_the_same(monkeypatch, first, simd, least_pixels, truncated):
    monkeypatch.setattr(engines, "simd", simd and engines.simd)
    monkeypatch.setattr(cores, "LEAST_PIXELS", least_pixels)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", truncated)
    runs = count_kernels(monkeypatch, KERNELS)
    lazy_calls = compare(range(first, first + 600), FILES)
    assert [name for name in CALLS if not lazy_calls[name]] == []
    assert set(+runs) == KERNELS or not cores.FLOATS_MATCH


@needs_shared
@pytest.mark.slow
def test_random_calls_give_the_same_on_every_sample_format(monkeypatch):
    monkeypatch.setattr(cores, "LEAST_PIXELS", 0)
    paths = sorted(path for path in (SHARED / "formats").rglob("*") if path.is_file())
    lazy_calls = sum(
        compare([seed], [path.read_bytes()]).total() for seed, path in enumerate(paths)
    )
    assert lazy_calls > len(paths)
