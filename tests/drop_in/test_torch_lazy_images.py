"""Lazy images in the drop-in."""

import pytest
from lazy_support import is_lazy, opened
from support import MEAN, STD, Computed, Threaded, encode, photo
from torch_support import Ours, both_give, torch

# isort: split
import torchvision
from torchvision import transforms

from shmloader import DataLoader, ImageFolder, SequentialLoader
from shmloader.imaging import engines, native

pytestmark = pytest.mark.skipif(not engines.HAS_JPEG, reason="needs the native engine")

FILES = [encode(photo(60, 50), kind) for kind in ("JPEG", "PNG", "BMP", "JPEG")]
STEPS = transforms.Compose(
    [transforms.Resize(20), transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
)
LAZINESS = Computed(2, lambda index: is_lazy(opened(FILES[index]).convert("RGB")))
workers = pytest.mark.parametrize("num_workers", [0, 2])


@workers
@pytest.mark.parametrize("exact", [False, True])
def test_a_users_dataset_gives_pytorchs_batches_natively(num_workers, exact):
    dataset = Computed(12, lambda index: STEPS(opened(FILES[index % 4]).convert("RGB")))
    results = [torch.stack([dataset[index] for index in range(12)])]
    with Ours(dataset, 2, num_workers=num_workers, exact=exact) as loader:
        results.append(torch.cat(list(loader)))
    assert torch.equal(*results)
    assert (loader.stats().native_share, loader.stats().full_decodes) == (0.75, {})


@workers
def test_an_image_in_a_batch_is_an_ordinary_one(num_workers):
    dataset = Computed(4, lambda index: opened(FILES[index]).crop((1, 2, 30, 40)))
    both_give(dataset, batch_size=2, collate_fn=list, num_workers=num_workers)


def test_a_whole_jpeg_that_becomes_a_tensor_is_counted_under_that_name():
    steps = [transforms.ToTensor(), transforms.Compose([transforms.ToTensor()])]
    loader = both_give(Computed(2, lambda index: steps[index](opened(FILES[0]))))
    assert loader.stats().full_decodes == {"ToTensor": 2}


@workers
@pytest.mark.parametrize("on", [True, False])
def test_native_false_turns_them_off(num_workers, on):
    with Ours(LAZINESS, num_workers=num_workers, native=on) as loader:
        assert [bool(lazy) for lazy in loader] == [on, on]
        assert ("Pillow: images are lazy" if on else "since native=False") in loader.explain()


def test_explain_says_when_the_hooks_do_not_fit(monkeypatch):
    monkeypatch.setattr(torchvision, "__version__", "0.15.0")
    assert "not made for torchvision 0.15.0" in Ours(LAZINESS).explain()
    monkeypatch.setattr(native, "PILLOW", (14, 0))
    with Ours(LAZINESS, num_workers=1) as loader:
        assert not any(loader) and "not made for Pillow" in loader.explain()


@pytest.mark.parametrize("kind", [SequentialLoader, DataLoader, Threaded])
@pytest.mark.parametrize("weights", [False, True])
def test_torchvisions_steps_in_our_own_dataset_give_their_values(folder, kind, weights):
    preset = torchvision.models.ResNet18_Weights.DEFAULT.transforms(crop_size=20, resize_size=24)
    steps = preset if weights else transforms.Compose([transforms.CenterCrop(30), STEPS])
    expected = torch.stack([image for image, _ in torchvision.datasets.ImageFolder(folder, steps)])
    with kind(ImageFolder(folder, steps), 23) as loader:
        [(images, _)] = loader
    assert torch.equal(torch.as_tensor(images), expected) and loader.stats().native_share == 1
