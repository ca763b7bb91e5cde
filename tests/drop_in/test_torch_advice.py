import time

import pytest
import torch
from support import photo
from torchvision import datasets, transforms
from torchvision.transforms import v2

from shmloader import ImageFolder, SequentialLoader
from shmloader import transforms as T
from shmloader.imaging import engines
from shmloader.torch import DataLoader

needs_engine = pytest.mark.skipif(not engines.HAS_JPEG, reason="the native engine is not built")


@pytest.fixture
def root(tmp_path):
    (tmp_path / "cat").mkdir()
    for number in range(24):
        photo(32, 32, number).save(tmp_path / f"cat/{number}.jpg")
    return tmp_path


def spin(image):
    end = time.thread_time() + 0.02
    while time.thread_time() < end:
        pass
    return image


def stats_of(loader):
    with loader:
        for _ in loader:
            pass
    return loader.stats()


@pytest.mark.parametrize("workers", [0, 1])
@needs_engine
@pytest.mark.slow
def test_torchvisions_steps_are_timed_by_row(root, workers):
    steps = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])
    loader = DataLoader(datasets.ImageFolder(root, steps), 2, num_workers=workers)
    assert "made by row" in loader.explain()
    stats = stats_of(loader)
    assert {"file decoding", "Resize", "ToTensor"} < stats.step_times.keys()
    assert 8 <= stats.source_formats["JPEG"] == stats.timed_images <= 11  # a run is timed whole


@pytest.mark.parametrize(
    ("package", "options"),
    [(transforms, {}), (transforms, {"exact": True}), (v2, {"exact": True})],
)
@needs_engine
@pytest.mark.slow
def test_a_slow_step_in_torchvisions_compose_is_named(root, package, options):
    steps = package.Compose([package.Resize(8), package.Lambda(spin), package.PILToTensor()])
    stats = stats_of(DataLoader(datasets.ImageFolder(root, steps), 2, num_workers=1, **options))
    assert stats.advice.startswith("The step Lambda(spin) is slow"), stats
    assert stats.source_formats == {"JPEG": stats.timed_images}


@needs_engine
@pytest.mark.slow
def test_torchvisions_compose_is_looked_into_in_a_core_loader(root):
    steps = transforms.Compose([spin, transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    stats = stats_of(SequentialLoader(ImageFolder(root, steps), 2))
    assert "The step spin is slow" in stats.advice and "ToTensor + Normalize" in stats.step_times


@needs_engine
def test_explain_covers_our_own_datasets_and_the_cache(root):
    dataset = ImageFolder(root, T.Compose([T.Resize((8, 8)), T.ToTensor()]))
    text = DataLoader(dataset, cache="1GB").explain()
    assert "  Resize: native" in text and "as it is after Resize" in text


def test_repr_leaves_out_what_pytorch_fills_in():
    assert repr(DataLoader([1, 2])) == "DataLoader([1, 2])"
    assert repr(DataLoader([1, 2], 2, True, num_workers=1, exact=True)) == (
        "DataLoader([1, 2], batch_size=2, shuffle=True, num_workers=1, exact=True)"
    )
    assert repr(DataLoader(torch.zeros(9, 2), batch_sampler=[[0]], collate_fn=spin)) == (
        "DataLoader(<Tensor of shape (9, 2)>, batch_sampler=[[0]], collate_fn=spin)"
    )
    assert repr(DataLoader([1], None, sampler=range(99))) == (
        "DataLoader([1], batch_size=None, sampler=range(0, 99))"
    )
