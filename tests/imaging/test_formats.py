"""Images as people have them, on both engines; and the limits on their size."""

import struct
import warnings

import numpy as np
import pytest
from PIL import Image, ImageFile
from reference import chunk, exif, pillows, png
from support import SHARED, encode, needs_shared, photo, run_script

from shmloader import DataLoader, ImageList, SampleError, SequentialLoader
from shmloader import transforms as T

engines = pytest.mark.parametrize("engine", ["auto", "pillow"])

PHOTO = photo(45, 31)


@pytest.fixture
def load(tmp_path):
    def load(data, kind=SequentialLoader, **options):
        (tmp_path / "image").write_bytes(data)
        [(images, _)] = kind(ImageList([tmp_path / "image"], **options))
        return images[0]

    return load


def ycck():
    data = bytearray(encode(PHOTO.convert("CMYK"), "JPEG"))
    data[data.index(b"Adobe") + 11] = 2  # the colour transform
    return bytes(data)


def frames(format):
    return encode(PHOTO, format, save_all=True, append_images=[PHOTO.rotate(180)])


FILES = {
    **{
        f"{mode} {format}": encode(PHOTO.convert(mode), format)
        for format, modes in {
            "JPEG": "L CMYK",
            "PNG": "1 L LA P RGBA",
            "TIFF": "RGB CMYK F",
            "BMP": "RGB P",
            "GIF": "P",
            "WEBP": "RGB RGBA",
            "PPM": "RGB L",
        }.items()
        for mode in modes.split()
    },
    **{f"several frames {format}": frames(format) for format in ("GIF", "PNG", "MPO")},
    "YCCK": ycck(),
    "progressive": encode(PHOTO, "JPEG", progressive=True),
    "transparent palette": encode(PHOTO.convert("P"), "PNG", transparency=bytes(range(200))),
    "transparent colour": encode(PHOTO, "PNG", transparency=(1, 2, 3)),
    **{
        f"orientation {turn} {format}": encode(PHOTO, format, exif=exif(turn))
        for format in ("JPEG", "PNG", "WEBP")
        for turn in range(10)
    },
    "orientation TIFF": encode(PHOTO, "TIFF", exif=exif(6)),
}


def quiet_pillows(data):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pillows(data)


@engines
@pytest.mark.parametrize("name", FILES)
@pytest.mark.slow
def test_a_file_has_pillows_pixels(load, engine, name):
    assert np.array_equal(load(FILES[name], engine=engine), quiet_pillows(FILES[name]))


@engines
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_can_be_ignored(load, engine, format):
    assert load(FILES[f"orientation 6 {format}"], engine=engine).shape == (45, 31, 3)
    stored = load(FILES[f"orientation 6 {format}"], engine=engine, exif_transpose=False)
    assert stored.shape == (31, 45, 3)


@engines
def test_broken_exif_does_not_lose_the_picture(load, engine):
    data = encode(PHOTO, "JPEG", exif=b"Exif\0\0not a TIFF header")
    assert np.array_equal(load(data, engine=engine), pillows(encode(PHOTO, "JPEG")))


@engines
@pytest.mark.parametrize("format", ["PNG", "TIFF", "PGM"])
def test_16_bit_grey_is_scaled_and_not_clipped(load, engine, format):
    levels = np.array([[0, 255, 256, 0x8000, 0xFFFF]], np.uint16)
    if format == "PGM":
        data = b"P5 5 1 65535\n" + levels.astype(">u2").tobytes()
    else:
        data = encode(Image.fromarray(levels), format)
    assert load(data, engine=engine).tolist() == [[[level] * 3 for level in (0, 0, 1, 128, 255)]]


@needs_shared
@engines
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_every_sample_format_has_pillows_pixels_or_is_an_error_that_names_it(engine):
    paths = sorted(path for path in (SHARED / "formats").rglob("*") if path.is_file())
    loaded = 0
    for path in paths:
        try:
            expected = pillows(path.read_bytes())
        except Exception:
            with pytest.raises(SampleError, match=path.name):
                list(SequentialLoader(ImageList([path], engine=engine)))
            continue
        with Image.open(path) as image:
            if image.mode.startswith("I"):
                expected = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
        assert np.array_equal(ImageList([path], engine=engine)[0][0], expected), path
        resized = ImageList([path], transform=T.Resize((19, 23), "bicubic"), engine=engine)[0][0]
        assert np.array_equal(resized, expected.resize((23, 19))), path
        loaded += 1
    assert loaded > 200


def claiming(format, width, height):
    if format == "PNG":
        data = png(4, 3, [0])
        return data[:8] + chunk(b"IHDR", struct.pack(">IIBB3x", width, height, 8, 2)) + data[33:]
    data = bytearray(encode(PHOTO, "JPEG"))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, height, width)
    return bytes(data)


@pytest.mark.parametrize("engine", ["auto", "pillow"])
@pytest.mark.slow
def test_what_is_too_large_is_refused_before_memory_is_taken(tmp_path, engine):
    for format in ("PNG", "JPEG"):
        (tmp_path / f"{format}.png").write_bytes(claiming(format, 14000, 13000))
    with open(tmp_path / "sparse.jpg", "wb") as file:
        file.truncate(2**30 + 1)
    out = run_script(
        f"""
        warnings.filterwarnings("ignore", "In epoch")
        for kind in SequentialLoader, DataLoader:
            dataset = ImageFolder(sys.argv[1], T.Resize(8), engine={engine!r}, classes=["."])
            assert not list(loader := kind(dataset, on_error="skip", max_errors=3))
            print(*loader.errors, sep="\\n")
        assert int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) < 300_000
        """,
        tmp_path,
    )
    assert out.count("MAX_IMAGE_PIXELS") == 4 and out.count("max_file_bytes") == 2


@engines
@pytest.mark.parametrize("kind", [SequentialLoader, DataLoader])
@pytest.mark.slow
def test_the_limits_and_pillows_settings_can_be_changed(load, monkeypatch, kind, engine):
    data = encode(PHOTO, "JPEG")
    with pytest.raises(SampleError, match="max_file_bytes"):
        load(data, kind, engine=engine, max_file_bytes=len(data) - 1)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert np.array_equal(load(data[:-99], kind, engine=engine), pillows(data[:-99]))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500)
    with pytest.raises(SampleError, match="MAX_IMAGE_PIXELS"):
        load(data, kind, engine=engine, max_file_bytes=len(data))


@pytest.mark.parametrize("context", [None, "spawn"])
@pytest.mark.slow
def test_a_users_pillow_plugin_is_used(tmp_path, context):
    (tmp_path / "one.dot").write_bytes(b"DOT\1\2\3")
    out = run_script(
        f"""
        from PIL import Image
        def open_dot(file, name):
            return Image.new("RGB", (1, 1), tuple(file.read()[3:]))
        Image.register_open("DOT", open_dot, lambda start: start.startswith(b"DOT"))
        Image.register_extension("DOT", ".dot")
        [(images, _)] = DataLoader(ImageFolder(sys.argv[1]), multiprocessing_context={context!r})
        print(images.ravel())
        """,
        tmp_path,
    )
    assert out == "[1 2 3]\n"


@engines
def test_the_remedy_for_a_large_colour_profile_works(load, monkeypatch, engine):
    data = encode(PHOTO, "PNG", icc_profile=bytes(2 << 20))
    with pytest.raises(SampleError, match=r"colour profile.*PngImagePlugin\.MAX_TEXT_CHUNK"):
        load(data, engine=engine)
    monkeypatch.setattr("PIL.PngImagePlugin.MAX_TEXT_CHUNK", 3 << 20)
    assert np.array_equal(load(data, engine=engine), PHOTO)


@engines
def test_the_remedy_for_a_missing_end_marker_works(load, monkeypatch, engine):
    data = FILES["progressive"]
    with pytest.raises(SampleError, match=r"end marker.*ImageFile\.LOAD_TRUNCATED_IMAGES"):
        load(data[:-2], engine=engine)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert np.array_equal(load(data[:-2], engine=engine), pillows(data))
