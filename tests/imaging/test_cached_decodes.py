"""A dataset's own decoding gives the same from the cache as without it."""

import io
import os
import pickle
import random
import sys
import threading
import types
from contextlib import closing

import numpy as np
import pytest
from lazy_support import opened, outcome
from PIL import Image, ImageFile, PngImagePlugin, features
from support import Computed, encode, epochs, frozen, noise, photo

from shmloader import DataLoader, SequentialLoader, decode_image
from shmloader.cache.memory import MemoryCache
from shmloader.cache.pixels import PixelCache
from shmloader.diagnostics import decodes
from shmloader.hooks import registry
from shmloader.imaging import context, engines

SIZE = 70, 50


class Worker:
    """Calls functions as a worker calls a dataset."""

    def __init__(self, cache):
        self.cache, self._pixels = cache, PixelCache(cache)
        self._hooks = registry.Hooks(cache=self._pixels)

    def __call__(self, function, *arguments):
        with self._hooks.installed():
            try:
                return self._hooks.call(function, *arguments)
            finally:
                self.was_hit = bool(self._pixels.take_hits(1))

    def check(self, function, *arguments):
        """Compare two calls with a plain one, and return whether the second was a hit."""
        expected = outcome(function, *arguments)
        assert [outcome(self, function, *arguments) for _ in range(2)] == [expected] * 2
        return self.was_hit


@pytest.fixture
def worker():
    with closing(MemoryCache(64, 200 << 20)) as cache:
        yield Worker(cache)


@pytest.fixture
def cv2():
    return pytest.importorskip("cv2")


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


def text_after_pixels():
    data, chunk = encode(photo(*SIZE).convert("LA"), "PNG"), io.BytesIO()
    PngImagePlugin.putchunk(chunk, b"tEXt", b"note\0late")
    return data[:-12] + chunk.getvalue() + data[-12:]


def sixteen_bits():
    return Image.fromarray(np.random.default_rng(0).integers(0, 1 << 16, SIZE, np.uint16))


def make_files():
    image, other = photo(*SIZE), noise(*SIZE)
    files = {f"JPEG {m}": encode(image.convert(m), "JPEG") for m in ("RGB", "L", "CMYK")}
    files |= {f"PNG {m}": encode(image.convert(m), "PNG") for m in ("RGB", "RGBA", "L", "P", "1")}
    files |= {
        "JPEG turned": encode(image, "JPEG", exif=turned()),
        "JPEG progressive": encode(image, "JPEG", progressive=True),
        "MPO": encode(image, "MPO", save_all=True, append_images=[other]),
        "PNG of 4 bits": encode(image.quantize(9), "PNG", bits=4, transparency=2),
        "PNG of 16 bits": encode(sixteen_bits(), "PNG"),
        "PNG with late text": text_after_pixels(),
        "WebP": encode(image, "WEBP", exif=turned()),
        "WebP RGBA": encode(noise(*SIZE, channels=4), "WEBP", lossless=True),
    }
    if "avif" in features.modules and features.check("avif"):
        files["AVIF"] = encode(image, "AVIF", speed=10)
    return files


FILES = make_files()


def described(image):
    image.load()
    seen = image.tobytes(), image.getpalette(), image.convert("RGBA").tobytes()
    return type(image), image.mode, image.size, image.info, image.tile, image.readonly, seen


def load(data):
    return described(opened(data))


@pytest.mark.parametrize("has_engine", [True, False])
@pytest.mark.parametrize("name", FILES)
def test_pillow_gives_the_same_image_and_decodes_it_once(worker, name, has_engine, monkeypatch):
    monkeypatch.setattr(engines, "HAS_KERNELS", has_engine and engines.HAS_KERNELS)
    with context.using("native" if engines.HAS_KERNELS else "pillow"):
        assert worker.check(load, FILES[name])
        decodes.take()
        worker(load, FILES[name])
    assert decodes.take() == (0, 0, [])


@pytest.mark.parametrize("name", FILES)
def test_decode_image_gains_too(worker, name):
    assert worker.check(lambda: frozen(decode_image(FILES[name])))


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_closed_when_pillow_closes_it(worker, name, tmp_path):
    def is_closed():
        with Image.open(path) as image:
            file = image.fp
            image.load()
            return file.closed, image.fp is None

    (path := tmp_path / "image").write_bytes(FILES[name])
    assert worker.check(is_closed)


@pytest.mark.parametrize("name", FILES)
def test_an_edit_does_not_reach_the_cache(worker, name):
    def edit():
        before = described(image := opened(FILES[name]))
        image.paste(0, (0, 0, 30, 30))
        return before, described(image)

    assert worker.check(edit) and worker.check(load, FILES[name])


@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_damaged_files_give_what_they_give_without_it(worker, name, truncated, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", truncated)
    draw = random.Random(name)
    for _ in range(12):
        data = bytearray(FILES[name])
        at = draw.randrange(len(data) // 3, len(data))
        data[at : draw.choice([at + 1, len(data)])] = draw.randbytes(1)
        worker.check(load, bytes(data))


def test_a_cut_file_fails_again_once_pillow_is_strict(worker, monkeypatch):
    cut = FILES["JPEG RGB"][:-100]
    assert not worker.check(load, cut) and not worker.cache.used
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert worker.check(load, cut)
    monkeypatch.undo()
    assert not worker.check(load, cut)


def test_each_draft_has_its_own_pixels(worker):
    def draft(mode, size):
        (image := opened(FILES["JPEG RGB"])).draft(mode, size)
        return described(image)

    assert worker.check(load, FILES["JPEG RGB"])
    assert all(worker.check(draft, m, s) for m in ("RGB", "L", "YCbCr") for s in (SIZE, (17, 12)))


@pytest.mark.parametrize("format", ["MPO", "PNG", "WEBP", "GIF", "TIFF"])
def test_every_frame_has_its_own_pixels(worker, format):
    def frames():
        image = opened(data)
        return [(image.seek(number), image.tobytes()) for number in (0, 2, 1, 0)]

    others = [noise(*SIZE, seed) for seed in (1, 2)]
    data = encode(photo(*SIZE), format, save_all=True, append_images=others)
    worker.check(frames)


@pytest.mark.parametrize("name", ["JPEG RGB", "PNG RGB"])
def test_an_image_outlives_the_cache(worker, name):
    worker(load, FILES[name])
    image = worker(lambda: opened(FILES[name]).convert("RGB"))
    worker.cache.close()
    assert worker.was_hit and image.tobytes() == opened(FILES[name]).tobytes()


@pytest.mark.skipif(not engines.HAS_JPEG, reason="needs the native engine")
def test_with_a_full_cache_only_the_crop_is_decoded(monkeypatch):
    boxes, decode = [], engines.jpeg.decode
    monkeypatch.setattr(engines.jpeg, "decode", lambda *a: boxes.append(a[1]) or decode(*a))
    with closing(MemoryCache(1, 4096)) as cache:
        Worker(cache)(lambda: opened(FILES["JPEG RGB"]).crop((8, 8, 24, 24)).tobytes())
    assert boxes == [(8, 8, 24, 24)]


@pytest.mark.parametrize("name", ["JPEG turned", "PNG RGBA", "PNG of 16 bits", "PNG P", "WebP"])
def test_opencv_gives_the_same_array_for_each_flag(worker, cv2, name, tmp_path):
    def check(call):
        def scribble():
            seen = frozen(pixels := call()), pixels.flags.owndata, pixels.strides
            pixels[...] = 0
            return seen

        return worker.check(scribble)

    (path := tmp_path / "image").write_bytes(FILES[name])
    data = np.frombuffer(FILES[name], np.uint8)
    assert check(lambda: cv2.imread(str(path)))
    for flags in (-1, 0, 1, 2, 6, cv2.IMREAD_REDUCED_COLOR_2, 1 | cv2.IMREAD_IGNORE_ORIENTATION):
        assert check(lambda flags=flags: cv2.imread(filename=path, flags=flags))
        assert check(lambda flags=flags: cv2.imdecode(data, flags))


def test_opencv_answers_bad_input_itself(worker, cv2, tmp_path):
    (bad := tmp_path / "bad.jpg").write_bytes(b"no image")
    for arguments in [(bad,), (tmp_path / "missing",), (tmp_path,), (3,), (), (bad, "grey")]:
        assert not worker.check(lambda given=arguments: cv2.imread(*given))
    for data in (np.zeros(9, np.uint8), np.zeros(0, np.uint8), FILES["JPEG RGB"], None):
        assert not worker.check(lambda given=data: cv2.imdecode(given, 1))
    assert not worker.cache.used


def test_imread_still_fills_dst(worker, cv2, tmp_path):
    def into():
        cv2.imread(path, dst := np.zeros((50, 70, 3), np.uint8), 1)
        return frozen(dst)

    (path := tmp_path / "image").write_bytes(FILES["JPEG RGB"])
    worker(lambda: cv2.imread(path))
    assert not worker.check(into)


def test_a_changed_file_never_gives_old_pixels(worker, cv2, tmp_path):
    for seed in range(2):
        (path := tmp_path / "image.bmp").write_bytes(encode(noise(*SIZE, seed), "BMP"))
        os.utime(path, (1, 1))
        assert worker.check(lambda path=path: frozen(cv2.imread(str(path))))


def test_an_early_import_of_imdecode_is_hooked_and_then_restored(worker, cv2, monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", mine := types.ModuleType("mine"))
    mine.imdecode = original = cv2.imdecode
    assert worker.check(lambda: frozen(mine.imdecode(np.frombuffer(FILES["WebP"], "B"), 1)))
    assert mine.imdecode is cv2.imdecode is original
    assert pickle.loads(worker(lambda: pickle.dumps(cv2.imdecode))) is original


def test_another_thread_does_not_use_the_cache(worker):
    def in_thread():
        thread = threading.Thread(target=lambda: list(map(load, FILES.values())))
        thread.start()
        thread.join()

    worker(in_thread)
    assert not worker.cache.used


def pair(index):
    image, mask = encode(photo(40, 30, index), "JPEG"), encode(noise(40, 30, index), "PNG")
    return np.asarray(opened(image).crop((4, 4, 20, 20))), np.asarray(opened(mask))


@pytest.mark.parametrize("backend", ["process", "thread"])
def test_a_sample_with_two_images_is_one_hit(backend):
    loader = DataLoader(Computed(10, pair), 4, True, cache="20MB", backend=backend)
    assert epochs(loader, 2) == epochs(SequentialLoader(Computed(10, pair), 4, True), 2)
    assert (loader.stats().cache_hits, loader.stats().native_share) == (10, None)


class Split:
    def __len__(self):
        return 6

    def read(self, index):
        return encode(photo(40, 30, index), "JPEG")

    def decode(self, index, data):
        return decode_image(data)


@pytest.mark.parametrize("dataset", [Computed(6, pair), Split()])
def test_a_later_loader_finds_the_decodes_in_cache_dir(dataset, tmp_path):
    for hits in (0, 6):
        loader = DataLoader(dataset, 4, cache_dir=tmp_path)
        assert epochs(loader) == epochs(SequentialLoader(dataset, 4))
        assert loader.stats().cache_hits == hits
