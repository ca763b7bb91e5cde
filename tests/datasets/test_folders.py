"""ImageFolder and ImageList: which files, in which order, with which labels."""

import copy
import itertools
import os
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import descriptors, encode, frozen, photo

from shmloader import (
    DataLoader,
    DatasetError,
    ImageFolder,
    ImageList,
    OptionError,
    SampleError,
    SequentialLoader,
)
from shmloader import transforms as T
from shmloader.batch.formats import RowFormat
from shmloader.datasets.source import source_for
from shmloader.pipeline.backends import pickling
from shmloader.pipeline.job import Job


def make(root, *names):
    for name in names:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.mkdir() if name.endswith("/") else path.write_bytes(encode(photo(4, 3), "PNG"))
    return root


def listing(dataset):
    return [(os.path.relpath(path, dataset.root), label) for path, label in dataset.samples]


def test_labels_are_ranks_of_first_level_folders_empty_ones_included(tmp_path):
    dataset = ImageFolder(make(tmp_path, "c/z.png", "c/deep/a.png", "a/2.png", "a/10.png", "b/"))
    assert dataset.classes == ["a", "b", "c"]
    assert dataset.class_to_idx == {"a": 0, "b": 1, "c": 2}
    assert listing(dataset) == [
        ("a/10.png", 0),
        ("a/2.png", 0),
        ("c/z.png", 2),
        ("c/deep/a.png", 2),
    ]
    assert dataset.targets == [0, 0, 2, 2] and np.bincount(dataset.targets).tolist() == [2, 0, 2]
    assert dataset.samples[-1] == dataset.samples[2:][1]


def test_a_sample_is_an_rgb_array_and_an_int(folder):
    dataset = ImageFolder(folder)
    image, label = dataset[-1]
    with Image.open(dataset.samples[-1][0]) as expected:
        assert image.dtype == np.uint8 and np.array_equal(image, expected)
    assert type(label) is int and label == 2
    assert len(list(dataset)) == len(dataset) == 23


def test_classes_fixes_the_mapping(tmp_path):
    make(tmp_path, "cat/1.png", "eel/1.png")
    assert ImageFolder(tmp_path, classes=["eel", "dog", "cat"]).targets == [2, 0]
    with pytest.raises(DatasetError, match="'eel', which is not in classes="):
        ImageFolder(tmp_path, classes=["cat"])
    for bad in ("cat", ["cat", "cat", "eel"], {"cat", "eel"}):
        with pytest.raises(OptionError, match="classes"):
            ImageFolder(tmp_path, classes=bad)


def test_images_in_the_root_form_a_last_class(tmp_path):
    assert ImageFolder(make(tmp_path, "1.png")).classes == ["."]
    with pytest.warns(UserWarning, match="last class"):
        assert listing(ImageFolder(make(tmp_path, "a/1.png"))) == [("a/1.png", 0), ("1.png", 1)]


def test_a_missing_or_imageless_folder_is_explained(tmp_path):
    with pytest.raises(DatasetError, match="nowhere does not exist"):
        ImageFolder(tmp_path / "nowhere")
    with pytest.raises(DatasetError, match=r"No images in .* no visible files"):
        ImageFolder(tmp_path)
    with pytest.raises(DatasetError, match=r"found: 2 \.dcm, 1 \.txt"):
        ImageFolder(make(tmp_path, "a/1.dcm", "a/2.DCM", "notes.txt"))
    with pytest.raises(DatasetError, match="not a folder"):
        ImageFolder(tmp_path / "notes.txt")


def test_a_relative_root_outlives_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(make(tmp_path, "data/a/1.png"))
    dataset = ImageFolder("data")
    monkeypatch.chdir("/")
    assert next(iter(DataLoader(dataset)))[0].shape == (1, 3, 4, 3)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (None, np.array([0, 0])),
        (np.array([7, 3], np.uint8), np.array([7, 3])),
        ([0.5, 1], np.array([0.5, 1])),
        (np.eye(2, dtype=np.float32), np.eye(2, dtype=np.float32)),
        (["cat", "dog"], ["cat", "dog"]),
    ],
)
@pytest.mark.slow
def test_an_imagelist_takes_any_labels(tmp_path, labels, expected):
    paths = make(tmp_path, "1.png", "2.png").glob("*.png")
    [(_, found)] = DataLoader(ImageList(paths, labels), 2, multiprocessing_context="fork")
    assert np.array_equal(found, expected)
    assert getattr(found, "dtype", None) == getattr(expected, "dtype", None)


def test_an_imagelist_refuses_muddled_arguments():
    with pytest.raises(OptionError, match="2 labels, not 1"):
        ImageList(["a", "b"], [1])
    with pytest.raises(OptionError, match="ImageFolder"):
        ImageList("folder")
    with pytest.raises(OptionError, match="transform="):
        ImageList(["a"], lambda image: image)
    with pytest.raises(OptionError, match="Compose"):
        ImageList(["a"], transform=[print])
    with pytest.raises(OptionError, match="engine"):
        ImageList(["a"], engine="opencv")


def test_the_index_is_compact():
    dataset = ImageList(f"data/{number:08}.jpg" for number in range(10_000))
    assert len(pickle.dumps(dataset)) < 10_000 * (17 + 8 + 8) + 1000


@pytest.mark.parametrize("wrap", [str, str.encode, lambda text: [text, "other"]])
def test_one_long_label_does_not_widen_the_others(wrap):
    labels = [wrap("cat")] * 1999 + [wrap("x" * 20_000)]
    tracemalloc.start()
    try:
        dataset = ImageList(["a.png"] * 2000, labels)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2000 * 20_000 // 10 and np.array_equal(dataset.targets[-1], labels[-1])


@pytest.mark.parametrize("labels", [[["a"], ["b", "c"]], ["a", ["b"]], [[1], [2, 3]]])
def test_labels_of_different_shapes_are_refused(labels):
    with pytest.raises(OptionError, match="one shape"):
        ImageList(["a", "b"], labels)


def test_odd_names_load(tmp_path):
    names = ["a/UPPER.JPG", "a/really a png.JPEG", "a/été 日本.png", "a/new\nline.png"]
    names += [os.fsdecode(b"caf\xe9/\xff.png"), "x.png/inside.png"]
    dataset = ImageFolder(make(tmp_path, *names))
    assert sorted(name for name, _ in listing(dataset)) == sorted(names)
    assert next(iter(DataLoader(dataset, 9)))[0].shape == (6, 3, 4, 3)


def test_an_error_about_an_undecodable_name_can_be_printed(tmp_path):
    path = tmp_path / os.fsdecode(b"\xff\x1b[2J.png")
    path.touch()
    with pytest.raises(SampleError) as caught:
        list(DataLoader(ImageFolder(tmp_path), multiprocessing_context="fork"))
    assert caught.value.path == str(path) and str(caught.value).isprintable()


def test_clutter_is_passed_over(tmp_path):
    clutter = [".git/1.png", "__MACOSX/a/1.png", "a/._1.png", "a/.cache/1.png", "a/__MACOSX/1.png"]
    dataset = ImageFolder(make(tmp_path, "a/1.png", "a/Thumbs.db", "LICENSE.txt", *clutter))
    assert (dataset.classes, listing(dataset)) == (["a"], [("a/1.png", 0)])


def test_photos_that_need_a_plugin_are_not_dropped_in_silence(tmp_path):
    with pytest.warns(UserWarning, match=r"left out: 2 \.heic"):
        assert len(ImageFolder(make(tmp_path, "a/1.jpg", "a/2.HEIC", "a/3.heic"))) == 1


def test_links_are_followed_but_not_in_circles(tmp_path):
    root = make(tmp_path, "train/a/1.png", "elsewhere/2.png") / "train"
    links = {
        "b": "../elsewhere",
        "c": "../elsewhere",
        "a/3.png": "1.png",
        "a/here": ".",
        "a/up": "..",
        "a/far": "../..",
        "a/self": "self",
        "a/nowhere": "missing",
        "root": ".",
        "../elsewhere/back": "../train",
    }
    for name, target in links.items():
        (root / name).symlink_to(target)
    with pytest.warns(UserWarning, match="2 links"):
        dataset = ImageFolder(root)
    assert dataset.classes == ["a", "b", "c"]
    assert listing(dataset) == [("a/1.png", 0), ("b/2.png", 1)]


@pytest.mark.parametrize("in_a_circle", [True, False])
@pytest.mark.slow
def test_links_that_give_millions_of_paths_give_each_image_once(tmp_path, in_a_circle):
    names = [f"f{number}" for number in range(25)]
    make(tmp_path, *(f"{name}/1.png" for name in names))
    for one, other in itertools.permutations(names, 2):
        if in_a_circle or one < other:
            (tmp_path / one / other).symlink_to(tmp_path / other)
    with pytest.warns(UserWarning, match="the same files twice"):
        assert ImageFolder(tmp_path).targets == list(range(25))


def test_a_broken_link_to_an_image_is_reported_rather_than_dropped(tmp_path):
    (tmp_path / "gone.jpg").symlink_to("missing")
    with pytest.raises(SampleError, match=r"gone\.jpg.*No such file"):
        list(SequentialLoader(ImageFolder(tmp_path)))


@pytest.mark.parametrize("root", ["~/data", "~/data/", Path("~/data"), b"~/data"], ids=repr)
def test_a_root_may_start_with_a_tilde(tmp_path, monkeypatch, root):
    monkeypatch.setenv("HOME", str(make(tmp_path, "data/a/1.png")))
    assert ImageFolder(root).samples == [(str(tmp_path / "data/a/1.png"), 0)]


@pytest.mark.slow
def test_a_large_index_is_mapped_by_fresh_workers_and_not_sent(folder):
    before = descriptors()
    paths = [path for path, _ in ImageFolder(folder).samples] * 8000
    dataset = ImageList(paths, range(len(paths)), T.Resize((4, 4)))
    job = Job.of(source_for(dataset), RowFormat(1), DataLoader(dataset)._options, None, None)
    assert len(pickling.dump_job(job).pickled) < 10_000
    ours, expected = (next(iter(kind(dataset, 9, True))) for kind in (DataLoader, SequentialLoader))
    assert frozen(ours) == frozen(expected)
    clone = copy.deepcopy(pickle.loads(pickle.dumps(dataset, 5)))
    del dataset, job, ours
    assert descriptors() == before
    assert clone.samples[-1] == (paths[-1], len(paths) - 1)


def test_a_class_folder_that_is_a_broken_link_is_mentioned(tmp_path):
    (make(tmp_path, "b/1.png") / "a").symlink_to("unmounted")
    with pytest.warns(UserWarning, match="link to nothing"):
        ImageFolder(tmp_path)
