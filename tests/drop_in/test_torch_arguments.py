"""The drop-in against PyTorch's DataLoader, argument by argument."""

import collections
import copy
import dataclasses
import gc
import inspect
import os
import pickle
import random
import time

import numpy as np
import pytest
from support import Computed, is_shared, run_script, workers
from torch_support import Ours, assert_same, both_give, torch

from shmloader import OptionError, SampleError

data = torch.utils.data
any_workers = pytest.mark.parametrize("num_workers", [0, 2])
Pair = collections.namedtuple("Pair", "left right")


def plain(size=23):
    return Computed(size, lambda i: (torch.full((40, 40), float(i)), int(i)))


def test_it_is_a_subclass_with_pytorchs_signature():
    theirs, ours = (
        list(inspect.signature(k.__init__).parameters.values()) for k in (data.DataLoader, Ours)
    )
    shape = [
        [(p.name, p.kind, p.default) for p in given[: len(theirs)]] for given in (ours, theirs)
    ]
    assert issubclass(Ours, data.DataLoader) and shape[0] == shape[1]
    assert len(Ours[int](plain(), 5)) == 5
    with pytest.raises(ValueError, match="mutually exclusive"):
        Ours(plain(), shuffle=True, sampler=[1])
    with pytest.raises(OptionError, match="blocks"):
        Ours(plain(), shuffle="blocks")


def seeded():
    return torch.Generator().manual_seed(7)


ARGUMENTS = {
    "defaults": dict,
    "shuffle": lambda: dict(batch_size=5, shuffle=True),
    "drop_last": lambda: dict(batch_size=5, shuffle=True, drop_last=True),
    "generator": lambda: dict(batch_size=5, shuffle=True, generator=seeded()),
    "no batching": lambda: dict(batch_size=None, shuffle=True),
    "list as sampler": lambda: dict(batch_size=2, sampler=[3, 3, -1]),
    "tensor as sampler": lambda: dict(batch_size=2, sampler=torch.tensor([4, 1, 2])),
    "empty sampler": lambda: dict(sampler=[]),
    "weighted": lambda: dict(batch_size=30, sampler=data.WeightedRandomSampler(range(23), 70)),
    "subset": lambda: dict(sampler=data.SubsetRandomSampler([1, 5, 9], seeded())),
    "distributed": lambda: dict(batch_size=4, sampler=data.DistributedSampler(plain(), 2, 1)),
    "batch_sampler": lambda: dict(batch_sampler=[[1], [2, 3, 4], list(range(20)), [0]]),
    "collate_fn": lambda: dict(
        batch_size=4, collate_fn=lambda rows: tuple(zip(*rows, strict=True))
    ),
    "collate_fn alone": lambda: dict(batch_size=None, collate_fn=lambda sample: sample[0] + 1),
    "collate_fn of None": lambda: dict(batch_size=9, collate_fn=lambda rows: None),
}


@any_workers
@pytest.mark.parametrize("arguments", ARGUMENTS)
def test_the_batches_and_the_draws_from_the_seed_are_pytorchs(arguments, num_workers):
    both_give(plain(), ARGUMENTS[arguments], num_workers=num_workers)


def test_so_they_are_beside_pytorchs_real_workers():
    run_script("""
        from torch_support import *
        warnings.filterwarnings("ignore", "This DataLoader will create")
        def sample(i):
            info = torch.utils.data.get_worker_info()
            marked = info.dataset.marks == (info.id, info.seed)
            return torch.full((9,), i), info.num_workers, info.seed - info.id, marked
        def mark(worker):
            torch.utils.data.get_worker_info().dataset.marks = worker, torch.initial_seed()
        for options in ({}, {"persistent_workers": True, "prefetch_factor": 1, "timeout": 60}):
            results = []
            for kind in (torch.utils.data.DataLoader, Ours):
                torch.manual_seed(1)
                options |= dict(num_workers=3, worker_init_fn=mark, multiprocessing_context="fork")
                loader = kind(Computed(30, sample), 4, True, **options)
                results.append([list(loader) for _ in range(3)])
            assert_same(*results)
    """)


@dataclasses.dataclass
class Custom:
    names: list


SAMPLES = {
    "numbers": lambda i: (i, i / 2, i > 3, np.float32(i), np.uint8(i)),
    "nested": lambda i: {"a": [np.arange(3) * i, str(i)], "b": Pair(b"x", {"c": torch.tensor(i)})},
    "ordered dict": lambda i: collections.OrderedDict(b=i, a=np.ones((2, 2), np.float16)),
    "bfloat16 and complex": lambda i: (
        torch.ones(3000).bfloat16() * i,
        torch.tensor([1j * i]),
    ),
    "zero-length labels": lambda i: (torch.ones(2), np.zeros((0, 4), np.float32), torch.zeros(0)),
    "multi-crop": lambda i: ([torch.ones(3, n, n) * i for n in (32, 32, 12)], i),
    "shape by batch": lambda i: torch.ones(1 + i // 4 * 9000),
    "mixed dtypes": lambda i: torch.ones(2, dtype=[torch.float32, torch.int32][i % 2]),
    "strided": lambda i: torch.arange(24).view(2, 3, 4).permute(2, 0, 1)[::2] * i,
}


@pytest.mark.parametrize("batch_size", [4, None])
@pytest.mark.parametrize("sample", SAMPLES)
def test_structures_and_dtypes_are_pytorchs(sample, batch_size):
    both_give(Computed(10, SAMPLES[sample]), batch_size=batch_size, num_workers=2, epochs=1)


@pytest.mark.parametrize("batch_size", [4, None])
def test_a_conjugate_view_keeps_its_values(batch_size):
    """PyTorch's own workers cannot collate it, or lose its sign."""
    dataset = Computed(8, lambda i: torch.tensor([1j * i]).conj())
    expected = list(data.DataLoader(dataset, batch_size))
    assert_same(list(Ours(dataset, batch_size, num_workers=2)), expected)


def test_ragged_samples_and_a_collate_fn_that_returns_anything():
    def collate(rows):
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        last = torch.ones(2, 3, 40, 40).contiguous(memory_format=torch.channels_last)
        return rows, padded, padded, Custom(["a"]), np.eye(70), last, torch.eye(3).to_sparse()

    dataset = Computed(12, lambda i: torch.ones(i * 500))
    loader = both_give(dataset, batch_size=4, num_workers=2, collate_fn=collate)
    batch = next(iter(loader))
    assert batch[1] is batch[2] and batch[5].is_contiguous(memory_format=torch.channels_last)
    assert not torch._utils._sparse_tensors_to_validate


@any_workers
def test_getitems_and_keys_that_are_no_integers(num_workers):
    class Table:
        def __getitem__(self, key):
            return f"one {key}"

        def __getitems__(self, keys):
            return [f"{key} of {len(keys)}" for key in keys]

    keys = ["a", ("b", 2), None]
    both_give(Table(), sampler=keys, batch_size=2, num_workers=num_workers)
    both_give(Table(), sampler=keys, batch_size=None, num_workers=num_workers)


def test_collate_fn_runs_in_a_worker_and_no_workers_means_this_process():
    def pids(**options):
        where = lambda rows: (os.getpid(), data.get_worker_info() is None)  # noqa: E731
        return set(Ours(plain(), 2, collate_fn=where, **options))

    assert pids() == {(os.getpid(), True)}
    assert not any(pid == os.getpid() or outside for pid, outside in pids(num_workers=2))


def test_batches_are_views_that_stay_valid():
    with Ours(plain(200), 4, num_workers=2) as loader:
        batches = list(loader)
    assert is_shared(batches[0][0].numpy()) and not is_shared(batches[0][1].numpy())
    assert all((x == y[:, None, None]).all() for x, y in batches) and loader.stats().images == 200


def test_a_batch_larger_than_its_slot_still_arrives(monkeypatch):
    monkeypatch.setattr("shmloader.pipeline.sizing._SPARSE_SLOT_BYTES", 20_000)
    both_give(plain(), batch_size=5, num_workers=2)


def test_manual_seed_governs_augmentation_at_any_worker_count():
    def run(seed, **options):
        torch.manual_seed(seed)
        dataset = Computed(12, lambda i: (torch.rand(1), np.random.rand(), random.random()))
        with Ours(dataset, 3, **options) as loader:
            return [[torch.stack([a[:, 0], b, c]).tolist() for a, b, c in loader] for _ in range(2)]

    first = run(1)
    assert first == run(1, num_workers=1) == run(1, num_workers=3)
    assert first != run(2) and len(set(np.ravel(first))) == 72
    assert len(set(np.ravel(run(1, num_workers=2, persistent_workers=True)))) == 72


@any_workers
def test_an_error_keeps_its_type_and_the_epoch_can_go_on(num_workers):
    batches = iter(
        Ours(Computed(6, lambda i: {}["key"] if i == 2 else i), 2, num_workers=num_workers)
    )
    next(batches)
    with pytest.raises(KeyError, match="key"):
        next(batches)
    assert not workers() and next(batches).tolist() == [4, 5]


def test_so_does_one_in_worker_init_fn():
    with pytest.raises(ZeroDivisionError, match="worker process"):
        list(Ours(plain(), num_workers=1, worker_init_fn=lambda _: 1 / 0))


def test_timeout_is_for_a_batch():
    dataset = Computed(4, lambda i: time.sleep(600 * (i == 3)) or i)
    with pytest.raises(RuntimeError, match="timed out after 2 seconds"):
        list(Ours(dataset, 2, num_workers=1, timeout=2))
    assert not workers()


@any_workers
def test_failed_samples_can_be_skipped_or_replaced(num_workers):
    def loaded(policy, limit=5):
        dataset = Computed(12, lambda i: i // (i not in (2, 3, 4)))
        loader = Ours(dataset, 2, num_workers=num_workers, on_error=policy, max_errors=limit)
        with pytest.warns(UserWarning, match="3 of 12"):
            batches = [batch.tolist() for batch in loader]
        assert [error.index for error in loader.errors] == [2, 3, 4]
        return batches

    assert loaded("skip") == [[0, 1], [5], [6, 7], [8, 9], [10, 11]]
    assert list(map(len, loaded("replace"))) == [2] * 6
    with pytest.raises(SampleError, match="max_errors"):
        list(Ours(Computed(9, lambda i: 1 / 0), num_workers=num_workers, on_error="skip"))


def test_a_killed_worker_changes_nothing(tmp_path):
    run_script(
        """
        from torch_support import *
        def sample(i):
            if i == 9 and torch.utils.data.get_worker_info() and not os.listdir(sys.argv[1]):
                Path(sys.argv[1], "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return torch.rand(3)
        loaders = [Ours(Computed(30, sample), 4, num_workers=n) for n in (0, 2)]
        assert_same(*(torch.manual_seed(0) and list(loader) for loader in loaders))
        assert os.listdir(sys.argv[1])
        """,
        tmp_path,
    )


def test_a_loader_can_be_copied_in_the_middle_of_an_epoch():
    with Ours(list(range(9)), 2, num_workers=1, persistent_workers=True) as loader:
        next(iter(loader))
        for clone in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
            with clone:
                assert_same(list(clone), list(loader))


def test_importing_the_core_leaves_torch_alone():
    run_script("assert 'torch' not in sys.modules")


def test_samplers_draw_at_the_same_moments_as_in_pytorch():
    run_script("""
        from torch_support import *
        warnings.filterwarnings("ignore", "This DataLoader will create")
        class Eager:
            def __iter__(self):
                return iter(torch.randperm(8).view(2, 4).tolist())
        def story(kind, workers):
            torch.manual_seed(0)
            pair = [kind(range(9), 3, True, num_workers=workers) for _ in "ab"]
            sampler = torch.utils.data.DistributedSampler(range(9), 1, 0)
            late = iter(kind(range(9), 3, sampler=sampler, num_workers=workers))
            sampler.set_epoch(3)
            eager = kind(range(8), batch_sampler=Eager(), num_workers=workers)
            return list(zip(*pair)), list(late), list(eager)
        for workers in (0, 1):
            assert_same(story(Ours, workers), story(torch.utils.data.DataLoader, workers))
    """)


def test_a_subclass_may_use_our_names_for_its_own_things():
    class Moving(Ours):
        def __init__(self, *arguments):
            self.cache = "mine"
            super().__init__(*arguments)
            self.device, self.errors = "meta", ["mine"]

        def __iter__(self):
            return (batch.to(self.device) for batch in super().__iter__() if batch.is_cpu)

    loader = Moving([1, 2, 3])
    assert [batch.is_meta for batch in loader] == [True] * 3
    assert (loader.cache, loader.errors) == ("mine", ["mine"])


class Doubling(dict):
    def update(self, other):
        super().update({key: value * 2 for key, value in other.items()})


def test_extensions_of_default_collate_are_given_real_tensors(monkeypatch):
    def as_floats(rows, **known):
        return collate.collate([torch.tensor(row.names) for row in rows], **known).float()

    both_give(Computed(4, lambda i: Doubling(x=torch.ones(2))), batch_size=2, num_workers=1)
    collate = data._utils.collate
    monkeypatch.setitem(collate.default_collate_fn_map, Custom, as_floats)
    both_give(Computed(4, lambda i: Custom([i])), batch_size=2, num_workers=1)


def test_a_dataset_with_no_length_and_keys_that_cannot_be_pickled():
    class Table(dict):
        def __len__(self):
            raise NotImplementedError

    table = Table({object(): number for number in range(3)})
    loader = both_give(table, lambda: dict(batch_sampler=[(key for key in table)]), epochs=1)
    assert loader.state_dict()["batches"] is None


@any_workers
def test_a_samplers_error_comes_after_the_batches_before_it(num_workers):
    batches = iter(Ours(range(9), sampler=(3 // n for n in (1, 2, 0)), num_workers=num_workers))
    assert [int(next(batches)), int(next(batches))] == [3, 1]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == []


def test_a_packed_sequence_moves_as_it_does_by_itself():
    pack = torch.nn.utils.rnn.pack_sequence
    [batch] = Ours([torch.ones(2)] * 2, 2, collate_fn=pack, device="meta")
    assert batch.data.is_meta and batch.batch_sizes.is_cpu


def test_persistent_workers_stop_when_a_cycle_through_collate_fn_is_collected():
    class Module:
        def collate(self, samples):
            return samples

    module = Module()
    module.loader = Ours(
        range(4), num_workers=1, collate_fn=module.collate, persistent_workers=True
    )
    assert len(list(module.loader)) == 4 and workers()
    del module
    gc.collect()
    assert not workers()
