"""No image of a shard vanishes, whatever its key, and whatever has happened to the file."""

import io
import os
import random
import tarfile

import pytest
from support import PNG, labels, shmloader, tar_with

from shmloader import DatasetError, ImageFolder, ImageShards, SequentialLoader

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def shard(path, keys, first=0):
    pairs = ((f"{key}.png", PNG, f"{key}.cls", b"%d" % n) for n, key in enumerate(keys, first))
    return tar_with(path, [member for pair in pairs for member in (pair[:2], pair[2:])])


def test_a_key_with_a_dot_is_reported(tmp_path):
    path = shard(tmp_path / "0.tar", ["a", "a.1", "b"])
    with pytest.raises(DatasetError, match=r"a\.1\.png has a label of its own.*first dot"):
        len(ImageShards(path))
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"such as a\.1\.png are not loaded"):
            len(ImageShards(path, label=None, cache_dir=tmp_path))
    assert len(ImageShards(path, image="png")) == 2


def test_keys_may_lead_through_folders_with_a_dot(tmp_path):
    keys = ["/home/a/.cache/0", "own/1", "own/.ipynb_checkpoints/1-checkpoint"]
    assert list(ImageShards(shard(tmp_path / "0.tar", keys)).targets) == [0, 1]


def test_two_colons_join_patterns_and_one_pattern_should_be_one_series(tmp_path):
    for number, name in enumerate(["train-0", "train-1", "val-0"]):
        shard(tmp_path / f"{name}.tar", "a", number)
    joined = ImageShards(f"{tmp_path}/val-0.tar::{tmp_path}/train-{{0..1}}.tar")
    assert list(joined.targets) == [2, 0, 1]
    with pytest.warns(UserWarning, match=r'different splits: ".*/train-\*\.tar", ".*/val-0\.tar"'):
        ImageShards(f"{tmp_path}/*.tar")


@pytest.mark.parametrize("seed", range(20))
def test_the_samples_are_webdatasets_or_the_error_names_the_cause(tmp_path, seed):
    webdataset, rng = pytest.importorskip("webdataset"), random.Random(seed)
    folders = ["", "a/", "/data/v1.0/", "/home/a/.cache/", "./", "é b/"]
    keys = [rng.choice(folders) + str(n) + rng.choices(["", ".1"], [15, 1])[0] for n in range(12)]
    with webdataset.ShardWriter(f"{tmp_path}/%03d.tar", rng.randint(3, 12), verbose=0) as writer:
        for number, key in enumerate(keys):
            writer.write({"__key__": key, "png": PNG, "cls": number})
    if any(key.endswith(".1") for key in keys):
        with pytest.raises(DatasetError, match="first dot"):
            len(ImageShards(f"{tmp_path}/*.tar"))
        return
    files = [{"url": "", "stream": io.BytesIO(p.read_bytes())} for p in sorted(tmp_path.iterdir())]
    members = webdataset.tariterators.tar_file_expander(files)
    theirs = [int(sample["cls"]) for sample in webdataset.tariterators.group_by_keys(members)]
    assert list(ImageShards(f"{tmp_path}/*.tar").targets) == theirs == list(range(12))


DAMAGE = {
    "cut off": lambda data: data[:8192],
    "are zero-filled": lambda data: data[:8192].ljust(len(data), b"\0"),
    "zero-filled": lambda data: bytes(len(data)),
    "Git LFS": lambda data: LFS,
    "empty": lambda data: b"",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_shard_is_named_and_the_others_can_load(tmp_path, damage):
    first, _ = shard(tmp_path / "0.tar", range(50)), shard(tmp_path / "1.tar", "ab", 50)
    first.write_bytes(DAMAGE[damage](first.read_bytes()))
    for kind, given in ((ImageShards, f"{tmp_path}/*.tar"), (ImageFolder, first)):
        with pytest.raises(DatasetError, match=rf"0\.tar.*{damage}"):
            len(kind(given))
    with pytest.warns(UserWarning, match="left out"):
        loader = SequentialLoader(ImageShards(f"{tmp_path}/*.tar"), on_error="skip")
        assert labels(loader) == [50, 51]
    assert [error.path for error in loader.errors] == [str(first)]
    with pytest.raises(DatasetError, match=damage):
        list(SequentialLoader(ImageShards(first), on_error="skip"))


@pytest.mark.parametrize("record", [512, tarfile.RECORDSIZE, 1 << 16, 1 << 20])
def test_the_padding_of_a_large_record_is_no_damage(tmp_path, record):
    size = (path := shard(tmp_path / "0.tar", "abc")).stat().st_size
    os.truncate(path, size + -size % record)
    assert len(ImageShards(path)) == 3


@pytest.mark.slow
def test_check_goes_on_after_a_damaged_shard(tmp_path):
    (tmp_path / "0.tar").write_bytes(LFS)
    os.truncate(shard(tmp_path / "1.tar", range(50)), 8192)
    shard(tmp_path / "2.tar", "ab")
    out = (result := shmloader("check", tmp_path)).stdout
    assert result.returncode == 1 and "git lfs pull" in out and "2 good, 0 bad. 2 damaged" in out
