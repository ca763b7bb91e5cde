"""With no workers, a loader reuses the memory of tensors that nothing refers to any more."""

import gc
import pickle

import numpy as np
import pytest
from PIL import Image
from support import Computed, is_shared
from torch.multiprocessing.reductions import StorageWeakRef
from torch_support import Ours, Theirs, assert_same, torch

from shmloader.hooks import registry
from shmloader.hooks.tensors import empty
from shmloader.torch import install, uninstall
from shmloader.torch.batches import pool as pools

from torchvision import transforms as T  # isort: skip

pytestmark = pytest.mark.skipif(bool(registry.why_off()), reason="needs the native engine")

SHAPE = 3, 128, 128


class Noise:
    def __init__(self):
        self.steps = T.Compose([T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize([0.5], [0.2])])

    def __len__(self):
        return 24

    def __getitem__(self, index):
        pixels = np.random.default_rng(index).integers(0, 256, (128, 128, 3), np.uint8)
        return self.steps(Image.fromarray(pixels))


@pytest.fixture
def installed(monkeypatch):
    monkeypatch.setattr("shmloader.torch.patching.fallback._QUICK_BATCH", 0)
    install()
    yield
    uninstall()


def next_tensor(pool, shape=SHAPE):
    with pool.filling():
        return empty(shape, torch.float32)


def identity(tensor):
    """Unlike an address, this cannot be given to another storage."""
    return StorageWeakRef(tensor.untyped_storage())


@pytest.fixture
def pool():
    """A pool that has met SHAPE."""
    next_tensor(pool := pools.TensorPool())
    return pool


HOLDERS = {
    "tensor": lambda tensor: tensor,
    "view": lambda tensor: tensor[1, 2:],
    "detached": lambda tensor: tensor.detach(),
    "storage": lambda tensor: tensor.untyped_storage(),
    "part of a storage": lambda tensor: tensor.untyped_storage()[8:64],
    "array": lambda tensor: tensor.numpy()[1],
    "capsule": torch.utils.dlpack.to_dlpack,
    "array from DLPack": np.from_dlpack,
    "graph": lambda tensor: (tensor * torch.ones((), requires_grad=True)).sum(),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_memory_is_not_reused_while_anything_refers_to_it(pool, hold):
    tensor = next_tensor(pool)
    address, held = tensor.data_ptr(), hold(tensor)
    del tensor
    assert address not in [next_tensor(pool).data_ptr() for _ in range(6)]
    del held


@pytest.mark.parametrize(
    "change",
    [torch.Tensor.numpy, torch.Tensor.share_memory_, lambda tensor: tensor.resize_(10**6), len],
)
def test_the_next_tensor_is_ordinary_whatever_happened_to_the_last(pool, change):
    change(next_tensor(pool))
    tensor = next_tensor(pool)
    assert (tensor.shape, tensor.stride()) == (SHAPE, torch.empty(SHAPE).stride())
    assert tensor.untyped_storage().nbytes() == tensor.nbytes
    assert not tensor.is_shared() and tensor._base is None
    assert tensor.resize_(10**6).numel() == 10**6


def test_a_temporary_is_reused_within_its_batch(pool):
    with pool.filling():
        assert len({identity(empty(SHAPE, torch.float32)) for _ in range(9)}) == 1


def test_memory_of_a_size_that_is_no_longer_asked_for_is_freed(pool):
    storage = identity(next_tensor(pool))
    assert not storage.expired()
    for width in (200, 201):
        other = identity(next_tensor(pool, (3, 128, width)))
        assert other.expired()
    assert storage.expired()


def test_the_pool_holds_no_more_than_its_limit(pool, monkeypatch):
    monkeypatch.setattr(pools, "_MOST_BYTES", 3 * torch.empty(SHAPE).nbytes)
    with pool.filling():
        storages = list(map(identity, [empty(SHAPE, torch.float32) for _ in range(9)]))
    assert sum(not each.expired() for each in storages) == 3
    assert len(pickle.dumps(pool)) < 200


@pytest.mark.parametrize("collate_fn", [None, lambda samples: torch.stack(samples)])
def test_a_loop_gets_pytorchs_batches_in_memory_that_ends_with_the_iterator(installed, collate_fn):
    stack, storages = torch.stack, set()
    torch.manual_seed(0)
    copies = []
    for batch in Theirs(Noise(), 3, collate_fn=collate_fn):
        assert torch.stack is stack
        copies.append(batch.clone())
        storages.add(identity(batch))
    del batch
    gc.collect()
    assert len(storages) == 3 and all(each.expired() for each in storages)
    torch.manual_seed(0)
    kept = list(Theirs(Noise(), 3, collate_fn=collate_fn))
    uninstall()
    torch.manual_seed(0)
    expected = list(Theirs(Noise(), 3, collate_fn=collate_fn))
    assert_same([copies, kept], [expected, expected])


def test_the_drop_in_reuses_the_memory_of_its_samples():
    def collate(samples):
        return list(map(identity, samples))

    storages = {each for batch in Ours(Noise(), 3, collate_fn=collate) for each in batch}
    assert len(storages) == 4


def test_a_worker_makes_only_large_tensors_in_the_slot():
    def sample(index):
        tensors = empty((3, 32, 32), torch.float32), empty(SHAPE, torch.float32)
        return *tensors, [is_shared(each.numpy()) for each in tensors]

    *_, (small, large) = list(Ours(Computed(6, sample), 2, num_workers=1))[-1]
    assert large.all() and not small.any()
