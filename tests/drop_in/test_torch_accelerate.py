"""The drop-in through Accelerate's `prepare` and `skip_first_batches`."""

import copy
import inspect
import json

import pytest
from support import Computed, run_script
from torch_support import Ours, Theirs, assert_same, torch

from shmloader import ShmLoaderError

from torchvision import datasets, transforms  # isort: skip

accelerate = pytest.importorskip("accelerate")
prepare = accelerate.data_loader.prepare_data_loader


def images(folder, size=23):
    steps = transforms.Compose([transforms.Resize((8, 8)), transforms.PILToTensor()])
    return torch.utils.data.Subset(datasets.ImageFolder(folder, steps), range(size))


@pytest.mark.parametrize("size", [23, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(num_processes=2, process_index=1),
        dict(num_processes=2, process_index=0, split_batches=True),
        dict(num_processes=3, process_index=0, even_batches=False, use_seedable_sampler=True),
    ],
    ids=["one rank", "two ranks", "split", "uneven"],
)
def test_the_batches_are_accelerates_and_the_route_and_the_cache_stay(folder, options, size):
    def run(loader):
        torch.manual_seed(0)
        prepared = prepare(loader, **options)
        skipped = accelerate.skip_first_batches(prepared, size // 20)
        return prepared, skipped, [list(each) for each in (prepared, prepared, skipped)]

    ours = Ours(images(folder, size), 4, True, num_workers=1, cache="8MB")
    prepared, skipped, batches = run(ours)
    assert_same(batches, run(Theirs(images(folder, size), batch_size=4, shuffle=True))[2])
    assert prepared.stats().cache_hits > 0
    for loader in (prepared, skipped):
        assert isinstance(loader, Ours) and loader.explain() == ours.explain()
        loader.close()


def test_options_outlast_a_loader_that_is_only_skipped():
    loader = Ours(Computed(6, lambda i: 12 // (i - 3)), 2, on_error="skip", max_errors=1)
    skipped = accelerate.skip_first_batches(dataloader=loader, num_batches=1)
    with pytest.warns(UserWarning, match="1 of 4 samples"):
        assert torch.cat(list(skipped)).tolist() == [-12, 12, 6]
    assert type(skipped) is Ours and skipped.on_error == "skip" and len(skipped.errors) == 1


def test_stock_loaders_and_accelerates_signatures_are_as_they_were():
    assert prepare(Theirs(range(3))).__class__ is torch.utils.data.DataLoader
    assert str(inspect.signature(accelerate.skip_first_batches)) == "(dataloader, num_batches=0)"


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("stop", [0, 2, 3])
def test_a_prepared_loaders_state_resumes_after_the_batch_that_the_loop_got(ranks, stop):
    def make(seed):
        torch.manual_seed(seed)
        loader = Ours(Computed(16 * ranks, lambda i: (torch.rand(2), i)), 4, True)
        return prepare(loader, num_processes=ranks, process_index=0)

    batches = iter(first := make(0))
    for _ in range(stop):
        next(batches)
    state, generator = json.dumps(first.state_dict()), torch.get_rng_state()
    rest = list(batches)
    (second := make(1)).load_state_dict(json.loads(state))
    torch.set_rng_state(generator)
    assert_same(list(second), rest)


def test_a_state_is_not_taken_for_one_with_other_batches():
    prepared = prepare(Ours(range(16), 2))
    next(iter(skipped := accelerate.skip_first_batches(prepared, 3)))
    prepared.load_state_dict(skipped.state_dict())
    with pytest.warns(UserWarning, match="skip_batches=3.*afresh"):
        assert len(list(prepared)) == 8
    dispatched = prepare(Ours(range(16), 2), put_on_device=True, dispatch_batches=True)
    with pytest.raises(ShmLoaderError, match="skip_first_batches"):
        dispatched.state_dict()


def test_a_prepared_loader_can_be_copied():
    copied = copy.deepcopy(prepare(Ours(range(4), 2, exact=True)))
    assert torch.cat(list(copied)).tolist() == [0, 1, 2, 3] and copied.stats().images == 4


@pytest.mark.slow
def test_names_that_were_imported_before_shmloader_keep_it_too():
    run_script("""
        from accelerate import Accelerator, skip_first_batches
        from torch_support import Ours, torch
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(range(6))
        for dataset in (range(6), Stream()):
            loader = Ours(dataset, 2, num_workers=1)
            for given in (loader, Accelerator(cpu=True).prepare(loader)):
                skipped = skip_first_batches(given, 1)
                assert torch.cat(list(skipped)).tolist() == [2, 3, 4, 5]
                assert isinstance(skipped, Ours) and skipped.stats().decoders.busy > 0
    """)
