"""A stand-in for CUDA, on which a tensor's copy to the GPU is its clone."""

import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from torch_support import torch


class MockCuda:
    """Records the calls. As in CUDA, the current device and the last error belong to a thread."""

    def __init__(self, monkeypatch):
        self.thread = threading.local()
        self.pinned, self.streams, self.registered, self.attempts = [], [], set(), 0
        self.lengths = []
        self.register_code, self.before_pin = 0, lambda tensor: None
        real_to = torch.Tensor.to

        def to(tensor, target, **options):
            if not (isinstance(target, torch.device) and target.type == "cuda"):
                return real_to(tensor, target, **options)
            assert not getattr(self.thread, "last_error", 0)
            return tensor.clone()

        for owner, replacements in {
            torch.accelerator: dict(
                is_available=lambda: True,
                current_accelerator=lambda *_, **__: torch.device("cuda"),
                current_device_index=self.device,
                set_device_index=self.set_device,
            ),
            torch.cuda: dict(
                is_available=lambda: True,
                current_device=self.device,
                Stream=self.stream,
                stream=lambda stream: nullcontext(),
                current_stream=lambda device: None,
                synchronize=lambda device: None,
                cudart=lambda: self,
            ),
            torch.Tensor: dict(
                pin_memory=lambda t, *_: self.pin(t), is_pinned=lambda t: False, to=to
            ),
        }.items():
            for name, replacement in replacements.items():
                monkeypatch.setattr(owner, name, replacement)

    def device(self):
        return getattr(self.thread, "device", 0)

    def set_device(self, index):
        self.thread.device = index

    def pin(self, tensor):
        self.before_pin(tensor)
        self.pinned.append((tensor.tolist(), threading.current_thread(), self.device()))
        return tensor.clone()

    def stream(self, device):
        self.streams.append(device.index)
        return SimpleNamespace(synchronize=lambda: None, unpicklable=threading.Lock())

    def cudaHostRegister(self, address, size, flags):
        self.attempts, self.thread.last_error = self.attempts + 1, self.register_code
        if not self.register_code:
            assert address not in self.registered
            self.registered.add(address)
            self.lengths.append(size)
        return self.register_code

    def cudaHostUnregister(self, address):
        self.registered.remove(address)


@pytest.fixture
def cuda(monkeypatch):
    return MockCuda(monkeypatch)
