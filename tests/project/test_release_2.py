"""What users stored with release 2 still opens.

Release 2 wrote the files in tests/stored/release-2/: never write them again. Each image in a
table, a shard or the pack has its label as its shade. These tests use only public names.
"""

import json
import os
import pickle
import random
import shutil
import zipfile

import numpy as np
import pytest
from PIL import ImageOps
from support import MEAN, REPO, STD, Threaded, augment, epochs, frozen, labels, noise

from shmloader import (
    DataLoader,
    ImageFolder,
    ImageList,
    ImageShards,
    ImageTable,
    SequentialLoader,
    Stats,
)
from shmloader import transforms as T

pytest.importorskip("numpy", minversion="2")
pytest.importorskip("pyarrow", minversion="18")
parquet = pytest.importorskip("pyarrow.parquet")
pytestmark = pytest.mark.filterwarnings("ignore:The row groups of")

STORED = REPO / "tests" / "stored" / "release-2"
STATES = json.loads((STORED / "states.json").read_text())
MORE_STATES = json.loads((STORED / "more-states.json").read_text())

# How the pickled objects were made.
DATASETS = {
    "table": lambda: ImageTable("rows.parquet"),
    "shards": lambda: ImageShards("shard.tar"),
    "pack": lambda: ImageShards("pack.zip"),
}
MORE_DATASETS = {
    "folder-files": lambda: ImageFolder("images", augment(4)),
    "folder-tar": lambda: ImageFolder("images-1.tar", augment(4), classes=["dog", "eel", "cat"]),
    "folder-zip": lambda: ImageFolder("images-1.zip", T.CenterCrop(4), mode="L", background="red"),
    "list-files": lambda: list_in("images"),
    "list-tar": lambda: list_in("images-1.tar"),
    "list-zip": lambda: list_in("images-1.zip"),
    "shards-two-labels": lambda: ImageShards("shard.tar", label=("cls", "cls")),
    "shards-no-label": lambda: ImageShards(["shard.tar", "pack.zip"], label=None),
    "table-in-memory": lambda: ImageTable(parquet.read_table("rows.parquet")),
    "table-compressed": lambda: ImageTable("compressed.parquet"),
    "table-arrow": lambda: ImageTable(["rows.arrow", "compressed.parquet"]),
    "table-of-paths": lambda: ImageTable("paths.parquet", T.CenterCrop(4), label="name"),
}
STEPS = {
    "CenterCrop": lambda: T.CenterCrop((7, 9)),
    "ColorJitter": lambda: T.ColorJitter(0.4, (0.5, 1.2), 0.3, 0.1),
    "Compose": lambda: T.Compose([T.Resize((20, 25), "lanczos"), augment(8)]),
    "GaussianBlur": lambda: T.GaussianBlur((3, 5), (0.2, 1.5)),
    "Grayscale": lambda: T.Grayscale(3),
    "Lambda": lambda: T.Lambda(ImageOps.invert),
    "MultiCrop": lambda: T.MultiCrop([augment(8), augment(4)]),
    "Normalize": lambda: T.Normalize(MEAN, STD, inplace=True),
    "PILToTensor": T.PILToTensor,
    "Pad": lambda: T.Pad((1, 2, 3, 4), (5, 6, 7)),
    "RandAugment": lambda: T.RandAugment(3, 7, 21, "bilinear", 9),
    "RandomAffine": lambda: T.RandomAffine(20, (0.1, 0.2), (0.8, 1.1), 5, "bilinear", 3, (4, 5)),
    "RandomApply": lambda: T.RandomApply([T.Grayscale(3), T.RandomVerticalFlip()], 0.6),
    "RandomChoice": lambda: T.RandomChoice([T.Grayscale(3), T.Pad(2)], [0.3, 0.7]),
    "RandomCrop": lambda: T.RandomCrop((40, 9), (1, 2), True, 7, "reflect"),
    "RandomErasing": lambda: T.RandomErasing(0.8, (0.1, 0.3), (0.5, 2), 0.5),
    "RandomGrayscale": lambda: T.RandomGrayscale(0.4),
    "RandomHorizontalFlip": lambda: T.RandomHorizontalFlip(0.7),
    "RandomResizedCrop": lambda: T.RandomResizedCrop((6, 8), (0.2, 0.6), (0.5, 2), "nearest"),
    "RandomRotation": lambda: T.RandomRotation((-10, 40), "bilinear", True, None, 8),
    "RandomSolarize": lambda: T.RandomSolarize(100, 0.6),
    "RandomVerticalFlip": lambda: T.RandomVerticalFlip(0.3),
    "Resize": lambda: T.Resize(12, T.InterpolationMode.BICUBIC, max_size=14),
    "ToTensor": lambda: T.ToTensor("float16", channels_last=True),
    "TrivialAugmentWide": lambda: T.TrivialAugmentWide(15, "bilinear", 4),
}


def list_in(root):
    paths = [f"{root}/{name}.png" for name in ("dog/3", "cat/0", "dog/2", "cat/1")]
    return ImageList(paths, ["a", "b", "b", "c"], augment(4), engine="pillow")


def made(name):
    """A new dataset like a stored one. The name of a subset ends in "-subset"."""
    dataset = MORE_DATASETS[name.removesuffix("-subset")]()
    return dataset.subset([3, 0, 2, 0], T.CenterCrop(3)) if name.endswith("-subset") else dataset


def stored_pickle(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


def copy_files(folder):
    """Put all that the stored datasets read into a new folder."""
    shutil.copytree(STORED, folder)
    for name in ("images-1.tar", "images-1.zip"):
        shutil.copy(STORED.parent / name, folder)
    with zipfile.ZipFile(folder / "images-1.zip") as archive:
        archive.extractall(folder / "images")
    for name in ("rows.parquet", "compressed.parquet", "paths.parquet", "rows.arrow"):
        os.utime(folder / name, (1, 1))
    return folder


@pytest.fixture(autouse=True)
def among_the_files(tmp_path, monkeypatch):
    """The pickled datasets have relative paths, and "." as their working directory."""
    monkeypatch.chdir(copy_files(tmp_path / "copy"))


@pytest.mark.parametrize("form", ["", "-unlisted", "-subset"])
@pytest.mark.parametrize("name", DATASETS)
def test_a_pickled_dataset_gives_the_samples_of_a_new_one(name, form):
    old, new = stored_pickle(f"{name}{form}"), DATASETS[name]()
    expected = list((new.subset([4, 1]) if form == "-subset" else new).targets)
    [(images, found)] = Threaded(old, 6)
    assert images[:, 0, 0, 0].tolist() == found.tolist() == list(old.targets) == expected


@pytest.mark.parametrize("form", ["", "-subset"])
@pytest.mark.parametrize("name", MORE_DATASETS)
def test_a_pickled_dataset_gives_the_batches_and_the_state_of_a_new_one(name, form):
    old, new = stored_pickle(f"datasets/{name}{form}"), made(name + form)
    assert type(old) is type(new) and list(old.targets) == list(new.targets)
    assert getattr(old, "classes", None) == getattr(new, "classes", None)
    for shuffle in (True, "blocks"):
        old_state, new_state = (SequentialLoader(d, 3, shuffle).state_dict() for d in (old, new))
        assert old_state == new_state
        assert epochs(Threaded(old, 3, shuffle)) == epochs(SequentialLoader(new, 3, shuffle))
    old_part, new_part = (pickle.loads(pickle.dumps(d.subset([2, 1]))) for d in (old, new))
    assert epochs(SequentialLoader(old_part, 2)) == epochs(SequentialLoader(new_part, 2))


@pytest.mark.parametrize("name", ["shards-two-labels", "table-arrow-subset", "table-in-memory"])
@pytest.mark.slow
def test_a_pickled_dataset_goes_to_the_workers(name):
    old, new = stored_pickle(f"datasets/{name}"), made(name)
    assert epochs(DataLoader(old, 3, True)) == epochs(SequentialLoader(new, 3, True))


@pytest.mark.parametrize("name", ["shards", "table"])
def test_a_dataset_that_was_pickled_with_a_cache_dir_loads(name):
    old = stored_pickle(f"datasets/{name}-with-cache")
    new = ImageShards("shard.tar") if name == "shards" else ImageTable("compressed.parquet")
    assert epochs(Threaded(old, 3, True)) == epochs(SequentialLoader(new, 3, True))


@pytest.mark.parametrize("name", STEPS)
def test_a_pickled_step_gives_the_pixels_of_a_new_one(name):
    def results(step):
        image = noise(30, 20)
        random.seed(0)
        np.random.seed(0)
        takes_array = name in ("Normalize", "RandomErasing")
        found = [step(T.ToTensor()(image) if takes_array else image) for _ in range(20)]
        return [frozen(each if name == "MultiCrop" else np.asarray(each)) for each in found]

    old, new = stored_pickle(f"steps/{name}"), STEPS[name]()
    assert type(old) is type(new) and repr(old) == repr(new)
    assert results(old) == results(new)


def test_pickled_stats_keep_their_values():
    stats, expected = stored_pickle("Stats"), json.loads((STORED / "Stats.json").read_text())
    assert type(stats) is Stats and stats.advice in str(stats)
    now = json.loads(json.dumps(stats.to_dict()))
    assert {key: now[key] for key in expected} == expected


@pytest.mark.parametrize("case", STATES)
def test_a_state_resumes(case):
    loader = SequentialLoader(DATASETS[case.split()[0]](), 2, **STATES[case]["options"])
    loader.load_state_dict(STATES[case]["state"])
    assert labels(loader) == STATES[case]["rest"]


def marks(batches):
    """A number for each batch that tells the stored images apart."""
    return [int(images.argmax()) + int(images.flat[0]) for images, _ in batches]


@pytest.mark.parametrize("name", MORE_STATES)
def test_the_states_of_any_dataset_resume(name):
    for case in MORE_STATES[name]:
        loader = SequentialLoader(made(name), 1, **case["options"])
        loader.load_state_dict(case["state"])
        assert marks(loader) == case["rest"], case["options"]
