"""The drop-in, `install` and `shmloader run` with a cache, on datasets that run as they are."""

import re

import pytest
from PIL import Image
from support import shmloader
from torch_support import Ours, assert_same, torch

from shmloader import OptionError
from shmloader.torch import install, uninstall

data = torch.utils.data
torchvision = pytest.importorskip("torchvision")
T = torchvision.transforms


def steps():
    return T.Compose([T.RandomResizedCrop(16), T.ToTensor()])


class Photos(data.Dataset):
    def __init__(self, folder):
        self.paths, self.transform = sorted(folder.glob("*/*")), steps()

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB")), index


class Stream(data.IterableDataset):
    def __init__(self, folder):
        self.photos = Photos(folder)

    def __iter__(self):
        return (self.photos[index] for index in range(len(self.photos)))


def stock(folder):
    return torchvision.datasets.ImageFolder(folder, steps())


def two_epochs(loader):
    torch.manual_seed(0)
    return [list(loader), list(loader)]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("options", [{}, dict(exact=True), dict(collate_fn=list)], ids=str)
@pytest.mark.parametrize("make", [Photos, Stream, stock])
def test_the_batches_are_the_same_and_the_second_epoch_is_all_hits(folder, make, options, workers):
    with Ours(make(folder), 5, num_workers=workers, cache="50MB", **options) as loader:
        cached = two_epochs(loader)
        assert loader.stats().cache_hits == loader.stats().images == 23
    assert_same(cached, two_epochs(Ours(make(folder), 5, num_workers=workers, **options)))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("make", [Photos, stock])
def test_a_new_loader_finds_all_in_cache_dir(folder, tmp_path, make, workers):
    expected = two_epochs(Ours(make(folder), 5, num_workers=workers))
    list(Ours(make(folder), 5, num_workers=1 - workers, cache_dir=tmp_path))
    list(loader := Ours(make(folder), 5, num_workers=workers, cache_dir=tmp_path))
    assert loader.stats().cache_hits == 23
    assert_same(two_epochs(loader), expected)


def test_a_useless_cache_dir_is_refused_but_only_warns_under_install(tmp_path):
    (file := tmp_path / "file").touch()
    with pytest.raises(OptionError, match="cache_dir"):
        Ours(range(2), cache_dir=file)
    install(cache="1TB", cache_dir=file)
    try:
        with pytest.warns(UserWarning, match="without cache= and cache_dir="):
            assert list(map(int, data.DataLoader(range(2)))) == [0, 1]
    finally:
        uninstall()


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--cache=lots", "--cache-dir=s3://bucket"])
def test_run_refuses_a_bad_cache_before_the_program_starts(flag):
    done = shmloader("run", flag, "-m", "this")
    assert done.returncode and not done.stdout and "must be" in done.stderr


_SCRIPT = """
import glob, sys, zlib, torch
from cv2 import imread as read

class Photos:
    paths = sorted(glob.glob(sys.argv[1] + "/*/*"))
    def __len__(self):
        return len(self.paths)
    def __getitem__(self, index):
        return zlib.crc32(read(self.paths[index])) + torch.randint(9, ()).item()

if __name__ == "__main__":
    torch.manual_seed(0)
    options = dict(num_workers=1, multiprocessing_context=sys.argv[2])
    loader = torch.utils.data.DataLoader(Photos(), 5, True, **options)
    print([[batch.tolist() for batch in loader] for _ in range(2)])
"""


@pytest.mark.slow
def test_run_keeps_the_cache_for_the_next_epoch_and_a_folder_for_the_next_run(folder, tmp_path):
    def run(start, *flags):
        done = shmloader("run", "--report", *flags, tmp_path / "train.py", folder, start)
        assert done.returncode == 0, done.stderr
        return done.stdout, re.findall(r"from the cache: (\d+) samples", done.stderr)

    pytest.importorskip("cv2")
    (tmp_path / "train.py").write_text(_SCRIPT)
    batches, _ = run("fork")
    assert run("spawn", "--cache", "50MB") == (batches, ["23"])
    assert run("fork", "--cache-dir", tmp_path / "cache") == (batches, ["23"])
    assert run("fork", "--cache-dir", tmp_path / "cache") == (batches, ["46"])
