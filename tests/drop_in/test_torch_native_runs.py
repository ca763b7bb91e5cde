"""The translated steps of a stock ImageFolder give the same bytes in a native run."""

import pytest
import torch
from reference import needs_native
from support import MEAN, STD
from torchvision import datasets, transforms
from torchvision.transforms import v2

from shmloader.torch import DataLoader
from shmloader.torch.folders import FolderSource

pytestmark = needs_native
FLOATS = v2.ToDtype(torch.float32, scale=True)


@pytest.mark.parametrize(
    "steps",
    [
        [transforms.RandomResizedCrop(16), transforms.ToTensor(), transforms.Normalize(MEAN, STD)],
        [transforms.Resize(24), transforms.ToTensor(), transforms.RandomCrop(16)],
        [v2.ToImage(), v2.RandomResizedCrop(16), v2.RandomHorizontalFlip(), FLOATS],
        [v2.CenterCrop(16), v2.PILToTensor(), FLOATS, v2.Normalize(MEAN, STD), v2.ToPureTensor()],
        [v2.RandomCrop(16), v2.PILToTensor()],
    ],
)
def test_workers_give_the_bytes_of_the_python_steps(folder, steps, monkeypatch):
    dataset = datasets.ImageFolder(folder, transforms.Compose(steps))
    assert FolderSource(dataset).program()

    def images():
        torch.manual_seed(0)
        with DataLoader(dataset, 4, num_workers=1, multiprocessing_context="fork") as loader:
            return torch.cat([images for images, _ in loader])

    natively = images()
    monkeypatch.setattr(FolderSource, "program", lambda _: None)
    assert torch.equal(natively, images())
