"""Subsets, weights, padding, half precision and both caches, on each kind of image dataset."""

import io
import tarfile

import numpy as np
import pytest
from support import epochs

from shmloader import DataLoader, ImageFolder, ImageShards, ImageTable, SequentialLoader
from shmloader import transforms as T


def as_shards(images, path):
    with tarfile.open(path, "w") as archive:
        for index, label in enumerate(images.targets):
            for extension, data in (("jpg", images.read(index)), ("cls", b"%d" % label)):
                (member := tarfile.TarInfo(f"{index}.{extension}")).size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return ImageShards(path)


def as_table(images, path):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = {"image": list(map(images.read, range(len(images)))), "label": list(images.targets)}
    parquet.write_table(pa.table(rows), path, 5)
    return ImageTable(path)


def part_of(dataset):
    steps = [T.Resize(24), T.RandomCrop(16), T.ToTensor("float16", channels_last=True)]
    return dataset.split([0.7, 0.3], seed=1)[0].subset(slice(1, None), T.Compose(steps))


@pytest.mark.filterwarnings("ignore:The row groups of")
@pytest.mark.parametrize("convert", [lambda images, path: images, as_shards, as_table])
@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.slow
def test_they_give_the_sequential_batches_of_the_folder(folder, tmp_path, convert, is_shared):
    images = ImageFolder(folder)
    options = dict(weights="balanced", num_samples=41, with_indices=True, pad_last=True)
    options |= dict(rank=1, world_size=2)
    cache = dict(cache="1GB", cache_dir=tmp_path / "cache" if is_shared else None)
    part = part_of(convert(images, tmp_path / "set"))
    loader = DataLoader(part, 4, persistent_workers=True, **options, **cache)
    oracle = SequentialLoader(part_of(images), 4, **options)
    assert epochs(loader, 3) == epochs(oracle, 3)
    assert loader.stats().cache_hits > 10
    for indices, (_, labels) in oracle:
        is_real = indices >= 0
        assert np.array_equal(labels[is_real], np.take(part.targets, indices[is_real]))
