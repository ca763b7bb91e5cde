import numpy as np
import pytest
import torch
from support import MEAN, STD, Computed, noise
from torch.utils.data import default_collate
from torchvision.transforms import v2

import shmloader
from shmloader import ImageFolder, OptionError
from shmloader import transforms as T
from shmloader.torch import DataLoader

pytest.importorskip("ml_dtypes")


def dataset(folder, *kind):
    steps = [T.Resize((24, 20)), T.ToTensor(*kind), T.Normalize(MEAN, STD)]
    return ImageFolder(folder, T.Compose(steps))


def own_collate(samples):
    return default_collate(samples)


@pytest.mark.parametrize(
    "options",
    [
        dict(),
        dict(num_workers=1),
        dict(num_workers=1, exact=True),
        dict(num_workers=1, collate_fn=own_collate),
        dict(collate_fn=own_collate, device="cpu"),
        dict(num_workers=1, batch_size=None),
    ],
    ids=lambda options: " ".join(options),
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.slow
def test_the_drop_in_yields_tensors_of_that_dtype(folder, dtype, options):
    options = {"batch_size": 5} | options
    ours = DataLoader(dataset(folder, dtype, True), **options)
    floats = torch.utils.data.DataLoader(dataset(folder), options["batch_size"])
    for (images, _), (expected, _) in zip(ours, floats, strict=True):
        assert images.dtype == dtype and torch.equal(images, expected.to(dtype).movedim(-3, -1))


@pytest.mark.slow
def test_a_collate_fn_may_return_an_array_of_bfloat16(folder):
    def stacked(samples):
        return np.stack([image for image, _ in samples])

    images = dataset(folder, "bfloat16")
    [batch] = DataLoader(images, 23, num_workers=1, collate_fn=stacked)
    assert batch.dtype.name == "bfloat16" and np.array_equal(batch, stacked(images))


def test_torchvisions_step_gets_a_tensor_of_that_dtype(folder):
    steps = T.Compose([T.ToTensor(torch.bfloat16), v2.RandomHorizontalFlip(1), T.Normalize(0, 2)])
    expected = torch.from_numpy(T.ToTensor()(noise(9, 7))).bfloat16().flip(-1) / 2
    [batch] = shmloader.SequentialLoader(Computed(1, lambda _: steps(noise(9, 7))))
    assert steps(noise(9, 7)).dtype == torch.bfloat16 and batch.dtype.name == "bfloat16"
    assert np.array_equal(batch[0].astype(np.float32), expected.float())


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_torchvisions_step_is_never_given_channels_last(mode):
    steps = T.Compose([T.ToTensor(channels_last=True), v2.RandomHorizontalFlip(1)])
    with pytest.raises(TypeError, match="channels_last"):
        steps(noise(9, 7).convert(mode))


def test_torchs_other_dtypes_are_refused():
    with pytest.raises(OptionError, match="PILToTensor"):
        T.ToTensor(torch.uint8)
