"""Whatever the options, the batches are SequentialLoader's, or else PyTorch's."""

import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import augment, epochs
from torch_support import Ours, assert_same, torch

from shmloader import DataLoader, ImageFolder, SampleError, SequentialLoader

from torchvision import datasets, transforms as v1  # isort: skip

data = torch.utils.data
pytestmark = pytest.mark.filterwarnings("ignore:In epoch", "ignore:The images are stored")
bad_files = st.sets(st.integers(0, 22), max_size=4)
policies = st.sampled_from(["raise", "skip", "replace"])


def damaged(folder, factory, bad):
    root = shutil.copytree(folder, factory.mktemp("damaged") / "images")
    paths = sorted(root.glob("*/*"))
    for index in bad:
        paths[index].write_bytes(paths[index].read_bytes()[: 200 * (index % 2)])
    return root


def outcome(loader):
    try:
        return epochs(loader, 2), [error.index for error in loader.errors]
    except SampleError as error:
        return error.index


@settings(max_examples=50)
@given(
    bad=bad_files,
    engine=st.sampled_from(["auto", "pillow"]),
    ranks=st.integers(1, 3).flatmap(lambda n: st.tuples(st.integers(0, n - 1), st.just(n))),
    shared=st.fixed_dictionaries(
        dict(
            batch_size=st.integers(2, 9),
            shuffle=st.sampled_from([False, True, "blocks"]),
            drop_last=st.booleans(),
            seed=st.integers(0, 9),
            on_error=policies,
            max_errors=st.sampled_from([1, 0.5]),
        )
    ),
    workers=st.fixed_dictionaries(
        dict(
            backend=st.sampled_from(["process", "thread"]),
            cache=st.sampled_from([None, "40KB", "8MB"]),
            n_decoders=st.integers(1, 3),
            persistent_workers=st.booleans(),
            sample_timeout=st.sampled_from([None, 60]),
        )
    ),
)
def test_the_core_loader(folder, tmp_path_factory, bad, engine, ranks, shared, workers):
    root, shared = (
        damaged(folder, tmp_path_factory, bad),
        shared | dict(rank=ranks[0], world_size=ranks[1]),
    )
    context = "fork" if workers["backend"] == "process" else None
    ours = DataLoader(
        ImageFolder(root, augment(), engine=engine),
        multiprocessing_context=context,
        **shared,
        **workers,
    )
    reference = SequentialLoader(ImageFolder(root, augment(), engine="pillow"), **shared)
    assert outcome(ours) == outcome(reference)


SAMPLERS = [
    lambda dataset: data.RandomSampler(dataset),
    lambda dataset: data.SubsetRandomSampler(range(3, 15)),
    lambda dataset: data.WeightedRandomSampler([0] * 8 + [1] * 15, 30),
    lambda dataset: data.DistributedSampler(dataset, 2, 1),
]


@settings(max_examples=50)
@given(
    bad=bad_files,
    sampler=st.sampled_from(SAMPLERS),
    size=st.integers(1, 7),
    on_error=policies,
    native=st.booleans(),
    workers=st.integers(0, 2),
    cache=st.sampled_from([None, "8MB"]),
)
def test_the_drop_in(
    folder, tmp_path_factory, bad, sampler, size, on_error, native, workers, cache
):
    steps = v1.Compose([v1.Resize(20), v1.CenterCrop(16), v1.PILToTensor()])
    good = datasets.ImageFolder(folder, steps)
    dataset = datasets.ImageFolder(damaged(folder, tmp_path_factory, bad), steps)
    torch.manual_seed(size)
    order = [keys.tolist() for keys in data.DataLoader(range(23), size, sampler=sampler(good))]
    torch.manual_seed(size)
    options = dict(on_error=on_error, max_errors=30, native=native, num_workers=workers)
    options["cache"] = cache if native else None
    allowed = {i for keys in order for i in keys} if sampler in SAMPLERS[1:3] else set(range(23))
    with Ours(dataset, size, sampler=sampler(good), **options) as loader:
        batches = iter(loader)
        for keys in order:
            if on_error == "raise" and bad & set(keys):
                with pytest.raises(OSError):
                    next(batches)
            elif kept := [i for i in keys if i not in bad or on_error == "replace"]:
                images, labels = next(batches)
                for i, image, label in zip(kept, images, labels.tolist(), strict=True):
                    if i in bad:
                        (i,) = (j for j in allowed - bad if torch.equal(good[j][0], image))
                    assert_same((image, label), good[i])
        assert next(batches, None) is None
