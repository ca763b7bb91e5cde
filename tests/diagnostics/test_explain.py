import numpy as np
import pytest
from support import Computed, Numbers, augment

from shmloader import DataLoader, ImageFolder, SequentialLoader
from shmloader import transforms as T
from shmloader.imaging import engines

needs_engine = pytest.mark.skipif(not engines.HAS_JPEG, reason="the native engine is not built")


def mirror(image):
    raise AssertionError("explain() must load nothing")


def steps_in(loader):
    return [line for line in loader.explain().splitlines() if line.startswith("  ")]


@pytest.mark.parametrize("kind", [DataLoader, SequentialLoader])
@needs_engine
def test_explain_says_how_each_step_runs(kind, folder):
    assert all(line.endswith(": native") for line in steps_in(kind(ImageFolder(folder, augment()))))
    steps = [T.Resize(8), T.RandomApply([T.ColorJitter(0.1)]), T.ToTensor(), T.CenterCrop(4)]
    loader = kind(ImageFolder(folder, T.Compose([*steps, mirror, T.CenterCrop(2)])))
    assert "decoded natively" in loader.explain()
    assert steps_in(loader) == [
        "  Resize: native",
        "  RandomApply:",
        "    ColorJitter: native",
        "  ToTensor: native",
        "  CenterCrop: not native: it is given an array",
        "  mirror: runs as it is: it is not a built-in step",
        "  CenterCrop: native, if the step before leaves an RGB image or a native result",
    ]


@needs_engine
def test_explain_says_why_work_is_not_native(folder):
    steps = T.Compose([T.Resize(8), T.ColorJitter(0.1)])
    for options, reason in [({"engine": "pillow"}, 'engine="pillow"'), ({"mode": "L"}, 'mode="L"')]:
        assert DataLoader(ImageFolder(folder, steps, **options)).explain().count(reason) == 3
    assert steps_in(DataLoader(ImageFolder(folder, steps), native=False)) == [
        "  Resize: native",
        "  ColorJitter: not native, since native=False",
    ]
    assert "images are lazy" in DataLoader(Computed(1, mirror)).explain()


def test_explain_says_what_the_cache_keeps(folder, tmp_path):
    resized = ImageFolder(folder, T.Compose([T.Resize(9), T.CenterCrop(8), augment()]))
    for dataset, options, words in [
        (resized, {}, "Cache: none."),
        (resized, {"cache": "1GB"}, "after Resize, CenterCrop, in memory (up to 1000 MB)."),
        (resized, {"cache_dir": tmp_path / "cache"}, f"in {tmp_path / 'cache'} "),
        (ImageFolder(folder, augment()), {"cache": "1GB"}, "at full size"),
        (Numbers(1), {"cache": "1GB"}, "that the dataset decodes"),
        (Computed(1, mirror), {"cache": "1GB"}, "that the dataset decodes"),
    ]:
        with DataLoader(dataset, **options) as loader:
            assert words in loader.explain().splitlines()[-1]


def test_repr_shows_the_dataset_and_the_options_that_were_changed(folder):
    dataset = ImageFolder(folder, augment())
    assert repr(DataLoader(dataset)) == f"DataLoader({dataset!r})"
    loader = DataLoader([1, 2], 2, True, seed=0, backend="thread", path_of=mirror)
    assert repr(loader) == (
        "DataLoader([1, 2], batch_size=2, shuffle=True, path_of=mirror, backend='thread')"
    )
    assert repr(SequentialLoader([1], drop_last=True)) == "SequentialLoader([1], drop_last=True)"


def test_repr_stays_short_for_long_data():
    class Mine(DataLoader):
        def __init__(self, size):
            super().__init__(np.zeros((size, 2)), 4)

    assert repr(Mine(99)) == "Mine(<ndarray of shape (99, 2)>, batch_size=4)"
    assert repr(DataLoader(list(range(10**4)))) == "DataLoader([0, 1, 2, 3, 4, 5, ...])"
