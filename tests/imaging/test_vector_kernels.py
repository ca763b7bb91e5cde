"""The vector kernels give Pillow's pixels at every width near the size of a vector.

The cases use little Python, because `make test-arm` runs them under emulation.
"""

import ctypes
import mmap
import random

import numpy as np
import pytest
from PIL import Image
from reference import FILTERS, needs_native, pillows, png
from support import MEAN, STD

from shmloader import decode_image
from shmloader.imaging import engines, pillow
from shmloader.imaging.plan import Axis, Form, Plan
from shmloader.imaging.planned import PlannedImage
from shmloader.imaging.sources import PixelSource

pytestmark = needs_native

WIDTHS = range(1, 42)


@pytest.fixture(scope="module")
def guarded():
    """Copies an array to just after or just before a page that no kernel may touch."""
    room, page = 1 << 18, mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    protect = ctypes.CDLL(None).mprotect
    for start in (0, page + room):
        assert protect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(page), 0) == 0

    def copy(array, at_end):
        start = page + (room - array.nbytes if at_end else 0)
        result = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        result[...] = array
        return result

    return copy


def random_pixels(rng, *shape):
    """Half of the images are black and white, which makes the sharper filters overshoot."""
    pixels = np.frombuffer(rng.randbytes(int(np.prod(shape))), np.uint8).reshape(shape)
    return pixels if rng.random() < 0.5 else pixels // 128 * 255


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("resample", FILTERS, ids=lambda resample: resample.name)
def test_a_resize_to_every_width_reads_only_its_source(guarded, resample, channels):
    rng = random.Random(resample)
    for width in WIDTHS:
        for scale in (rng.uniform(0.2, 1), rng.uniform(1, 3), rng.choice([1, 2, 4, 9.5])):
            size = max(1, round(width * scale)), rng.randint(1, 30)
            pixels = random_pixels(rng, *size[::-1], channels)
            height, mirror = rng.randint(1, 9), rng.random() < 0.3
            plan = Plan.whole(*size).resized(width, height, resample)
            plan = plan.flipped(vertical=False) if mirror else plan
            image = Image.fromarray(pixels[..., 0] if channels == 1 else pixels)
            expected = np.atleast_3d(np.asarray(image.resize((width, height), resample)))
            ours = PlannedImage(PixelSource.of(guarded(pixels, rng.random() < 0.7)), plan).pixels()
            assert np.array_equal(ours, expected[:, ::-1] if mirror else expected), plan


@pytest.mark.parametrize("form", list(Form), ids=lambda form: form.name)
def test_each_form_at_every_width_touches_only_its_arrays(guarded, form):
    mean, std = (np.float32(values)[:, None, None] for values in (MEAN, STD))
    for width in [*WIDTHS, 256]:
        pixels = (np.arange(2 * width * 3) * 7).astype(np.uint8).reshape(2, width, 3)
        expected = pixels if form == Form.HWC else pixels.transpose(2, 0, 1)
        if form == Form.FLOAT:
            expected = (expected.astype(np.float32) / np.float32(255) - mean) / std
        plan = Axis.whole(width), Axis.whole(2), 0, False
        for source_is_last in (False, True):
            source = guarded(pixels, source_is_last)
            out = guarded(np.zeros_like(expected), not source_is_last)
            engines.kernels.render(source, 0, 0, *plan, out, form, MEAN, STD, engines.simd)
            assert np.array_equal(out, expected), width


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("filters", [[4], range(5), [0] * 20 + [3]], ids=["Paeth", "all", "few"])
def test_a_png_of_every_width(monkeypatch, channels, filters):
    monkeypatch.setattr(pillow, "decode", lambda *_, **__: pytest.fail("Pillow was used"))
    rng = random.Random(channels)
    for width in WIDTHS:
        rows = rng.choices(filters, k=rng.randint(1, 70))
        file = png(width, channels, rows, width, rng.choice([3, 8, 256]))  # few levels make ties
        expected = np.asarray(pillows(file))
        assert np.array_equal(decode_image(file), expected), width
