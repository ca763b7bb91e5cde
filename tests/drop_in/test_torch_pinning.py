"""Page-locked slots, copies in several threads, and each rank's own GPU, on a mock of CUDA."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
from cuda_mock import cuda as cuda
from support import Computed, augment
from torch_support import Ours, assert_same, torch

from shmloader import ImageFolder, system

pytestmark = pytest.mark.slow


def growing(i):
    return torch.full((20_000 << i // 8,), i)


def test_the_used_part_of_each_slot_is_locked_and_grows_with_the_batches(cuda):
    dataset = Computed(24, growing)
    with Ours(dataset, num_workers=1, persistent_workers=True, device="cuda") as loader:
        assert_same(list(loader), list(Ours(dataset)))
        assert 0 < len(cuda.registered) < cuda.attempts < 24
        assert growing(23).nbytes < max(cuda.lengths) < 2 * growing(23).nbytes
    assert not cuda.registered


@pytest.mark.parametrize("wrap", [lambda rows: SimpleNamespace(rows=rows), torch.Tensor.numpy])
def test_no_slot_is_locked_once_the_loop_may_get_a_view_of_one(cuda, wrap):
    def collate(samples):
        return samples[0], wrap(samples[0] + 1) if samples[0][0] == 4 else None

    loader = Ours(Computed(8, growing), num_workers=1, collate_fn=collate, device="cuda")
    for number, _ in enumerate(loader):
        assert not cuda.registered or number < 4
    assert cuda.attempts
    cuda.pinned.clear()  # its threads hold their batches


def test_a_slot_with_several_tensors_is_locked_once_and_the_device_never_waits(cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", None)  # it would end a graph's capture
    list(Ours(Computed(8, lambda i: [growing(0)] * 3), num_workers=1, device="cuda"))
    assert 0 < cuda.attempts <= 4


def test_floats_are_made_on_the_device(cuda, folder):
    def epoch(**options):
        torch.manual_seed(0)
        return list(Ours(ImageFolder(folder, augment()), 4, num_workers=1, **options))

    assert_same(epoch(device="cuda"), epoch())
    assert cuda.attempts == 1


def test_a_large_tensor_is_pinned_by_several_threads(monkeypatch):
    threads, copy, empty_like = set(), np.copyto, torch.empty_like
    for name, value in dict(is_available=True, current_accelerator=torch.device("cuda")).items():
        monkeypatch.setattr(torch.accelerator, name, lambda *_, value=value, **__: value)
    for name in ("current_device_index", "set_device_index"):
        monkeypatch.setattr(torch.accelerator, name, lambda *_: 0)
    monkeypatch.setattr(system, "cpu_share", lambda: 16)
    monkeypatch.setattr(torch, "empty_like", lambda like, pin_memory: empty_like(like))
    current = threading.current_thread
    monkeypatch.setattr(np, "copyto", lambda *pair: threads.add(current()) or copy(*pair))
    rows = torch.rand(5, 1_000_003)
    ((found,),) = Ours([(rows,)], None, pin_memory=True)
    assert torch.equal(found, rows) and found.data_ptr() != rows.data_ptr() and len(threads) == 4


@pytest.mark.parametrize(("chosen", "gpus", "expected"), [(0, 4, 3), (2, 4, 2), (0, 1, 0)])
def test_each_rank_gets_its_own_gpu(cuda, monkeypatch, chosen, gpus, expected):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    cuda.set_device(chosen)
    list(Ours([1], device="cuda"))
    assert cuda.streams == [expected]


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"pin_memory": True}, {"device": "cuda"}])
def test_large_collated_batches_arrive_whole(options):
    dataset = Computed(40, lambda i: torch.full((1_000_000 << i // 16,), i))
    for i, batch in enumerate(Ours(dataset, num_workers=2, **options)):
        assert batch.is_cuda or batch.is_pinned()
        assert torch.equal(batch.cpu()[0], dataset[i])
