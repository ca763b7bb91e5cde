"""The GPU's kernels run on CUDA where there is a GPU, and otherwise in Triton's interpreter."""

import os
from contextlib import nullcontext

import pytest
from support import encode, photo
from torch_support import torch

pytest.importorskip("triton")

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if IS_INTERPRETED else "cuda"
if not (IS_INTERPRETED or torch.cuda.is_available()):
    pytest.skip("needs a GPU, or TRITON_INTERPRET=1", allow_module_level=True)

pytestmark = [pytest.mark.slow, *([] if IS_INTERPRETED else [pytest.mark.gpu])]


@pytest.fixture(autouse=True)
def every_address_is_checked():
    from tools.fuzz.gpu_cases import checked_addresses

    with checked_addresses() if IS_INTERPRETED else nullcontext():
        yield


def random_jpeg(rng, longest=40):
    """A baseline JPEG of any size, sampling, tables and restart interval."""
    image = photo(rng.randint(5, longest), rng.randint(1, longest), rng.randrange(1000))
    options = {"quality": rng.choice([5, 30, 75, 90]), "optimize": rng.random() < 0.5}
    if rng.random() < 0.2:
        options["qtables"] = [[rng.randint(4, 99) for _ in range(64)] for _ in range(3)]
        del options["quality"]
    if rng.random() < 0.4:
        options["restart_marker_blocks"] = rng.choice([1, 2, 7])
    image = image.convert("L") if rng.random() < 0.2 else image
    return encode(image, "JPEG", subsampling=rng.randrange(3), **options)


def on_cpu(batch):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, batch)
