"""Known steps done the obvious way with Pillow, and files that Pillow cannot write."""

import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support import encode, photo

from shmloader.imaging import engines
from shmloader.imaging.plan import SUPPORT

needs_native = pytest.mark.skipif(not engines.HAS_JPEG, reason="the native engine is not built")

FILTERS = list(SUPPORT)


def pillows(data):
    with Image.open(io.BytesIO(data)) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


def draw_operations(data, size, most=4):
    """Crops, flips and resizes in any order, as (method of PlannedImage, arguments)."""
    operations = []
    for kind in data.draw(st.lists(st.sampled_from(["crop", "resize", "flip"]), max_size=most)):
        if kind == "crop":
            width, height = (data.draw(st.integers(1, side)) for side in size)
            left = data.draw(st.integers(0, size[0] - width))
            top = data.draw(st.integers(0, size[1] - height))
            operations.append(("crop", (left, top, width, height)))
            size = width, height
        elif kind == "resize":
            size = tuple(data.draw(st.integers(1, 80) | st.just(side)) for side in size)
            operations.append(("resize", (*size, data.draw(st.sampled_from(FILTERS)))))
        else:
            operations.append(("flip", data.draw(st.booleans())))
    return operations


def on_image(image, operations):
    for kind, arguments in operations:
        if kind == "crop":
            left, top, width, height = arguments
            image = image.crop((left, top, left + width, top + height))
        elif kind == "resize":
            image = image.resize(arguments[:2], arguments[2])
        else:
            image = ImageOps.flip(image) if arguments else ImageOps.mirror(image)
    return np.asarray(image)


def on_picture(picture, operations):
    for kind, arguments in operations:
        method = getattr(picture, kind)
        picture = method(vertical=arguments) if kind == "flip" else method(*arguments)
    return picture


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def jpeg(image, sampling, **options):
    """Also 4:4:0 and 4:1:1, by relabelling a file whose MCUs hold as many blocks."""
    if sampling == "grey":
        return encode(image.convert("L"), "JPEG", **options)
    if sampling not in ("4:4:0", "4:1:1"):
        return encode(image, "JPEG", subsampling=sampling, **options)
    width, height = image.size
    if sampling == "4:4:0":
        written, size, factors = "4:2:2", (-(-width // 8) * 16, -(-height // 16) * 8), 0x12
    else:
        written, size, factors = "4:2:0", (-(-width // 32) * 16, -(-height // 8) * 16), 0x41
    options["progressive"] = False  # its scans go component by component
    data = bytearray(encode(image.resize(size), "JPEG", subsampling=written, **options))
    frame = data.index(b"\xff\xc0\x00\x11")
    struct.pack_into(">HHBBB", data, frame + 5, height, width, 3, 1, factors)
    return bytes(data)


def chunk(kind, body=b""):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png(width, channels, filters, seed=0, levels=256, before=b"", after=b""):
    """Random filtered bytes are a valid image, and reach every branch of every filter."""
    rng = np.random.default_rng(seed)
    rows = (rng.integers(0, levels, (len(filters), 1 + width * channels)) - levels // 2) % 256
    rows[:, 0] = filters
    stream = zlib.compress(rows.astype(np.uint8).tobytes())
    header = struct.pack(">IIBB3x", width, len(filters), 8, {1: 0, 3: 2, 4: 6}[channels])
    parts = [chunk(b"IDAT", stream[start : start + 500]) for start in range(0, len(stream), 500)]
    return b"".join(
        [b"\x89PNG\r\n\x1a\n", chunk(b"IHDR", header), before, *parts, after, chunk(b"IEND")]
    )


def files_with_metadata(root):
    """Fill a folder with files that carry metadata in each place where Pillow finds it."""
    image, tags = photo(40, 24), Image.Exif()
    tags[0x0112], tags[0x010F] = 6, "A camera maker"
    xmp = b'XML:com.adobe.xmp\0\0\0\0\0<x tiff:Orientation="8"/>'
    files = {
        "exif.jpg": encode(image, "JPEG", exif=tags, icc_profile=b"profile", comment=b"words"),
        "cmyk.jpg": encode(image.convert("CMYK"), "JPEG", exif=tags),
        "plain.jpg": encode(image, "JPEG", dpi=(300, 300)),
        "exif.png": encode(image, "PNG", exif=tags),
        "exif.webp": encode(image, "WEBP", exif=tags),
        "exif.tif": encode(image, "TIFF", exif=tags),
        "grey.png": encode(image.convert("L"), "PNG", transparency=9),
        "colour.png": encode(image, "PNG", transparency=(1, 2, 3)),
        "xmp.png": png(40, 3, [1] * 24, before=chunk(b"iTXt", xmp)),
        "dated.png": png(40, 3, [1] * 24, after=chunk(b"tEXt", b"date:create\0today")),
    }
    root.mkdir(exist_ok=True)
    for name, data in files.items():
        (root / name).write_bytes(data)
    return root


def describe(image):
    """All that a step can learn about a PIL image, as text."""
    facts = type(image), image.format, image.mode, image.size, image.readonly
    metadata = sorted(image.info.items()), dict(image.getexif())
    return repr([facts, metadata, zlib.crc32(image.tobytes())])
