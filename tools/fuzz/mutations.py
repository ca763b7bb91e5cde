"""Makes small valid images, and damages them."""

from __future__ import annotations

import io
import random
import struct
import zlib

from PIL import Image


def _side(rng: random.Random) -> int:
    return rng.randint(1, rng.choice([8, 40, 90]))


def damaged_jpeg(rng: random.Random) -> bytes:
    mode, size = rng.choice(["RGB", "RGB", "RGB", "L"]), (_side(rng), _side(rng))
    if rng.random() < 0.6:  # large enough for our own Huffman stage
        size = rng.randint(48, 90), rng.randint(48, 90)
    image = Image.frombytes(mode, size, rng.randbytes(size[0] * size[1] * len(mode)))
    tags = Image.Exif()
    tags[0x0112] = rng.randint(1, 8)
    buffer = io.BytesIO()
    image.save(
        buffer,
        "JPEG",
        quality=rng.randint(5, 100),
        subsampling=rng.randint(0, 2),
        progressive=rng.random() < 0.15,
        optimize=rng.random() < 0.5,
        restart_marker_blocks=rng.choice([0, 0, 1, 5]),
        exif=tags.tobytes() if rng.random() < 0.3 else b"",
    )
    data = bytearray(buffer.getvalue())
    frame = max(data.find(b"\xff\xc0\x00"), data.find(b"\xff\xc2\x00"))
    if (choice := rng.random()) < 0.1:
        struct.pack_into(">HH", data, frame + 5, _side(rng), _side(rng))
    elif choice < 0.2:  # sampling factors
        data[frame + 11 + 3 * rng.randrange(len(mode))] = 16 * rng.randint(1, 4) + rng.randint(1, 4)
    elif choice < 0.35:  # what a Huffman code means
        table = data.index(b"\xff\xc4", data.index(b"\xff\xc4") + rng.randint(0, 1))
        data[table + 21 + rng.randrange(8)] = rng.randrange(rng.choice([16, 256]))
    elif choice < 0.5:  # a marker within the scan, or in place of a restart marker
        at = rng.randrange(data.rindex(b"\xff\xda"), len(data))
        if rng.random() < 0.5:
            at = data.index(0xFF, min(at, len(data) - 2))
        marker = rng.choice([rng.randrange(256), rng.randint(0xD0, 0xDD), 0xC0, 0xC4, 0xFF])
        data[at : at + rng.choice([0, 2])] = 0xFF, marker
    else:
        data = damage(data, rng)
    # Without the end marker a file goes straight to Pillow, and tests nothing of ours.
    if not data.endswith(b"\xff\xd9") and rng.random() < 0.9:
        data += b"\xff\xd9"
    trailers = [b"\xff", rng.randbytes(rng.randint(1, 40)), buffer.getvalue() + b"\0"]
    return bytes(data + rng.choice(trailers) if rng.random() < 0.25 else data)


def damaged_png(rng: random.Random) -> bytes:
    """Mostly damaged beneath the checksums, which would otherwise stop nearly every case."""
    width, height = _side(rng), _side(rng)
    if rng.random() < 0.05:  # so large that rows are unfiltered before the stream ends
        width, height = rng.randint(150, 300), rng.randint(100, 200)
    colour, channels = rng.choice([(0, 1), (2, 3), (2, 3), (3, 1), (6, 4)])
    filters = rng.choice([[4], [0, 1, 2, 3, 4]])
    lines = bytearray().join(
        bytes([rng.choice(filters)]) + rng.randbytes(width * channels) for _ in range(height)
    )
    header = bytearray(struct.pack(">IIBB3x", width, height, 8, colour))
    layer = rng.choice(["header", "lines", "lines", "lines", "stream", "file", "file", "chunks"])
    if layer == "header":
        header[rng.randrange(13)] = rng.choice([0, 1, 2, 4, 6, 16, 255, _side(rng)])
    stream = bytearray(zlib.compress(damage(lines, rng) if layer == "lines" else lines, 1))
    if layer == "stream":
        stream = damage(stream, rng)
    cut = rng.randint(0, len(stream))
    chunks: list[tuple[bytes, bytes | bytearray]] = [
        (b"IHDR", header),
        (b"IDAT", stream[:cut]),
        (b"IDAT", stream[cut:]),
        (b"IEND", b""),
    ]
    if colour == 3:
        chunks.insert(1, (b"PLTE", rng.randbytes(3 * rng.randint(1, 256))))
    if layer == "chunks":
        kind = rng.choice([b"IDAT", b"IHDR", b"PLTE", b"tRNS", b"tEXt", b"zTXt", b"fdAT", b"prIv"])
        chunks.insert(rng.randint(1, len(chunks)), (kind, rng.randbytes(rng.choice([0, 2, 6, 13]))))
    data = bytearray(b"\x89PNG\r\n\x1a\n")
    for kind, body in chunks:
        data += (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )
    return bytes(damage(data, rng) if layer == "file" else data)


def damage(data: bytearray, rng: random.Random) -> bytearray:
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, kind = rng.randrange(len(data)), rng.random()
        if kind < 0.35:
            data[at] ^= 1 << rng.randrange(8)
        elif kind < 0.7:
            data[at] = rng.choice([0, 1, 0x7F, 0x80, 0xFF, rng.randrange(256)])
        elif kind < 0.8:
            data[at:at] = rng.randbytes(rng.randint(1, 8))
        elif kind < 0.87:
            del data[at + 1 : at + rng.randint(2, 20)]
        else:
            del data[at + 1 :]
    return data
