"""Subsets and previews with PyTorch's tensors, transforms and loaders."""

import numpy as np
import pytest
import torch
from support import MEAN, STD, photo
from torchvision.transforms import v2

from shmloader import DatasetError, ImageFolder, ImageList
from shmloader import transforms as T
from shmloader.torch import DataLoader, verify

CROP = T.Compose([T.CenterCrop(16), T.ToTensor()])


class Aged(ImageFolder):
    def __getitem__(self, index):
        return super().__getitem__(index)[0], 100 + index


@pytest.mark.parametrize("kind", [ImageFolder, Aged])
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_the_batches_are_those_of_pytorchs_subset(folder, kind, workers):
    indices = torch.tensor([20, 3, 3, 9, 0])
    theirs = torch.utils.data.Subset(kind(folder, CROP), indices.tolist())
    with DataLoader(kind(folder).subset(indices, CROP), 2, num_workers=workers) as loader:
        assert ("made by row" in loader.explain()) == (kind is ImageFolder)
        for ours, expected in zip(loader, torch.utils.data.DataLoader(theirs, 2), strict=True):
            assert all(map(torch.equal, ours, expected))


def test_a_tensor_may_be_a_mask_or_an_index(folder):
    dataset = ImageFolder(folder)
    part = dataset.subset(torch.tensor(dataset.targets) == 2)
    assert part.targets == [2] * 7 and part[torch.tensor(1)][1] == 2


def test_a_state_of_another_subset_is_refused(folder):
    dataset = ImageFolder(folder, CROP)
    state = DataLoader(dataset[:4]).state_dict()
    DataLoader(dataset[:4]).load_state_dict(state)
    with pytest.raises(DatasetError, match="another dataset"):
        DataLoader(dataset[1:5]).load_state_dict(state)


def test_verify_leaves_a_subsets_engine_as_it_is(folder):
    part = ImageFolder(folder, CROP)[:3]
    engine = part._engine
    assert not verify(part).differences and part._engine == engine


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_preview_undoes_torchvisions_normalize(tmp_path, dtype):
    (image := photo(96, 96)).save(tmp_path / "0.png")
    steps = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    transform = v2.Compose([*steps, v2.ToDtype(dtype)])
    sheet = ImageList([tmp_path / "0.png"], transform=transform).preview()
    assert np.abs(np.asarray(sheet, int)[4:100, 4:100] - image).max() <= 1
