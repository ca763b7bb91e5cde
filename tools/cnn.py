"""The small network that `train.py --model cnn` trains, alone or under torchrun."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn


@contextmanager
def process_group() -> Iterator[tuple[int, int]]:
    """This process's rank, and the number of them."""
    if "WORLD_SIZE" not in os.environ:
        yield 0, 1
        return
    distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    try:
        yield distributed.get_rank(), distributed.get_world_size()
    finally:
        distributed.destroy_process_group()


def _network(classes: int) -> Any:
    layers = []
    # No batch norm: its running figures would be each rank's own, and a batch may be empty.
    for before, after in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.GroupNorm(4, after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


class Learner:
    def __init__(self, classes: int, seed: int, batch_size: int) -> None:
        self.losses: list[float] = []
        self._batch_size = batch_size
        self._device = torch.device("cpu")
        if torch.cuda.is_available():
            self._device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
            torch.cuda.set_device(self._device)
        torch.manual_seed(seed)
        self._network = self._model = _network(classes).to(self._device)
        if distributed.is_initialized():
            self._model = nn.parallel.DistributedDataParallel(self._network)
        self._optimizer = torch.optim.AdamW(self._network.parameters(), 3e-3)

    def step(self, images: Any, labels: Any) -> None:
        images, labels = (torch.from_numpy(array).to(self._device) for array in (images, labels))
        # A sum over the full size, so that each sample weighs the same in a short or empty batch.
        loss = nn.functional.cross_entropy(self._model(images), labels, reduction="sum")
        self._optimizer.zero_grad()
        (loss / self._batch_size).backward()
        self._optimizer.step()
        if len(labels):
            self.losses.append(loss.item() / len(labels))

    def save(self, path: Path, loader_state: dict[str, Any]) -> None:
        """A kill at any moment leaves the old checkpoint or the new one."""
        state = {
            "network": self._network.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "loader": loader_state,
        }
        with open(unfinished := path.with_name(f".{path.name}.partial"), "wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)

    def load(self, path: Path) -> Any:
        """Returns the loader's state."""
        try:
            state = torch.load(path, self._device, weights_only=True)
            self._network.load_state_dict(state["network"])
            self._optimizer.load_state_dict(state["optimizer"])
            return state["loader"]
        except Exception as error:
            raise SystemExit(
                f"train.py: {path} is no checkpoint of this network: {error}"
            ) from None
