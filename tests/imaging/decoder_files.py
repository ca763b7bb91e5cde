"""Seeded files for comparing a hooked decoder with its library, and the comparison itself."""

import io
import os
import random
import struct
import zlib
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from lazy_support import lazily, outcome
from PIL import Image

from shmloader.cache.memory import MemoryCache
from shmloader.cache.pixels import PixelCache
from shmloader.diagnostics import decodes
from shmloader.hooks import decoders, registry
from shmloader.imaging import engines

CASES = int(os.environ.get("DECODER_CASES", 400))  # raise it for a long run
FORMATS = Path("/work/shared/data/formats")

needs_engine = pytest.mark.skipif(not engines.HAS_JPEG, reason="needs the native engine")

XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
PRIMARIES = struct.pack(">8I", 31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000)
ANCILLARY = [
    (b"gAMA", struct.pack(">I", 45455)),
    (b"gAMA", struct.pack(">I", 45454)),
    (b"gAMA", struct.pack(">I", 100000)),
    (b"sRGB", b"\0"),
    (b"cHRM", PRIMARIES),
    (b"pHYs", bytes(9)),
    (b"sBIT", b"\5"),
    (b"sBIT", b"\5\6\5"),
    (b"tRNS", b"\0\7"),
    (b"tRNS", b"\0\7" * 3),
    (b"bKGD", b"\0\xff"),
    (b"bKGD", b"\0\xff" * 3),
    (b"tIME", b"\7\xe0\1\2\3\4\5"),
    (b"tEXt", b"Software\0paint"),
    (b"tEXt", b"Title\0"),
    (b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP),
    (b"iCCP", b"bad\0\0" + zlib.compress(b"profile")),
    (b"PLTE", bytes(6)),
    (b"prVt", b"private"),
    (b"IDAT", b""),
    (b"IDAT", b"more"),
]


def picture(rng, mode):
    longest = rng.choice([4, 40, 130, 130])
    width, height = rng.randint(1, longest), rng.randint(1, longest)
    levels = np.frombuffer(rng.randbytes(width * height * 4), np.uint8).reshape(height, width, 4)
    return Image.fromarray(levels >> rng.choice([0, 0, 3])).convert(mode)


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def exif(rng):
    order, start = rng.choice([("<", b"II*\0"), (">", b"MM\0*")])
    kind = rng.choice([3, 3, 3, 4])
    return start + struct.pack(f"{order}IHHHIHHI", 8, 1, 0x112, kind, 1, rng.randrange(10), 0, 0)


def flipped(rng, data):
    at = rng.randrange(len(data))
    return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]


def jpeg(rng):
    options = {"quality": rng.choice([30, 90, 100]), "subsampling": rng.randrange(3)}
    options |= rng.choice([{}, {}, {}, {"progressive": True}, {"restart_marker_blocks": 3}])
    data = saved(picture(rng, rng.choice(["RGB"] * 6 + ["L", "L", "CMYK"])), "JPEG", **options)
    for _ in range(rng.choice([0, 0, 1, 2])):
        xmp = b"http://ns.adobe.com/xap/1.0/\0" + XMP
        body = rng.choice([b"Exif\0\0" + exif(rng), flipped(rng, b"Exif\0\0" + exif(rng)), xmp])
        data = data[:2] + b"\xff\xe1" + struct.pack(">H", len(body) + 2) + body + data[2:]
    if rng.random() < 0.1:
        data = data[:-2] + bytes(rng.randint(1, 12)) + data[-2:]
    return data


def png(rng):
    mode = rng.choice(["RGB", "RGB", "RGB", "L", "L", "RGBA", "RGBA", "P", "LA"])
    data, chunks, at = saved(picture(rng, mode), "PNG", compress_level=rng.randrange(3)), [], 8
    while at < len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        body, at = data[at + 8 : at + 8 + length], at + length + 12
        cut = rng.choice([0, 1, length - 2]) if kind == b"IDAT" else 0
        chunks += [(kind, body[:cut]), (kind, body[cut:])] if cut else [(kind, body)]
    for _ in range(rng.choice([0, 0, 1, 1, 2, 4])):
        place = rng.choice([1, 1, 1, 2, len(chunks) - 1])
        chunks.insert(place, rng.choice([*ANCILLARY, (b"eXIf", exif(rng)), (b"eXIf", exif(rng))]))
    place = rng.randrange(1, len(chunks))
    if rng.random() < 0.2 and chunks[place][1]:  # damage that the CRC does not show
        chunks[place] = chunks[place][0], flipped(rng, chunks[place][1])
    return data[:8] + b"".join(
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        for kind, body in chunks
    )


def random_files():
    """Yield a generator for choosing flags, and a file. A third of the files are damaged."""
    for seed in range(CASES):
        rng = random.Random(seed)
        data = rng.choice([jpeg, png])(rng)
        cut = data[: rng.choice([rng.randrange(1, len(data)), len(data) - rng.randint(1, 13)])]
        yield rng, rng.choice([*[data] * 5, data + b"tail", cut, *[flipped(rng, data)] * 2])


def real_files():
    if not FORMATS.is_dir():
        pytest.skip(f"needs {FORMATS}")
    for path in sorted(FORMATS.glob("*/*")):
        yield random.Random(path.name), path.read_bytes()


def agrees(call, capfd):
    """Compare a hooked call with the plain one, and return whether it was decoded natively.

    That includes what libjpeg and libpng print.
    """

    def seen(*arguments):
        result, printed = outcome(*arguments), capfd.readouterr().err
        return result, [line.split("]", 1)[-1] for line in printed.splitlines()]  # no time stamp

    expected = seen(call)
    decodes.take()
    with mock.patch.object(decoders, "_tiny_files", decoders._TinyFiles()):
        assert seen(lazily, call) == expected
    return decodes.take().native > 0


def is_cached(call):
    """Compare two calls through a cache with the plain one. Returns whether the second is a hit."""
    with closing(MemoryCache(8, 50 << 20)) as store:
        hooks = registry.Hooks(cache=(cache := PixelCache(store)))
        expected = outcome(call)
        with hooks.installed():
            for _ in range(2):
                cache.take_hits(1)
                assert outcome(hooks.call, call) == expected
        return bool(cache.take_hits(1))
