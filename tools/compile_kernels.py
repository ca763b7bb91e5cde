"""Compiles each GPU kernel for sm_80 and sm_90. It needs Triton, but no GPU."""

from __future__ import annotations

import os
import tempfile
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from shmloader.torch.gpu import launch

KERNELS = 7  # `resize` has two forms


class _Driver:
    """Stands in for CUDA's driver, as far as the compiler asks."""

    def __init__(self, capability: int) -> None:
        self._capability = capability

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self._capability, 32)

    def get_current_device(self) -> int:
        return self._capability  # Triton keeps the compiled kernels by device

    def get_current_stream(self, device: int) -> int:
        return 0


def compile_for(capability: int) -> dict[str, int]:
    """Compile the launches of `launch.run`, and return the bytes of each kernel's code."""
    driver.set_active(_Driver(capability))
    run, found = triton.JITFunction.run, {}

    def only_compile(kernel: Any, *arguments: Any, **keywords: Any) -> None:
        compiled = run(kernel, *arguments, **keywords | {"warmup": True})
        found[f"{compiled.name} {compiled.hash[:6]}"] = len(compiled.asm["cubin"])

    data = torch.zeros(64, dtype=torch.uint8)
    with mock.patch.object(triton.JITFunction, "run", only_compile):
        for size in (1, 48, 1001):  # no size may need another compilation
            table = np.zeros((size, 1), np.int32)
            launch.run(data, table, table, launch.Sizes(size, size, size, size), data)
    return found


def main() -> None:
    assert not launch.IS_INTERPRETED, "Unset TRITON_INTERPRET."
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        for capability in (80, 90):
            found = compile_for(capability)
            print(f"Triton {triton.__version__}, sm_{capability}: {found}")
            assert len(found) == KERNELS and all(found.values())


if __name__ == "__main__":
    main()
