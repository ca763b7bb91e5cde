"""What users stored with release 2 still opens.

Release 2 wrote the files in tests/stored/release-2/: never write them again. Each image has its
label as its shade.
"""

import json
import os
import pickle
import shutil

import pytest
from support import REPO, Threaded, labels

from shmloader import ImageShards, ImageTable, SequentialLoader

pytest.importorskip("pyarrow", minversion="18")
pytest.importorskip("numpy", minversion="2")

STORED = REPO / "tests" / "stored" / "release-2"
STATES = json.loads((STORED / "states.json").read_text())
DATASETS = {
    "table": lambda: ImageTable("rows.parquet"),
    "shards": lambda: ImageShards("shard.tar"),
    "pack": lambda: ImageShards("pack.zip"),
}


@pytest.fixture(autouse=True)
def among_the_files(tmp_path, monkeypatch):
    """The pickled datasets have relative paths, and "." as their working directory."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    os.utime("rows.parquet", (1, 1))


@pytest.mark.parametrize("form", ["", "-unlisted", "-subset"])
@pytest.mark.parametrize("name", DATASETS)
def test_a_pickled_dataset_gives_the_samples_of_a_new_one(name, form):
    old, new = pickle.loads((STORED / f"{name}{form}.pickle").read_bytes()), DATASETS[name]()
    expected = list((new.subset([4, 1]) if form == "-subset" else new).targets)
    [(images, found)] = Threaded(old, 6)
    assert images[:, 0, 0, 0].tolist() == found.tolist() == list(old.targets) == expected


@pytest.mark.parametrize("case", STATES)
def test_a_state_resumes(case):
    loader = SequentialLoader(DATASETS[case.split()[0]](), 2, **STATES[case]["options"])
    loader.load_state_dict(STATES[case]["state"])
    assert labels(loader) == STATES[case]["rest"]
