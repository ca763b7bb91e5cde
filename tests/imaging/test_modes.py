"""`mode=` and `background=`, and images with more than 8 bits."""

import io
import struct
import warnings
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from reference import chunk, exif
from support import encode, epochs, noise, photo

from shmloader import (
    DataLoader,
    ImageFolder,
    ImageList,
    OptionError,
    SequentialLoader,
    decode_image,
)
from shmloader import transforms as T

PHOTO, CUT_OUT = photo(45, 31), noise(45, 31, channels=4)
GREY, PALETTE = PHOTO.convert("L"), PHOTO.quantize(16)
FILES = {
    "alpha.png": encode(CUT_OUT, "PNG"),
    "alpha, turned.png": encode(CUT_OUT.rotate(90, expand=True), "PNG", exif=exif(6)),
    "alpha.webp": encode(CUT_OUT, "WEBP"),
    "alpha.tif": encode(CUT_OUT, "TIFF"),
    "grey alpha.png": encode(CUT_OUT.convert("LA"), "PNG"),
    "palette alpha.png": encode(PALETTE, "PNG", transparency=bytes(range(0, 256, 16))),
    "palette index.gif": encode(PALETTE, "GIF", transparency=3),
    "one colour.png": encode(PHOTO, "PNG", transparency=PHOTO.getpixel((5, 5))),
    "one grey.png": encode(GREY, "PNG", transparency=GREY.getpixel((5, 5))),
    "opaque.png": encode(PHOTO, "PNG"),
    "colour.jpg": encode(PHOTO, "JPEG"),
    "grey.jpg": encode(GREY, "JPEG"),
    "cmyk.jpg": encode(PHOTO.convert("CMYK"), "JPEG"),
}
modes = pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
engines = pytest.mark.parametrize("engine", ["auto", "pillow"])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("modes")
    for name, data in FILES.items():
        (root / name).write_bytes(data)
    return root


def pillows(name, mode, background=None):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(FILES[name]))).convert("RGBA")
    if background is not None:
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    return image.convert(mode)


@modes
@engines
@pytest.mark.parametrize("background", [None, (250, 20, 120)])
def test_transparency_is_kept_or_composited_as_in_pillow(root, mode, engine, background):
    options = {"mode": mode, "background": background}
    for name, data in FILES.items():
        expected = pillows(name, **options)
        assert np.array_equal(ImageList([root / name], engine=engine, **options)[0][0], expected)
        assert np.array_equal(decode_image(data, **options), expected), name


@modes
@engines
def test_the_built_in_steps_take_any_mode(root, mode, engine):
    mean = np.linspace(0.2, 0.5, len(mode), dtype=np.float32)
    steps = T.Compose([T.Resize((8, 12)), T.CenterCrop(12), T.ToTensor(), T.Normalize(mean, 0.5)])
    for name in FILES:
        padded = ImageOps.expand(pillows(name, mode).resize((12, 8), 2), (0, 2))
        floats = np.atleast_3d(padded).astype(np.float32) / 255
        ours, _ = ImageList([root / name], None, steps, mode=mode, engine=engine)[0]
        np.testing.assert_allclose(ours, ((floats - mean) / 0.5).transpose(2, 0, 1), atol=1e-6)


@modes
@pytest.mark.parametrize("background", [None, "white"])
@pytest.mark.slow
def test_workers_and_the_cache_change_no_byte(root, mode, background):
    steps = T.Compose([T.Resize(20), T.RandomCrop(16, 2, padding_mode="reflect")])
    dataset = ImageFolder(root, steps, mode=mode, background=background)
    loader = DataLoader(dataset, 4, cache="8MB", n_decoders=1)
    assert epochs(loader, 2) == epochs(SequentialLoader(dataset, 4), 2)
    assert loader.stats().cache_hits == len(FILES)


@pytest.mark.parametrize("white", ["white", "#fff", 255, [255] * 3, np.full(3, 255), (255,) * 4])
def test_a_colour_has_several_forms(white):
    clear = encode(Image.new("RGBA", (1, 1)), "PNG")
    assert decode_image(clear, background=white).tolist() == [[[255, 255, 255]]]
    assert decode_image(encode(Image.new("LA", (1, 1), (9, 0)), "PNG"), background=0).max() == 0


@pytest.mark.parametrize(
    "options",
    [{"mode": mode} for mode in ("rgb", "P", None, 3)]
    + [{"background": b} for b in ("whit", 256, -1, 0.5, True, (1, 2), (1.0,) * 3, (0,) * 4, ())],
    ids=str,
)
def test_bad_values_are_refused_by_name(root, options):
    for function, argument in ((ImageFolder, root), (ImageList, []), (decode_image, b"")):
        with pytest.raises(OptionError, match=f"{next(iter(options))} must be"):
            function(argument, **options)


def deep_png(levels, before=b""):
    """A file of one row, from (W,) grey or (W, 3) colour levels."""
    levels = np.array(levels, ">u2")
    header = struct.pack(">IIBB3x", len(levels), 1, 16, 0 if levels.ndim == 1 else 2)
    pixels = chunk(b"IDAT", zlib.compress(b"\0" + levels.tobytes()))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + before + pixels + chunk(b"IEND")


def tiff(levels, dtype):
    return encode(Image.fromarray(np.array([levels], dtype)), "TIFF")


def test_a_transparent_16_bit_level_is_compared_before_it_is_scaled():
    data = deep_png([0x8000, 0x8001], chunk(b"tRNS", b"\x80\x01"))
    assert decode_image(data, mode="RGBA").tolist() == [[[128, 128, 128, 255], [128, 128, 128, 0]]]
    assert decode_image(data, mode="L", background=7).tolist() == [[128, 7]]
    assert decode_image(data, mode="L").tolist() == [[128, 128]]


DEEP = {
    "12 bits": (deep_png([0, 4095]), [0, 15], "12 or 14 bits"),
    "12 bits of colour": (deep_png([[0] * 3, [4095] * 3]), [0, 15], "12 or 14 bits"),
    "14 bits": (tiff([0, 16383], np.uint16), [0, 63], "12 or 14 bits"),
    "16 bits": (deep_png([0, 40000]), [0, 156], None),
    "16 bits of colour": (deep_png([[0] * 3, [40000] * 3]), [0, 156], None),
    "16 bits, black": (deep_png([0, 0]), [0, 0], None),
    "floats to 1": (tiff([0, 1], np.float32), [0, 1], "float"),
    "floats below 0": (tiff([-500, 200], np.float32), [0, 200], "float"),
    "floats to 255": (tiff([0, 255], np.float32), [0, 255], None),
    "large integers": (tiff([1000, 60000], np.int32), [255, 255], "32-bit"),
    "small integers": (tiff([0, 20], np.int32), [0, 20], None),
}


@pytest.mark.parametrize("name", DEEP)
def test_a_deep_image_that_loses_its_contrast_draws_a_warning(name):
    data, levels, cause = DEEP[name]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert decode_image(data, mode="L").tolist() == [levels]
    assert [cause in str(warning.message) for warning in caught] == ([True] if cause else [])


@pytest.mark.slow
def test_that_warning_comes_once_from_all_decoders(tmp_path):
    for number in range(12):
        (tmp_path / f"{number}.png").write_bytes(deep_png([number, 4000 + number]))
    with pytest.warns(UserWarning) as caught:
        list(DataLoader(ImageFolder(tmp_path), 3, n_decoders=2))
    assert sum("16-bit" in str(warning.message) for warning in caught) == 1
