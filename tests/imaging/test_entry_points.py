"""Entry points let a JPEG's crop be decoded alone. They never change a pixel."""

import io
import random
import shutil

import numpy as np
import pytest
from PIL import Image
from reference import jpeg, needs_native
from support import augment, encode, epochs, frozen, noise, photo

from shmloader import DataLoader, ImageFolder, ImageList, SequentialLoader
from shmloader import transforms as T
from shmloader.cache.memory import MemoryCache
from shmloader.cache.pixels import RECORD_BYTES
from shmloader.imaging import engines
from shmloader.imaging.jpeg import EntryPoints, Jpeg

pytestmark = needs_native
FILE = encode(photo(200, 150), "JPEG", quality=90)
IMAGES, PIXEL_BYTES = 24, 3 * 200 * 150


def decoded(data, box, record=b""):
    """The pixels, and the new record. There is a new one if `record` was not used."""
    file, made = Jpeg.recognise(data, False), []
    file.entry_points = EntryPoints(record, made.append)
    return file.decode(box), made[0] if made else None


def pillows(data, box):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB").crop(box))


def any_box(rng, width, height):
    (left, right), (top, bottom) = (sorted(rng.sample(range(n + 1), 2)) for n in (width, height))
    return left, top, right, bottom


@pytest.mark.parametrize("simd", [0, 1])
@pytest.mark.parametrize("restarts", [0, 1, 7, 100])
@pytest.mark.parametrize("kind", ["4:4:4", "4:2:2", "4:2:0", "4:4:0", "4:1:1", "grey"])
def test_any_region_has_pillows_pixels(monkeypatch, kind, restarts, simd):
    monkeypatch.setattr(engines, "simd", simd)
    rng = random.Random(f"{kind} {restarts} {simd}")
    for make, quality in ((photo, 85), (noise, 100)):
        image = make(rng.randint(100, 400), rng.randint(100, 300))
        options = {"quality": quality, "optimize": make is photo, "restart_marker_blocks": restarts}
        data = jpeg(image, kind, **options)
        pixels, record = decoded(data, box := any_box(rng, *image.size))
        assert record and np.array_equal(pixels, pillows(data, box))
        assert decoded(data, (0, 0, *image.size))[1] == record
        for box in [(0, 0, *image.size), *(any_box(rng, *image.size) for _ in range(6))]:
            pixels, new = decoded(data, box, record)
            assert new is None and np.array_equal(pixels, pillows(data, box))


def test_a_large_files_record_is_as_small_as_promised():
    data = encode(photo(490, 160).resize((3920, 1280)), "JPEG", subsampling=0)
    _, record = decoded(data, (0, 0, 8, 8))
    pixels, new = decoded(data, box := (3000, 1000, 3100, 1100), record)
    assert new is None and np.array_equal(pixels, pillows(data, box))
    cache = MemoryCache(2 * 100, 1 << 20)
    for key in range(100):
        cache.put(key, [record])
    assert 0.95 * RECORD_BYTES < cache.used / 100 <= RECORD_BYTES
    cache.close()


def test_a_damaged_record_is_not_used():
    rng, box = random.Random(0), (90, 70, 150, 120)
    expected, record = decoded(FILE, box)
    damaged = [record[:-8], record[:5], record + bytes(8), bytes(len(record))]
    for at in [*range(24), *rng.sample(range(len(record)), 50), len(record) - 1]:
        damaged.append(record[:at] + bytes([record[at] ^ 1 << rng.randrange(8)]) + record[at + 1 :])
    for other in damaged:
        pixels, new = decoded(FILE, box, other)
        assert new == record and np.array_equal(pixels, expected)


def test_a_record_is_not_used_for_other_bytes():
    rng, box, remade = random.Random(0), (90, 70, 150, 120), 0
    _, record = decoded(FILE, box)
    for at in rng.sample(range(FILE.index(b"\xff\xda") + 14, len(FILE) // 3), 100):
        other = FILE[:at] + bytes([FILE[at] ^ 1 << rng.randrange(8)]) + FILE[at + 1 :]
        (pixels, new), (expected, own) = decoded(other, box, record), decoded(other, box)
        assert new == own and np.array_equal(pixels, expected)
        remade += new is not None
    assert remade > 20


def test_damage_outside_the_region_costs_only_the_record():
    data = encode(photo(200, 150), "JPEG", restart_marker_rows=1)
    if b"\xff\xd7" not in data:
        pytest.skip("this Pillow writes no restart markers")
    for marker in (b"\xff\xd0", b"\xff\xd7"):  # above the region, and below it
        at = data.index(marker) + 10
        damaged = data[:at] + b"\xff\0" * 8 + data[at:]  # no code is all ones
        pixels, record = decoded(damaged, box := (50, 70, 150, 90))
        assert record is None and np.array_equal(pixels, pillows(data, box))


def test_a_progressive_file_has_none():
    data = encode(photo(200, 150), "JPEG", progressive=True)
    pixels, record = decoded(data, box := (50, 70, 150, 90), decoded(FILE, box)[1])
    assert record is None and np.array_equal(pixels, pillows(data, box))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for number in range(IMAGES):
        photo(200, 150, number).save(root / f"{number}.jpg", subsampling=number % 3)
    return root


@pytest.fixture
def given(monkeypatch):
    """For each JPEG that is decoded in this process: whether it had a record, and in which call."""
    calls, decode, load_run = [], engines.jpeg.decode, engines.jpeg.load_run

    def one(data, box, out, simd, record, store):
        calls.append((bool(record), "one"))
        return decode(data, box, out, simd, record, store)

    def run(samples, *others):
        calls.extend((bool(sample[-1].record), "run") for sample in samples)
        return load_run(samples, *others)

    monkeypatch.setattr(engines.jpeg, "decode", one)
    monkeypatch.setattr(engines.jpeg, "load_run", run)
    return calls


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("with_pixels", [0, 10, IMAGES])
def test_pixels_get_the_room_that_entry_points_leave(photos, tmp_path, given, with_pixels, on_disk):
    dataset = ImageFolder(photos, augment())
    expected = epochs(SequentialLoader(dataset, 4, True), 3)
    budget = with_pixels * (PIXEL_BYTES + 1000) + (IMAGES - with_pixels) * 4096
    options = {"cache": budget, "cache_dir": tmp_path if on_disk else None, "n_decoders": 1}
    with DataLoader(dataset, 4, True, backend="thread", **options) as loader:
        for batches in expected:
            given.clear()
            assert [frozen(batch) for batch in loader] == batches
        stats = loader.stats()
    assert stats.cache_hits == with_pixels and 0 < stats.cache_bytes <= budget
    assert len(given) >= IMAGES - with_pixels and all(has_record for has_record, _ in given)
    assert on_disk or with_pixels == IMAGES or (True, "run") in given


def test_a_file_that_changes_gives_its_new_pixels(photos, tmp_path):
    root = shutil.copytree(photos, tmp_path / "copy")
    dataset = ImageFolder(root, augment())
    oracle = SequentialLoader(dataset, 4)
    with DataLoader(dataset, 4, cache=IMAGES * RECORD_BYTES, backend="thread") as loader:
        for seed in (100, 200):
            assert list(map(frozen, loader)) == list(map(frozen, oracle))
            for number, path in enumerate(root.iterdir()):
                photo(200, 150, seed + number).save(path, subsampling=int(path.stem) % 3)


def test_a_dataset_that_opens_its_own_files_gets_them(photos, given):
    class Own:
        def __len__(self):
            return IMAGES

        def __getitem__(self, index):
            return np.asarray(Image.open(photos / f"{index}.jpg").crop((90, 70, 150, 120)))

    expected = epochs(SequentialLoader(Own(), 4))[0]
    with DataLoader(
        Own(), 4, cache=IMAGES * RECORD_BYTES, backend="thread", n_decoders=1
    ) as loader:
        for _ in range(2):
            given.clear()
            assert list(map(frozen, loader)) == expected
        assert given == [(True, "one")] * IMAGES and loader.stats().cache_hits == 0


def test_small_images_keep_the_room_for_their_pixels(photos):
    dataset = ImageFolder(photos, T.Resize((40, 40)))
    with DataLoader(dataset, 4, cache=10 * 5000, backend="thread", n_decoders=1) as loader:
        for _ in range(2):
            list(loader)
        assert loader.stats().cache_hits == 10


@pytest.mark.parametrize("case", ["one rank of many", "progressive"])
def test_room_that_no_entry_points_need_goes_to_pixels(photos, tmp_path, case):
    files = sorted(photos.iterdir()) * 10
    options = {"rank": 0, "world_size": 10}
    if case == "progressive":
        photo(200, 150).save(file := tmp_path / "0.jpg", progressive=True)
        files, options = [file] * len(files), {}
    dataset = ImageList(files, transform=augment())
    options |= {"backend": "thread", "n_decoders": 1, "persistent_workers": True}
    with DataLoader(dataset, 4, cache=len(files) * RECORD_BYTES, **options) as loader:
        for _ in range(4):
            list(loader)
        assert loader.stats().cache_hits >= 9
