"""ImageShards in the drop-in."""

import json

import pytest
import torch
from support import encode, photo, tar_with

from shmloader import ImageShards
from shmloader import transforms as T
from shmloader.torch import DataLoader

RECORDS = [{f"key{number}": [1] * number} for number in range(6)]


def dataset(root, label):
    members = [
        (f"{number}.{extension}", data)
        for number, record in enumerate(RECORDS)
        for extension, data in {
            "cls": b"%d" % number,
            "jpg": encode(photo(30, 24 + number, number), "JPEG"),
            "json": json.dumps(record).encode(),
            "txt": b"x" * number,
        }.items()
    ]
    transform = T.Compose([T.CenterCrop(16), T.ToTensor()])
    return ImageShards(tar_with(root / "a.tar", members), transform, label=label)


@pytest.mark.parametrize("label", ["cls", "txt", "json", ("cls", "txt", "json")])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "exact": True}])
@pytest.mark.slow
def test_the_batches_are_pytorchs(tmp_path, label, options):
    shards = dataset(tmp_path, label)
    with DataLoader(shards, 4, **options) as loader:
        assert ("made by row" in loader.explain()) == ("exact" not in options)
        for ours, theirs in zip(loader, torch.utils.data.DataLoader(shards, 4), strict=True):
            assert torch.equal(ours[0], theirs[0]) and repr(ours[1]) == repr(theirs[1])


def test_json_objects_stay_whole(tmp_path):
    [(_, records)] = DataLoader(dataset(tmp_path, "json"), 6)
    assert list(records) == RECORDS
