"""`on_error` and `max_errors` keep to the samples that the sampler gives."""

import numpy as np
import pytest
from support import PNG, Computed
from torch_support import Ours, torch

from shmloader import ImageList, SampleError
from shmloader import transforms as T

data = torch.utils.data
pytestmark = pytest.mark.filterwarnings("ignore:In epoch")
ROUTES = pytest.mark.parametrize(
    "route", [{}, dict(num_workers=2), dict(num_workers=2, worker_init_fn=abs)]
)


def images(folder, count, bad):
    (folder / "good.png").write_bytes(PNG)
    paths = [folder / ("missing.png" if i in bad else "good.png") for i in range(count)]
    return ImageList(paths, range(count), T.Compose([T.Resize((2, 2)), T.ToTensor()]))


def labels(loader):
    return [label for _, batch in loader for label in batch.tolist()]


class Unsized:
    def __init__(self, keys):
        self.keys = keys

    def __iter__(self):
        return iter(self.keys)


SAMPLERS = {
    "subset": lambda: data.SubsetRandomSampler(range(50)),
    "shorter source": lambda: data.RandomSampler(range(50)),
    "weights": lambda: data.WeightedRandomSampler([1] * 50 + [0] * 450, 50),
    "custom": lambda: Unsized(range(50)),
    "tiny": lambda: [3, 1],
}


@ROUTES
@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
def test_a_held_out_sample_never_replaces_a_bad_one(tmp_path, route, sampler):
    dataset = images(tmp_path, 500, range(0, 50, 3))
    loader = Ours(dataset, 4, sampler=sampler(), on_error="replace", max_errors=50, **route)
    seen = labels(loader)
    assert loader.errors and max(seen) < 50 and len(seen) == len(list(sampler()))


def test_replacements_are_the_same_after_resuming_and_with_any_workers(tmp_path):
    def make(workers):
        torch.manual_seed(0)
        options = dict(sampler=range(90), on_error="replace", max_errors=50, num_workers=workers)
        return Ours(images(tmp_path, 200, range(0, 90, 3)), 4, **options)

    whole = labels(make(0))
    with make(2) as first:
        batches = iter(first)
        seen = labels(next(batches) for _ in range(12))
        (second := make(1)).load_state_dict(first.state_dict())
    assert seen + labels(second) == whole


@pytest.mark.parametrize("workers", [0, 1])
def test_a_replacement_has_the_shape_of_a_batch_samplers_group(workers):
    dataset = Computed(40, lambda i: torch.full([1 + i // 4], 1 / (i % 4)))
    groups = [list(range(start, start + 4)) for start in range(0, 40, 4)]
    options = dict(on_error="replace", max_errors=10, num_workers=workers)
    shapes = [batch.shape for batch in Ours(dataset, batch_sampler=groups, **options)]
    assert shapes == [(4, width) for width in range(1, 11)]


def rows(keys):
    if 5 in keys:
        raise OSError("bad row")
    return {"type": type(keys).__name__, "rows": np.array([int(key) for key in keys])}


class Batched(Computed):
    def __getitems__(self, keys):
        return rows(keys)


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("form", [list, np.array, torch.tensor, "__getitems__"])
def test_a_dataset_that_loads_whole_batches_loses_only_its_bad_rows(on_error, form):
    keys, options = [[0, 1, 2, 3], [4, 5, 6, 7]], dict(on_error=on_error, max_errors=1)
    if form == "__getitems__":
        loader = Ours(Batched(99, None), batch_sampler=keys, collate_fn=dict, **options)
    else:
        loader = Ours(Computed(99, rows), None, sampler=list(map(form, keys)), **options)
    good, mended = loader
    assert good["type"] == mended["type"] and [error.index for error in loader.errors] == [5]
    assert {4, 6, 7} <= set(mended["rows"].tolist()) <= set(range(8)) - {5}
    assert len(mended["rows"]) == 3 + (on_error == "replace")


@ROUTES
@pytest.mark.parametrize("sampler", [range, lambda count: Unsized(range(count))])
def test_max_errors_is_a_share_of_the_samplers_samples(tmp_path, route, sampler):
    def load(bad):
        options = dict(sampler=sampler(40), on_error="skip", max_errors=0.05)
        return labels(Ours(images(tmp_path, 900, bad), 1, **options, **route))

    assert len(load({0, 1})) == 38
    with pytest.raises(SampleError, match="3 of this epoch's 40 samples"):
        load({0, 1, 2})


def test_a_sampler_that_repeats_a_small_dataset_may_meet_its_bad_file_often(tmp_path):
    options = dict(sampler=[*range(25)] * 8, on_error="skip")
    assert len(labels(Ours(images(tmp_path, 25, {0}), 4, **options))) == 192


def test_the_ring_fits_the_sampler_when_batch_size_is_larger(tmp_path):
    loader = Ours(images(tmp_path, 8, ()), 10**9, num_workers=1)
    assert labels(loader) == list(range(8)) and loader.stats().batch_ring.slot_bytes < 10**5
