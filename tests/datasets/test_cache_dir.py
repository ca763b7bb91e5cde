"""The cache in a folder, which loaders, ranks and runs share."""

import fcntl
import http.server
import os
import pickletools
import random
import shutil
import stat
import threading
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from PIL import Image, ImageFile, PngImagePlugin
from support import (
    augment,
    encode,
    epochs,
    frozen,
    noise,
    photo,
    run_script,
    shmloader,
    tar_of,
    with_shm,
    zip_of,
)

from shmloader import DataLoader, ImageFolder, ImageList, OptionError, SampleError, SequentialLoader
from shmloader import transforms as T
from shmloader.cache import disk, metadata
from shmloader.cache.disk import DiskCache
from shmloader.cache.memory import MemoryCache
from shmloader.cache.store import key_of
from tools.s3_server import serving


@pytest.fixture
def place(tmp_path):
    return tmp_path / "cache"


def files_in(place):
    return sorted(path for path in place.rglob("*") if path.is_file())


def hits(dataset, place, shuffle=True, **options):
    """Check one epoch of a new loader against SequentialLoader, and count its cache hits."""
    time.sleep(0.03)  # a file that has just changed has no identity yet
    options.setdefault("multiprocessing_context", None if "backend" in options else "fork")
    loader = DataLoader(dataset, 5, shuffle, cache_dir=place, **options)
    assert epochs(loader) == epochs(SequentialLoader(dataset, 5, shuffle))
    return loader.stats().cache_hits


@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.parametrize("pack", [None, zip_of, tar_of])
@pytest.mark.parametrize(
    "options", [{"backend": "thread"}, {"multiprocessing_context": "spawn", "sample_timeout": 60}]
)
@pytest.mark.slow
def test_a_later_loader_reads_and_decodes_nothing(folder, tmp_path, place, pack, shuffle, options):
    dataset = ImageFolder(pack(folder, tmp_path / "set") if pack else folder, augment())
    assert hits(dataset, place, shuffle) == 0
    assert hits(dataset, place, shuffle, **options) == 23
    epochs(loader := DataLoader(dataset, 5, shuffle, cache="1GB", cache_dir=place, **options))
    assert (loader.stats().bytes_read, loader.stats().native_share) == (0, None)


@pytest.mark.slow
def test_two_ranks_share_one_copy_and_a_new_run_finds_it(folder, place):
    program = """
        import multiprocessing
        def rank(number):
            dataset, options = ImageFolder(sys.argv[1], augment()), dict(rank=number, world_size=2)
            loader = DataLoader(dataset, 4, True, cache="1GB", cache_dir=sys.argv[2], **options)
            oracle = SequentialLoader(dataset, 4, True, **options)
            for epoch in range(2):
                assert epochs(loader) == epochs(oracle)
                with counts.get_lock():
                    counts[epoch] += loader.stats().cache_hits
                barrier.wait(60)
        context = multiprocessing.get_context("fork")
        barrier, counts = context.Barrier(2), context.Array("i", 2)
        ranks = [context.Process(target=rank, args=(number,)) for number in range(2)]
        [process.start() for process in ranks], [process.join() for process in ranks]
        print(*counts)
    """
    assert run_script(program, folder, place) == "0 23\n"
    assert len(list(disk.records(str(place)))) == 23
    assert run_script(program, folder, place) == "23 23\n"


def same_size_and_time(path, image):
    before = path.stat()
    with path.open("r+b") as file:
        file.write(encode(image, "BMP"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.slow
def test_a_changed_file_never_gives_old_pixels(tmp_path, place):
    for name in "ab":
        (tmp_path / name).mkdir()
        noise(9, 9, ord(name)).save(tmp_path / name / "1.bmp")
    (link := tmp_path / "current").symlink_to("a")
    dataset = ImageList([link / "1.bmp"])
    assert [hits(dataset, place), hits(dataset, place)] == [0, 1]
    same_size_and_time(link / "1.bmp", noise(9, 9, 1))
    assert hits(dataset, place) == 0
    link.unlink(), link.symlink_to("b")
    assert hits(dataset, place) == 0
    with DataLoader(dataset, cache_dir=place, backend="thread") as loader:
        for seed in range(2, 30):  # faster than the file system's clock
            same_size_and_time(link / "1.bmp", image := noise(9, 9, seed))
            assert np.array_equal(next(iter(loader))[0][0], image)
    (link / "1.bmp").unlink()
    with pytest.raises(SampleError, match="No such file"):
        epochs(DataLoader(dataset, cache_dir=place))


@pytest.mark.slow
def test_all_that_decides_the_pixels_is_in_the_key(tmp_path, place, monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6
    noise(20, 12, channels=4).save(path := tmp_path / "1.png", exif=exif)
    variants = [
        *({"transform": T.Resize(size, how)} for size in (5, (5, 5)) for how in ("bicubic", "box")),
        *({"mode": mode} for mode in ("RGB", "RGBA", "L")),
        *({"background": colour} for colour in ("red", "white")),
        {"exif_transpose": False},
        {"transform": lambda image: len(image.info)},
    ]
    for expected in (0, 1):
        assert {hits(ImageList([path], **options), place) for options in variants} == {expected}
    with pytest.raises(SampleError, match="max_file_bytes"):
        hits(ImageList([path], max_file_bytes=10), place)
    path.write_bytes(encode(photo(90, 90), "JPEG")[:-300])
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    hits(ImageList([path]), place)
    monkeypatch.undo()
    with pytest.raises(SampleError, match="truncated"):
        epochs(DataLoader(ImageList([path]), cache_dir=place))


@pytest.mark.slow
def test_a_read_of_ones_own_is_keyed_by_its_bytes(folder, place):
    class Shifted(ImageFolder):
        shift = 0

        def read(self, index):
            return super().read((index + self.shift) % len(self))

    dataset = Shifted(folder, augment())
    assert hits(dataset, place) == 0
    dataset.shift = 5
    assert hits(dataset, place) == 23


DAMAGE = {
    "flip": lambda data, other: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "cut": lambda data, other: data[: len(data) // 2],
    "empty": lambda data, other: b"",
    "zeros": lambda data, other: bytes(len(data)),
    "longer": lambda data, other: data + b"more",
    "another's": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.slow
def test_a_damaged_cache_is_rebuilt(folder, place, damage):
    hits(dataset := ImageFolder(folder, augment()), place)
    contents = {path: path.read_bytes() for path in files_in(place)}
    others = [*list(contents.values())[1:], b"?"]
    for (path, data), other in zip(contents.items(), others, strict=True):
        path.write_bytes(DAMAGE[damage](data, other))
    assert [hits(dataset, place), hits(dataset, place)] == [0, 23]


@pytest.mark.slow
def test_a_cache_of_another_version_is_rebuilt(folder, place, monkeypatch):
    hits(dataset := ImageFolder(folder, augment()), place)
    monkeypatch.setattr(disk, "VERSION", "next")
    assert [hits(dataset, place), hits(dataset, place)] == [0, 23]
    assert len(files_in(place)) == 24


@pytest.mark.slow
def test_it_may_be_removed_while_a_loader_runs(folder, place):
    dataset = ImageFolder(folder, augment())
    oracle = SequentialLoader(dataset, 2, True)
    with DataLoader(dataset, 2, True, cache_dir=place, persistent_workers=True) as loader:
        for _ in range(3):
            for ours, expected in zip(loader, oracle, strict=True):
                assert frozen(ours) == frozen(expected)
                shutil.rmtree(place, ignore_errors=True)


@pytest.mark.slow
def test_the_budget_holds_and_only_unused_records_make_room(folder, tmp_path, place):
    def run(root):
        with DataLoader(
            ImageFolder(root, augment()), 5, True, cache=200_000, cache_dir=place, backend="thread"
        ) as loader:
            for _ in range(4):
                list(loader)
                assert sum(path.stat().st_size for path in files_in(place)) <= 200_000
                yield loader.stats().cache_hits

    other = shutil.copytree(folder, tmp_path / "other")
    first = list(run(folder))
    assert first[0] == 0 and 5 < first[1] == first[2] == first[3] < 23
    second = list(run(other))
    # Records take 12 or 16 kB, so the first run may have left room for a small one.
    assert second[0] == 0 and second[1] <= 1 and 5 < second[2] == second[3]


@pytest.mark.slow
def test_a_full_disk_costs_one_warning(folder):
    out = run_script(
        """
        warnings.showwarning = lambda message, *_: print(message)
        dataset = ImageFolder(sys.argv[1], augment())
        loader = DataLoader(dataset, 5, cache="1GB", cache_dir="/dev/shm/cache")
        assert epochs(loader, 2) == epochs(SequentialLoader(dataset, 5), 2)
        assert 0 < loader.stats().cache_hits < 23
        """,
        folder,
        prefix=with_shm("size=160k"),
    )
    assert out.count("The cache in /dev/shm/cache takes no more for now") == 1


def test_a_stopped_process_that_holds_the_lock_stops_only_the_writes(place, monkeypatch):
    monkeypatch.setattr(disk, "_LOCK_SECONDS", 0.01)
    (cache := DiskCache(str(place))).put(1, [b"one"])
    with next(place.rglob("usage")).open() as file, pytest.warns(UserWarning, match="its lock"):
        fcntl.flock(file, fcntl.LOCK_EX)
        cache.put(2, [b"two"])
    assert (cache.get(1), cache.get(2)) == (b"one", None)


@pytest.mark.slow
def test_its_files_are_private_and_hold_no_pickle(tmp_path, place):
    photo(9, 9).save(path := tmp_path / "1.jpg", comment=b"hello", dpi=(72, 72))
    dataset = ImageList([path], transform=lambda image: repr(image.info))
    before = os.umask(0)
    try:
        assert [hits(dataset, place), hits(dataset, place)] == [0, 1]
    finally:
        os.umask(before)
    assert {stat.S_IMODE(p.stat().st_mode) for p in [place, *place.rglob("*")]} == {0o600, 0o700}
    data = max((path.read_bytes() for path in files_in(place)), key=len)
    assert b'"comment"' in data
    with pytest.raises(ValueError):
        list(pickletools.genops(data[data.index(b'["dict"') :]))


def test_metadata_comes_back_with_its_types(tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("note", "été", "fr", "clé")
    photo(9, 9).save(tmp_path / "1.png", pnginfo=text, dpi=(72, 72), icc_profile=b"\0\xff")
    photo(9, 9).save(tmp_path / "1.tif", dpi=(72, 72))
    for path in tmp_path.iterdir():
        with Image.open(path) as image:
            info = image.info | {1: [None, {2: ["list"]}]}
        copy = metadata.loads(metadata.dumps(info))
        assert repr(copy) == repr(info)
        assert list(map(type, copy.values())) == list(map(type, info.values()))


def test_a_folder_that_cannot_be_used_is_refused(folder, tmp_path, place):
    (file := tmp_path / "file").touch()
    place.mkdir()
    os.symlink(tmp_path, disk.own_folder(str(place)))
    for given in (file, file / "below", place, "s3://bucket/cache", "", 5):
        with pytest.raises(OptionError, match="cache_dir"):
            DataLoader(ImageFolder(folder), cache_dir=given)
    assert file.exists()


@pytest.mark.slow
def test_the_command_shows_it_and_clears_nothing_else(folder, place):
    hits(ImageFolder(folder, augment()), place)
    (place / "notes.txt").touch()
    assert "holds 23 records in 0.4 MB" in shmloader("cache", place).stdout
    assert "Removed 23 records" in shmloader("cache", place, "--clear").stdout
    assert files_in(place) == [place / "notes.txt"]
    assert "holds no records" in shmloader("cache", place).stdout
    assert shmloader("cache", place / "missing").returncode == 2


@pytest.mark.parametrize("kind", ["memory", "disk"])
def test_either_cache_acts_as_a_dict_with_a_budget(kind, place):
    rng, kept = random.Random(0), {}
    cache = MemoryCache(7, 400_000) if kind == "memory" else DiskCache(str(place), 400_000)
    for _ in range(400):
        key, data = key_of(str(rng.randrange(150))), rng.randbytes(rng.choice([0, 1, 900, 9000]))
        if cache.has_room(len(data)):
            kept.setdefault(key, data)
        cache.put(key, [data[:5], memoryview(data)[5:]])
        assert cache.get(key) == kept.get(key) and (key in cache) == (key in kept)
    assert 390_000 < cache.used <= 400_000 and all(cache.get(k) == kept[k] for k in kept)
    if kind == "memory":
        cache.close()


@contextmanager
def web_server(root, validator):
    """Yields its URL, and a list that gets the length of each reply."""
    sent = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            part = data = (path := root / self.path[1:]).read_bytes()
            self.send_response(206 if self.headers["Range"] else 200)
            if self.headers["Range"]:
                first, last = map(int, self.headers["Range"][6:].split("-"))
                self.send_header("Content-Range", f"bytes {first}-{last}/{len(data)}")
                part = data[first : last + 1]
            values = {"ETag": hash(data), "Last-Modified": self.date_time_string(path.stat()[8])}
            if validator:
                self.send_header(validator, values[validator])
            self.send_header("Content-Length", str(len(part)))
            self.end_headers()
            sent.append(len(part))
            with suppress(ConnectionError):
                self.wfile.write(part)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = False
        (thread := threading.Thread(target=server.serve_forever, args=(0.01,))).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", sent
        finally:
            server.shutdown()
            thread.join()


@pytest.mark.parametrize("validator", ["ETag", "Last-Modified", None])
@pytest.mark.slow
def test_a_remote_file_is_fetched_once_unless_it_may_have_changed(tmp_path, place, validator):
    def load(size):
        sent.clear()
        dataset = ImageList([f"{url}/1.bmp"], transform=T.Resize(size))
        found = epochs(DataLoader(dataset, cache_dir=place, backend="thread"))
        assert found == epochs(SequentialLoader(ImageList([path], transform=T.Resize(size))))
        return max(sent) > 1

    noise(9, 9).save(path := tmp_path / "1.bmp")
    os.utime(path, (1e9, 1e9))
    with web_server(tmp_path, validator) as (url, sent):
        assert [load(4), load(4), load(5)] == [True, not validator, not validator]
        for seed in (1, 2):  # within one second
            noise(9, 9, seed).save(path)
            assert load(4)


@pytest.mark.parametrize("shuffle", [True, "blocks"])
@pytest.mark.slow
def test_remote_files_get_the_room_before_their_pixels(folder, tmp_path, place, shuffle):
    size = zip_of(folder, tmp_path / "set.zip").stat().st_size
    with web_server(tmp_path, "ETag") as (url, sent):
        dataset = ImageFolder(f"{url}/set.zip", T.Compose([T.Resize(120), augment()]))
        options = {"cache": size + 23 * 4096, "cache_dir": place, "backend": "thread"}
        expected = epochs(SequentialLoader(dataset, 5, shuffle))
        for is_fetched in (True, False):
            sent.clear()
            assert epochs(DataLoader(dataset, 5, shuffle, **options)) == expected
            assert (max(sent) > 1) == is_fetched


@pytest.mark.slow
def test_an_object_in_s3_is_downloaded_once(folder, place):
    with serving(folder) as server:
        dataset = ImageFolder(server.url, augment(), storage_options=server.storage_options)
        first = epochs(DataLoader(dataset, 5, cache_dir=place))
        before = server.replies()
        assert epochs(loader := DataLoader(dataset, 5, cache_dir=place)) == first
        assert server.replies() == before and loader.stats().cache_hits == 23
