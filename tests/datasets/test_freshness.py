"""No cache and no persistent worker gives what a dataset or a file was before it changed."""

import io
import mmap
import os
import tarfile
import time

import numpy as np
import pytest
from PIL import Image
from support import Computed, Numbers, Threaded, encode, tar_with

from shmloader import DataLoader, ImageFolder, ImageList, SequentialLoader, decode_image
from shmloader import transforms as T

backends = pytest.mark.parametrize("backend", ["process", "thread"])
persistence = pytest.mark.parametrize("persistent", [False, True])


def flat(shade):
    return encode(Image.new("RGB", (8, 8), (shade,) * 3), "BMP")


def shades(loader):
    return [int(image.flat[0]) for images, _ in loader for image in images]


@pytest.fixture
def paths(tmp_path):
    paths = [tmp_path / f"{number}.bmp" for number in range(12)]
    for number, path in enumerate(paths):
        path.write_bytes(flat(number))
    return paths


class OwnRead(ImageList):
    def read(self, index):
        return super().read(index)


@persistence
@backends
@pytest.mark.parametrize("kind", [ImageList, OwnRead])
def test_a_cache_notices_one_file_with_its_old_size_and_time(paths, kind, backend, persistent):
    time.sleep(0.03)  # a file has no version until the clock has moved on
    options = {"cache": "10MB", "backend": backend, "persistent_workers": persistent}
    with DataLoader(kind(paths), 4, **options) as loader:
        assert shades(loader) == shades(loader) == list(range(12))
        assert loader.stats().cache_hits == 12
        before = paths[0].stat()
        paths[0].write_bytes(flat(99))
        os.utime(paths[0], ns=(before.st_atime_ns, before.st_mtime_ns))
        assert shades(loader) == [99, *range(1, 12)] and loader.stats().cache_hits == 11


class Relabelled:
    def __init__(self):
        self.shades = np.zeros(200, np.uint8)

    def __len__(self):
        return len(self.shades)

    def read(self, index):
        return encode(Image.new("L", (8, 8), int(self.shades[index])), "PNG")

    def decode(self, index, data):
        return decode_image(data), 0


@backends
def test_a_cache_notices_that_a_users_read_has_changed_for_one_sample(backend):
    with DataLoader(dataset := Relabelled(), 50, cache="10MB", backend=backend) as loader:
        list(loader)
        dataset.shades[77] = 1
        assert shades(loader) == dataset.shades.tolist() and loader.stats().cache_hits == 199


def test_a_cache_that_keeps_nothing_says_so_once():
    with Threaded(Numbers(8), 4, cache="10MB") as loader:
        list(loader)
        with pytest.warns(UserWarning, match="cache has kept nothing"):
            list(loader)
        list(loader)


@backends
def test_persistent_workers_see_a_shared_value_from_the_first_batch_on(backend):
    shared = mmap.mmap(-1, 1)
    dataset = Computed(32, lambda index: shared[0])
    with DataLoader(dataset, 8, persistent_workers=True, backend=backend) as loader:
        for epoch in range(3):
            shared[0] = epoch
            assert set(np.concatenate(list(loader))) == {epoch}
            time.sleep(0.1)


@backends
@pytest.mark.parametrize("cache", [None, "10MB"])
def test_persistent_workers_get_a_new_transform_from_the_first_batch_on(folder, backend, cache):
    dataset = ImageFolder(folder, T.Compose([T.Resize((8, 8))])).subset(range(12))

    def widths():
        return {images.shape[2] for images, _ in loader}

    with DataLoader(dataset, 4, persistent_workers=True, backend=backend, cache=cache) as loader:
        assert widths() == {8}
        dataset.transform = T.Compose([T.Resize((9, 9))])
        assert widths() == {9}
        for width in (10, 11):
            dataset.transform = lambda image, width=width: np.asarray(image.resize((width, 9)))
            assert widths() == {width}


class Records:
    """It seeks in a file that it opens at once, or on first use."""

    def __init__(self, path, is_lazy):
        self.path, self.file = path, None if is_lazy else open(path, "rb")  # noqa: SIM115

    def __len__(self):
        return 60

    def read(self, index):
        self.file = self.file or open(self.path, "rb")  # noqa: SIM115
        self.file.seek(8 * index)
        time.sleep(0.001)
        return self.file.read(8)

    def decode(self, index, data):
        return int.from_bytes(data, "little")


@backends
@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_read_that_seeks_in_an_open_file_gets_its_own_record(tmp_path, backend, is_lazy):
    np.arange(60, dtype="<i8").tofile(tmp_path / "records")
    dataset = Records(tmp_path / "records", is_lazy)
    values = np.concatenate(list(DataLoader(dataset, 20, n_readers=4, backend=backend)))
    if dataset.file:
        dataset.file.close()
    assert values.tolist() == list(range(60))


def test_so_does_a_getitem_in_threads_whose_library_seeks(tmp_path):
    class Slow(io.FileIO):
        def read(self, size=-1):
            time.sleep(0.001)
            return super().read(size)

    path = tar_with(tmp_path / "0.tar", [(str(n), b"%d" % n) for n in range(30)])
    with Slow(path) as file, tarfile.open(fileobj=file) as archive:
        members = archive.getmembers()
        dataset = Computed(30, lambda index: int(archive.extractfile(members[index]).read()))
        expected = np.concatenate(list(SequentialLoader(dataset, 10)))
        assert np.concatenate(list(Threaded(dataset, 10, n_decoders=4))).tolist() == [*expected]


def test_reads_that_share_no_position_still_run_at_once(tmp_path):
    class Positioned(Numbers):
        running, most = set(), 0

        def read(self, index):
            self.running.add(index)
            time.sleep(0.01)
            self.most = max(self.most, len(self.running))
            self.running.remove(index)
            return os.pread(self.file.fileno(), 1, 0)

    (tmp_path / "digit").write_text("1")
    with open(tmp_path / "digit", "rb") as (dataset := Positioned(40)).file:
        list(Threaded(dataset, 20, n_readers=4))
    assert dataset.most > 1
