"""check, preview and pack on WebDataset shards."""

import io
import json
import zipfile

import numpy as np
import pytest
from PIL import Image
from support import PNG, encode, photo, shmloader, tar_of, tar_with

from shmloader import ImageFolder, ImageList, ImageShards
from shmloader.cli.packing import CLASSES, gather_dataset, sample_key
from shmloader.cli.sources import open_dataset
from shmloader.storage.pack_writer import PackWriter


def image(number):
    return encode(photo(20, 20, number), "PNG")


def write(root, mode="w", suffix="tar"):
    """Two shards with the same keys. The first sample has no caption, and one key comes twice."""
    root.mkdir(exist_ok=True)
    for shard in range(2):
        members = []
        for number, key in enumerate("abcda", 5 * shard):
            members += [(f"{key}.cls", b"%d" % number), (f"{key}.png", image(number))]
            members += [(f"{key}.txt", b"n%d" % number)] * (number > 0)
        tar_with(root / f"{shard:05}.{suffix}", members, mode)
    return root


def contents(path):
    """Each class and caption, after a check that it belongs to its image."""
    dataset = ImageShards(path)
    assert all(dataset.read(i).startswith(image(n)) for i, n in enumerate(dataset.targets))
    return sorted(ImageShards(path, label=("cls", "txt")).targets)


@pytest.mark.parametrize("source", ["", "*.tar", "{00000..00001}.tar"])
def test_shards_are_recognised(tmp_path, source):
    dataset = open_dataset(str(write(tmp_path) / source))
    assert isinstance(dataset, ImageShards) and dataset.targets[9] == (9, "n9")


def test_class_folders_with_captions_are_not_shards(tmp_path):
    names = [f"{name}/1.{extension}" for name in ("cat", "dog") for extension in ("png", "txt")]
    tar_with(tmp_path / "a.tar", [(name, PNG) for name in names])
    assert open_dataset(str(tmp_path / "a.tar")).classes == ["cat", "dog"]
    assert isinstance(open_dataset(str(tmp_path / "a.tar"), labels=["txt"]), ImageShards)


@pytest.mark.slow
def test_check_covers_the_labels(tmp_path):
    done = shmloader("check", write(tmp_path))
    assert done.returncode == 1 and "no .txt member" in done.stdout and "9 good" in done.stdout
    assert shmloader("check", tmp_path, "--label-key", "cls").returncode == 0


@pytest.mark.slow
def test_preview_shows_the_chosen_label(tmp_path):
    def sheet(label):
        out, source = tmp_path / f"{label}.png", write(tmp_path / "set") / "00001.tar"
        done = shmloader("preview", source, "--image-size", 32, "--label-key", label, "-o", out)
        assert "Wrote 5 samples" in done.stdout, done.stderr
        return np.asarray(Image.open(io.BytesIO(out.read_bytes())))

    numbers, texts = sheet("cls"), sheet("txt")
    assert np.array_equal(numbers[:36], texts[:36]) and not np.array_equal(numbers, texts)


@pytest.mark.parametrize(("mode", "source"), [("w", ""), ("w:gz", "*.tar")])
@pytest.mark.slow
def test_a_pack_keeps_each_image_with_all_its_labels(tmp_path, mode, source):
    (write(tmp_path / "set", mode) / "00000.csv").touch()
    done = shmloader("pack", tmp_path / "set" / source, out := tmp_path / "a.zip")
    assert "label=('cls', 'txt')" in done.stdout and ("00000.csv" in done.stderr) == (not source)
    assert contents(out) == [(n, f"n{n}" if n else None) for n in range(10)]
    with zipfile.ZipFile(out) as archive:
        keys = list(map(sample_key, archive.namelist()))
    assert keys == sorted(keys, key=keys.index) != sorted(keys)


@pytest.mark.slow
def test_labels_stay_with_their_images_in_an_archive_of_shards(tmp_path):
    (root := tmp_path / "set").mkdir()
    tar_with(root / "00000.tar", [("a.png", image(0)), ("a.cls", b"0")])
    tar_with(root / "00001.tar", [("a.jpg", image(1)), ("a.cls", b"1"), ("a.txt", b"n1")])
    shmloader("pack", tar_of(root, tmp_path / "all.tar"), tmp_path / "a.zip")
    assert contents(tmp_path / "a.zip") == [(0, None), (1, "n1")]


@pytest.mark.slow
def test_archives_that_are_classes_keep_their_names(tmp_path):
    for name in ("cat", "dog"):
        tar_with(tmp_path / f"{name}.tar", [("1.png", PNG), ("1.txt", b"a pet")])
    shmloader("pack", tmp_path / "{cat,dog}.tar", tmp_path / "a.zip")
    assert ImageFolder(tmp_path / "a.zip").classes == ["cat", "dog"]


@pytest.mark.parametrize("labels", [[3, 4], ["a", "bb"], [0.5, 1.5], np.eye(2), [{"a": 1}, {}]])
def test_any_image_dataset_can_be_packed(folder, tmp_path, labels, monkeypatch):
    monkeypatch.setattr("tqdm.tqdm.monitor_interval", 0)  # its thread would stay
    dataset = ImageList(sorted(folder.glob("*/*"))[:2], labels)
    dataset.classes = ["zebra", "ant"]
    with PackWriter(tmp_path, sample_key) as writer, open(tmp_path / "a.zip", "wb") as out:
        with pytest.warns(UserWarning, match="class names"):
            [label] = gather_dataset(dataset, writer)
        writer.write(out, (), b"", int)
    packed = ImageShards(tmp_path / "a.zip", label=label)
    order = np.argsort([path for path, _ in packed.samples])
    np.testing.assert_equal([packed[i] for i in order], [dataset[0], dataset[1]])
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert json.loads(archive.read(CLASSES)) == dataset.classes
