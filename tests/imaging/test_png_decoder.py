"""The PNG decoder gives zlib's bytes and Pillow's pixels, and refuses what they refuse."""

import random
import struct
import zlib

import numpy as np
import pytest
from reference import chunk, needs_native, pillows
from support import photo

from shmloader.imaging import engines
from shmloader.imaging.png import Png
from tools.fuzz.inflate_cases import check_inflate

pytestmark = needs_native


@pytest.fixture(params=[0, 1], ids=["plain", "vector"], autouse=True)
def level(request, monkeypatch):
    monkeypatch.setattr(engines, "simd", request.param)


def file_of(stream, width, height, channels):
    header = struct.pack(">IIBB3x", width, height, 8, {1: 0, 3: 2, 4: 6}[channels])
    parts = [chunk(b"IDAT", stream[start : start + 8192]) for start in range(0, len(stream), 8192)]
    return b"".join([b"\x89PNG\r\n\x1a\n", chunk(b"IHDR", header), *parts, chunk(b"IEND")])


def filtered_rows(width, height, channels):
    """Rows with every filter. They repeat at almost the largest distance that a match can have."""
    rng, stride = np.random.default_rng(width), 1 + width * channels
    rows = rng.laplace(0, 3, (max(1, 32_500 // stride), stride)).astype(np.int8).view(np.uint8)
    rows[:, 0] = rng.integers(0, 5, len(rows))
    rows = np.resize(rows, (height, stride))
    rows[:, 1::7] = rng.integers(0, 9, rows[:, 1::7].shape)
    return rows


def test_random_streams_inflate_as_in_zlib():
    valid = [check_inflate(random.Random(f"{engines.simd} {seed}")) for seed in range(300)]
    assert 100 < sum(valid) < 270


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize(("width", "height"), [(3, 30_000), (190, 500), (12_000, 37)])
def test_rows_are_unfiltered_only_when_no_match_can_read_them(width, height, channels):
    compressor = zlib.compressobj(1, memLevel=3)  # small blocks
    stream = compressor.compress(filtered_rows(width, height, channels)) + compressor.flush()
    file = file_of(stream, width, height, channels)
    expected = np.asarray(pillows(file))
    for right, bottom in [(width, height), (width - 1, height // 2 + 1), (1, 1)]:
        ours = Png.recognise(file, False).decode((0, 0, right, bottom))
        assert np.array_equal(ours, expected[:bottom, :right])


@pytest.mark.parametrize("row", [0, 100, 299])
def test_an_unknown_filter_is_found_below_the_crop(row):
    rows = filtered_rows(100, 300, 3)
    rows[row, 0] = 5
    file = file_of(zlib.compress(rows, 1), 100, 300, 3)
    assert Png.recognise(file, False).decode((0, 0, 8, 8)) is None


def test_a_stream_is_refused_wherever_it_is_cut():
    row = b"\0" + photo(20, 10).tobytes()
    stream, shape = zlib.compress(row), (len(row) - 1, 1, 1, 1, 1, True, engines.simd)
    results = [engines.kernels.decode_png((stream[:n],), *shape) for n in range(len(stream) + 1)]
    assert results.pop().startswith(row) and not any(results)


@pytest.mark.parametrize(
    "shape", [(0, 1, 3, 1, 1), (4, 4, 5, 4, 4), (4, 4, 3, 5, 4), (4, 4, 3, 4, 5), (4, 4, 3, 4, 0)]
)
def test_the_kernel_refuses_a_region_that_is_not_in_the_image(shape):
    with pytest.raises(ValueError, match="no such region"):
        engines.kernels.decode_png((b"",), *shape, True, engines.simd)
