"""In the drop-in, a user's code sees the image that it sees under PyTorch's loader."""

import warnings

import pytest
from reference import describe, files_with_metadata
from torch_support import Ours, Theirs, assert_same, both_give

import shmloader
from shmloader import transforms as T
from shmloader.imaging import engines

from torchvision import datasets, transforms as v1  # isort: skip


@pytest.fixture
def root(tmp_path):
    return files_with_metadata(tmp_path / "class").parent


@pytest.mark.parametrize(
    "before",
    [[], [v1.Resize(20), v1.Resize(9)], [v1.CenterCrop(50)], [v1.RandomInvert(1)]],
    ids=["first", "resized", "padded", "inverted"],
)
def test_a_step_and_a_collate_fn_see_pytorchs_metadata(root, before):
    both_give(datasets.ImageFolder(root, v1.Compose([*before, describe])), draws=True)
    dataset = datasets.ImageFolder(root, v1.Compose(before))
    both_give(dataset, draws=True, collate_fn=lambda samples: describe(samples[0][0]))


@pytest.mark.parametrize("mode", ["RGBA", "L"])
@pytest.mark.slow
def test_our_own_dataset_keeps_its_mode(root, mode):
    dataset = shmloader.ImageFolder(root, T.Compose([T.Resize((8, 8)), T.ToTensor()]), mode=mode)
    with Ours(dataset, 10, num_workers=1, cache="8MB") as loader:
        for _ in range(2):
            assert_same(list(loader), list(Theirs(dataset, batch_size=10)))


def test_a_missing_native_engine_draws_one_warning_unless_it_was_declined(root, monkeypatch):
    monkeypatch.setattr(engines, "HAS_KERNELS", False)
    monkeypatch.setattr(engines, "HAS_JPEG", False)
    engines.warn_if_missing.cache_clear()
    dataset = datasets.ImageFolder(root, v1.PILToTensor())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(Ours(dataset, native=False))
        list(Ours(shmloader.ImageFolder(root, engine="pillow")))
        assert not caught
        for _ in range(2):
            assert_same(list(Ours(dataset)), list(Theirs(dataset)))
    assert ["not built" in str(warning.message) for warning in caught] == [True]
