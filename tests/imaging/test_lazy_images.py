"""What lazy images postpone, share and hold, and when the hooks act."""

import gc
import io
import threading
import weakref

import numpy as np
import PIL
import pytest
from lazy_support import is_lazy, lazily, opened, outcome, plainly
from PIL import Image, ImageFile, JpegImagePlugin
from support import encode, photo

from shmloader.hooks import registry
from shmloader.hooks.pending import Pending
from shmloader.imaging import engines, native

pytestmark = pytest.mark.skipif(not engines.HAS_JPEG, reason="needs the native engine")

PHOTO = photo(160, 120)
JPEG, PNG = encode(PHOTO, "JPEG"), encode(PHOTO, "PNG")
formats = pytest.mark.parametrize("data", [JPEG, PNG], ids=["JPEG", "PNG"])


@pytest.fixture
def decoded(monkeypatch):
    """The boxes that the JPEG decoder is asked for."""
    boxes, decode = [], engines.jpeg.decode

    def noting(data, box, *others):
        boxes.append(box)
        return decode(data, box, *others)

    monkeypatch.setattr(engines.jpeg, "decode", noting)
    return boxes


def test_an_image_that_follows_one_with_many_crops_is_decoded_once(decoded):
    def load():
        for image in (opened(JPEG), opened(JPEG)):
            for left in (0, 50, 100):
                image.crop((left, 0, left + 9, 9)).tobytes()

    lazily(load)
    assert decoded == [(0, 0, 9, 9), (0, 0, 160, 120), (0, 0, 160, 120)]


def test_only_the_needed_part_of_a_jpeg_is_decoded(decoded):
    def load():
        return opened(JPEG).convert("RGB").crop((10, 20, 50, 40)).transpose(0).tobytes()

    assert lazily(load) == load() and decoded == [(10, 20, 50, 40)]


def test_ten_crops_decode_twice(decoded):
    def crops():
        image = opened(JPEG).convert("RGB")
        return [image.crop((9 * n, 9 * n, 9 * n + 30, 9 * n + 30)).tobytes() for n in range(10)]

    assert lazily(crops) == crops() and len(decoded) == 2


def test_a_file_that_is_opened_for_its_size_is_not_read():
    file = io.BytesIO(JPEG)
    assert lazily(lambda: Image.open(file).size) == PHOTO.size and file.tell() < 1000


@formats
def test_the_file_may_change_once_the_image_is_loaded(data):
    def load():
        image = Image.open(file := io.BytesIO(data))
        image.load()
        file.getbuffer()[:] = bytes(len(data))
        file.close()
        return is_lazy(image), image.tobytes()

    assert lazily(load) == (True, opened(data).tobytes())


@formats
def test_loading_closes_a_file_that_pillow_opened(data, tmp_path):
    def load():
        file = (image := Image.open(tmp_path / "image")).fp
        return is_lazy(image.convert("RGB")), file.closed

    (tmp_path / "image").write_bytes(data)
    assert lazily(load) == (True, True)


@formats
def test_a_damaged_file_raises_at_load(data):
    def load():
        with pytest.raises(OSError, match="truncated"):
            opened(data[:-300]).convert("RGB")

    lazily(load)


@pytest.mark.parametrize("mode", ["RGB", "L", "P"])
@pytest.mark.parametrize("size", [(160, 120), (3, 3000)])
def test_an_image_from_an_array_is_resized_natively(mode, size):
    image = Image.fromarray(np.asarray(photo(*size))).convert(mode)

    def resize():
        result = image.resize((90, 80))
        return is_lazy(result), result.getpalette(), result.tobytes()

    was_lazy, *ours = lazily(resize)
    assert tuple(ours) == resize()[1:]
    assert was_lazy or size[1] > 1000  # Pillow 12.2 makes two calls for a very tall image


def thumbnail_and_source(data):
    part = opened(data).resize((8, 8))
    return part, weakref.ref(Pending.of(part).planned.source)


@formats
def test_a_part_that_outlives_its_sample_frees_its_source(data):
    gc.disable()  # a cycle would hold the source for long
    try:
        part, source = lazily(thumbnail_and_source, data)
        assert source() is None
    finally:
        gc.enable()
    assert part == opened(data).resize((8, 8))


def test_a_sample_that_makes_many_parts_holds_few_sources():
    def held():
        kept = [thumbnail_and_source(PNG) for _ in range(100)]
        return sum(source() is not None for _, source in kept)

    assert lazily(held) <= 16


def test_other_threads_get_plain_images():
    results = []

    def load():
        results.append(is_lazy(opened(JPEG).convert("RGB")))

    def both():
        load()
        ready.set()
        thread.join()

    ready = threading.Event()
    (thread := threading.Thread(target=lambda: ready.wait() and load())).start()
    lazily(both)
    assert results == [True, False]


def test_a_users_subclass_has_a_real_core():
    class Mine(JpegImagePlugin.JpegImageFile):
        def load_end(self):
            self.im.putpixel((0, 0), (1, 2, 3))

    def load():
        image = Mine(io.BytesIO(JPEG)).crop((0, 0, 9, 9))
        return is_lazy(image), image.getpixel((0, 0))

    assert lazily(load) == (False, (1, 2, 3))


def test_a_users_decoder_is_used(monkeypatch):
    class Grey(ImageFile.PyDecoder):
        def decode(self, buffer):
            self.set_as_raw(b"\7" * 3 * 160 * 120)
            return -1, 0

    monkeypatch.setitem(Image.DECODERS, "jpeg", Grey)
    assert lazily(lambda: opened(JPEG).convert("RGB").getpixel((5, 5))) == (7, 7, 7)


@formats
@pytest.mark.parametrize("limit", [100, 15_000])
def test_the_limit_on_pixels_gives_the_same_errors_and_warnings(monkeypatch, data, limit):
    def load():
        return opened(data).crop((0, 0, 159, 119)).tobytes()

    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    ours, theirs = (outcome(way, load) for way in (lazily, plainly))
    assert ours == theirs and "DecompressionBomb" in str(ours)


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (native, "PILLOW", (14, 0), "not made for Pillow"),
        (PIL, "__version__", "10.0.0.post1", "not made for Pillow 10.0.0.post1"),
        (Image.Image, "resize", lambda *_: None, "Image.resize has been replaced"),
        (JpegImagePlugin.JpegImageFile, "load_read", lambda self, n: self.fp.read(n), "load_read"),
    ],
)
def test_the_hooks_stay_off_in_a_pillow_that_they_do_not_fit(
    monkeypatch, owner, name, value, reason
):
    monkeypatch.setattr(owner, name, value)
    assert not lazily(lambda: is_lazy(opened(JPEG).convert("RGB")))
    assert reason in registry.explain()[0]
