"""torchvision's Gaussian blur gives the same bytes, strides, draws and errors with the hooks."""

import random

import numpy as np
import pytest
from lazy_support import count_kernels, is_lazy, lazily, opened, outcome
from PIL import Image
from support import Computed, encode, noise, photo
from torch_support import Ours, torch

# isort: split
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import functional as F
from torchvision.transforms import v2
from torchvision.transforms.functional import gaussian_blur as imported_by_name

from shmloader.hooks import blur
from shmloader.imaging import engines
from shmloader.torch import verify

pytestmark = pytest.mark.skipif(not engines.HAS_JPEG, reason="needs the native engine")
needs_fused_sums = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="torch may add in another order on this CPU",
)


@pytest.fixture(params=["vector", "plain"])
def either_kernel(request, monkeypatch):
    if request.param == "plain":
        monkeypatch.setattr(engines, "simd", 0)


@pytest.fixture(autouse=True)
def tiny_images_too(monkeypatch):
    monkeypatch.setattr(blur, "_LEAST_BYTES", 0)


FILE = encode(photo(101, 83), "JPEG")
BLURS = {
    "v1": lambda image, size, sigma: v1.GaussianBlur(size, sorted(sigma))(image),
    "v2": lambda image, size, sigma: v2.GaussianBlur(size, sorted(sigma))(image),
    "v1 function": lambda image, size, sigma: F.gaussian_blur(image, size, sigma),
    "v1 imported": imported_by_name,
    "v2 function": v2.functional.gaussian_blur,
}
FORMS = [
    lambda image: image,
    lambda image: opened(encode(image, "PNG")),
    F.pil_to_tensor,
    lambda image: F.pil_to_tensor(image).contiguous(),
    lambda image: F.pil_to_tensor(image)[:, 1:, 1:],
    lambda image: F.pil_to_tensor(image).contiguous()[:, 1:, ::2],
    lambda image: F.pil_to_tensor(image).mT,
    lambda image: F.pil_to_tensor(image)[:1].expand(3, -1, -1),
    lambda image: F.pil_to_tensor(image)[None],
    lambda image: tv_tensors.Image(F.pil_to_tensor(image)),
    lambda image: tv_tensors.Mask(F.pil_to_tensor(image)),
]


def described(result):
    if isinstance(result, Image.Image):
        return type(result), result.mode, result.size, result.info, result.tobytes()
    return type(result), result.dtype, result.shape, result.stride(), result.numpy().tobytes()


def random_blur(name, seed):
    rng = random.Random(seed)
    torch.default_generator.manual_seed(seed)
    sizes = rng.choices([1, 3, 5, 9, 23], k=2)
    sides = [size // 2 + rng.choice([1, 2, 30, 90]) for size in sizes]
    image = rng.choice(FORMS)(noise(*sides, seed, rng.choice([1, 3])))
    sigmas = [rng.uniform(0.1, rng.choice([2, 9])) for _ in sizes]
    return described(BLURS[name](image, sizes, sigmas)), torch.rand(1).item()


@pytest.mark.parametrize("name", BLURS)
def test_any_image_gets_torchvisions_blur(name, either_kernel):
    for seed in range(60):
        expected = outcome(random_blur, name, seed)
        assert lazily(outcome, random_blur, name, seed) == expected, f"seed {seed}"


@needs_fused_sums
@pytest.mark.parametrize("name", BLURS)
@pytest.mark.parametrize("form", FORMS[:4])
def test_images_and_tensors_are_blurred_natively(monkeypatch, name, form):
    runs = count_kernels(monkeypatch, ["convolve_ties"])
    lazily(BLURS[name], form(noise(40, 30)), [5, 9], [1.0, 2.0])
    assert runs["convolve_ties"] == 1


@pytest.mark.parametrize("name", ["v1 function", "v2 function"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_sums_near_a_tie_are_rounded_as_torch_rounds_them(name, mode, either_kernel):
    """Stripes of two levels blur to nearly their mean, which is between two levels."""

    def blurred(stripes, sigma):
        pixels = np.array(noise(200, 200))
        pixels[:stripes, 0::2], pixels[:stripes, 1::2] = 254, 251
        return BLURS[name](Image.fromarray(pixels).convert(mode), 23, sigma).tobytes()

    for stripes in (25, 200):
        for sigma in (0.3, 1.4, 1.7, 2.0, 6.0):
            assert lazily(blurred, stripes, sigma) == blurred(stripes, sigma)


@pytest.mark.parametrize("name", ["v1 function", "v2 function"])
@pytest.mark.parametrize(
    ("mode", "size", "sigma"),
    [
        *(("RGB", size, 1.0) for size in (4, -3, 0, 3.0, True, [3], [3, 3, 3], 61, None)),
        *(("RGB", 3, sigma) for sigma in (0.0, -1.0, np.nan, np.inf, 1e-30, "1", [1.0] * 3, None)),
        *(("RGB", 5, sigma) for sigma in (2, [1, 2], [0.5], (1.0, 2), True, None)),
        *((mode, 3, 1.0) for mode in ("RGBA", "P", "1", "F", "HSV")),
    ],
)
def test_an_unusual_blur_gives_torchvisions_result_or_error(name, mode, size, sigma):
    def blurred():
        return described(BLURS[name](noise(30, 30).convert(mode), size, sigma))

    assert lazily(outcome, blurred) == outcome(blurred)


def blurred_noise():
    return F.gaussian_blur(noise(60, 50), 9, 2.0).tobytes()


@pytest.mark.filterwarnings("ignore:TF32")
@pytest.mark.parametrize(
    "setting", [lambda: torch.autocast("cpu"), lambda: torch.backends.mkldnn.flags(enabled=False)]
)
def test_a_setting_that_changes_torchs_sums_leaves_the_blur_to_torch(monkeypatch, setting):
    lazily(blurred_noise)
    runs = count_kernels(monkeypatch, ["convolve"])
    with setting():
        assert lazily(outcome, blurred_noise) == outcome(blurred_noise)
    assert not runs["convolve"]


def test_a_torch_that_adds_in_another_order_keeps_its_blur(monkeypatch):
    def by_columns(image, weights, groups, conv2d=torch.conv2d):
        return conv2d(image.mT.contiguous(), weights.mT.contiguous(), groups=groups).mT

    monkeypatch.setattr(torch, "conv2d", by_columns)
    monkeypatch.setattr(blur, "_settings", object)  # so that no earlier probe counts
    runs = count_kernels(monkeypatch, ["convolve"])
    assert lazily(blurred_noise) == blurred_noise() and not runs["convolve"]


def is_blurred_natively(index):
    return is_lazy(v1.GaussianBlur(5)(opened(FILE)))


@needs_fused_sums
@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("exact", [False, True])
def test_every_loader_blurs_natively(exact, num_workers):
    with Ours(Computed(3, is_blurred_natively), num_workers=num_workers, exact=exact) as loader:
        assert [bool(each) for each in loader] == [True] * 3


def test_verify_finds_no_difference_in_the_blur():
    assert verify(Computed(3, lambda index: v1.GaussianBlur(23)(opened(FILE))))
