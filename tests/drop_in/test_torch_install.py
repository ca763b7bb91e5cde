"""`install()` in this process."""

import os
import pickle
import warnings

import pytest
from support import Computed, count_warnings, workers
from torch_support import Ours, assert_same, is_ours, torch

from shmloader import OptionError
from shmloader.torch import install, uninstall

from torchvision import datasets, transforms  # isort: skip

data = torch.utils.data
Stock = data.DataLoader


@pytest.fixture(autouse=True)
def uninstalled_afterwards():
    yield
    uninstall()


def noisy(size=8):
    return Computed(size, lambda i: (torch.rand(2), i))


def test_it_covers_subclasses_and_earlier_loaders_until_it_is_undone():
    class Unhashable(Stock):
        __hash__ = None

        def __iter__(self):
            self.inner = super().__iter__()
            yield from self.inner

    loader, subclassed, environment = Stock(range(5), 2), Unhashable(range(5), 2), dict(os.environ)
    before = pickle.dumps(loader), dict(vars(Stock))
    install(), install()
    batches = iter(loader)
    assert is_ours(batches) and len(batches) == 3
    assert_same(list(subclassed), list(batches))
    assert is_ours(subclassed.inner) and not hasattr(loader, "state_dict")
    uninstall(), uninstall()
    assert not is_ours(iter(loader)) and os.environ == environment
    assert (pickle.dumps(loader), dict(vars(Stock))) == before


def test_it_is_exact_unless_told_otherwise():
    def epoch(kind, **options):
        torch.manual_seed(0)
        return list(kind(noisy(), 2, True, **options)), torch.rand(1)

    theirs = epoch(Stock)
    install()
    assert_same(epoch(Stock), theirs)
    assert_same(epoch(Stock, num_workers=2), epoch(Ours, num_workers=2, exact=True))
    assert not torch.equal(epoch(Ours)[0][0][0], theirs[0][0][0])  # it keeps its own options
    install(exact=False)
    assert_same(epoch(Stock, num_workers=2), epoch(Ours))


@pytest.mark.parametrize("exact", [True, False])
def test_persistent_workers_live_as_long_as_pytorchs(exact):
    def pids():
        return {int(pid) for pid in loader}

    install(exact=exact)
    loader = Stock(Computed(4, lambda _: os.getpid()), num_workers=1, persistent_workers=True)
    first = pids()
    assert pids() == first and iter(loader) is iter(loader)
    loader._iterator = None  # as Lightning does after `fit`
    assert not workers()
    assert pids().isdisjoint(first)
    loader._iterator._shutdown_workers()
    assert not workers()


@pytest.mark.parametrize("persistent", [False, True])
def test_a_cache_lasts_for_all_epochs_and_ends_with_the_loader(tmp_path, folder, persistent):
    (root := tmp_path / "set" / "cat").mkdir(parents=True)
    for path in folder.glob("class0/*"):
        (root / path.name).write_bytes(path.read_bytes())
    steps = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])
    dataset = datasets.ImageFolder(root.parent, steps)
    install(exact=False, cache="8MB")
    loader = Stock(dataset, 4, num_workers=1, persistent_workers=persistent)
    first = list(loader)
    assert_same(list(batches := iter(loader)), first)
    assert batches._batches._epoch.counters.stats(0).cache_hits == len(dataset)


def test_an_option_that_does_not_fit_a_loader_is_left_out_with_one_warning():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(range(3))

    unfit = dict(native=False, cache="8MB", on_error="skip", max_errors=1)
    install(exact=False, path_of=[].__getitem__, **unfit)
    indexed = Stock(Computed(3, lambda i: 2 // i), num_workers=1)
    for loader, values, left_out in [
        (indexed, [2, 1], ["cache="]),
        (Stock(Stream()), [0, 1, 2], ["cache=", "on_error="]),
    ]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert [[int(batch) for batch in loader] for _ in range(2)] == [values] * 2
        said = [
            str(each.message).partition("runs without ")[2].partition(":")[0] for each in caught
        ]
        assert list(filter(None, said)) == left_out


class Pipe(data.IterDataPipe):
    def __iter__(self):
        return iter(range(3))


class OwnIterator(Stock):
    def _get_iterator(self):
        return type("Own", (data.dataloader._SingleProcessDataLoaderIter,), {})(self)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Stock(Pipe()), "DataPipe"),
        (lambda: Ours(Pipe(), exact=True), "explain"),
        (lambda: OwnIterator(range(3)), "an iterator of its own"),
    ],
)
def test_a_loader_that_we_cannot_serve_runs_on_pytorchs_with_one_warning(make, reason):
    install()
    loader = make()
    with pytest.warns(UserWarning, match=f"PyTorch's own workers.*{reason}") as caught:
        assert [[int(batch) for batch in loader] for _ in range(2)] == [[0, 1, 2]] * 2
    assert count_warnings(caught, "PyTorch's own workers") == 1


@pytest.mark.parametrize("options", [dict(num_workers=2), dict(cache="lots"), dict(on_error="no")])
def test_a_wrong_option_is_refused_and_changes_nothing(options):
    environment = dict(os.environ)
    with pytest.raises(OptionError, match=next(iter(options))):
        install(**options)
    assert not is_ours(iter(Stock([1]))) and os.environ == environment
