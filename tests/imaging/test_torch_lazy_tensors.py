"""The hooks in torchvision give its own tensors and errors."""

import zlib

import numpy as np
import pytest
from lazy_support import lazily, opened, outcome, plainly
from support import MEAN, STD, encode, photo
from torch_support import torch

# isort: split
import torchvision
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import functional as F
from torchvision.transforms import v2

from shmloader.hooks import registry
from shmloader.imaging import engines

pytestmark = pytest.mark.skipif(not engines.HAS_JPEG, reason="needs the native engine")

PHOTO = photo(61, 47)
JPEG = encode(PHOTO, "JPEG")
FILES = [JPEG, encode(PHOTO.convert("L"), "JPEG"), encode(PHOTO, "BMP"), JPEG[:-300]]
FILES += [encode(PHOTO.convert(mode), "PNG") for mode in ("RGB", "L", "P", "RGBA", "1")]
FILES += [encode(photo(*size), "PNG") for size in ((1, 9), (9, 1), (3, 3), (2, 2))]


def floats(dtype=torch.float32):
    return [v2.ToImage(), v2.ToDtype(dtype, scale=True)]


FUSED = {
    "v1": v1.Compose([v1.RandomResizedCrop(20), v1.ToTensor(), v1.Normalize(MEAN, STD)]),
    "v1 in place": v1.Compose([v1.ToTensor(), v1.Normalize(0.5, 0.25, inplace=True)]),
    "v1 of tensors": v1.Compose([v1.ToTensor(), v1.Normalize(torch.tensor(MEAN), np.array(STD))]),
    "v1 bytes": v1.Compose([v1.RandomHorizontalFlip(), v1.PILToTensor()]),
    "v1 half": v1.Compose([v1.PILToTensor(), v1.ConvertImageDtype(torch.float16)]),
    "v1 erased": v1.Compose([v1.ToTensor(), v1.RandomErasing(1), v1.Normalize([0.5], [0.3])]),
    "v1 nested": v1.Compose([v1.Compose([v1.Resize(9), v1.ToTensor()]), v1.Normalize(MEAN, STD)]),
    "v1 alone": v1.ToTensor(),
    "functional": lambda image: F.normalize(F.to_tensor(F.resize(image, 20)), [0.4], [0.3]),
    "v2": v2.Compose([v2.RandomResizedCrop(20), *floats(), v2.Normalize(MEAN, STD)]),
    "v2 pure": v2.Compose([*floats(), v2.Normalize([0.5], [0.5]), v2.ToPureTensor()]),
    "v2 bfloat": v2.Compose([*floats(torch.bfloat16), v2.Normalize(MEAN, STD)]),
    "v2 double": v2.Compose(floats(torch.float64)),
    "v2 long": v2.Compose([v2.PILToTensor(), v2.ToDtype(torch.int64)]),
    "v2 by type": v2.Compose([v2.ToImage(), v2.ToDtype({tv_tensors.Image: torch.float32}, True)]),
}
PAIRED = v2.Compose([v2.RandomCrop(2), *floats()])
OTHERS = {
    "weights": torchvision.models.ResNet18_Weights.DEFAULT.transforms(),
    "with a label": lambda image: PAIRED(image, 3),
    "with a mask": lambda image: PAIRED({"image": image, "mask": image.convert("L")}),
    "v2 functional": lambda image: v2.functional.to_image(v2.functional.resize(image, [9, 8])),
    "bytes normalized": lambda image: F.normalize(F.pil_to_tensor(image).float(), [9], [7]),
    "augmented": v1.Compose([v1.RandAugment(), v1.ColorJitter(0.4, 0.4, 0.4, 0.1), v1.ToTensor()]),
    "zero deviation": v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, (1, 0, 1))]),
    "two means": v1.Compose([v1.ToTensor(), v1.Normalize((0, 1), (1, 1))]),
    "words": v1.Compose([v1.ToTensor(), v1.Normalize(["0.5"], ["one"])]),
    "not floats": v1.Compose([v1.PILToTensor(), v1.Normalize(MEAN, STD)]),
    "twice": v1.Compose([v1.ToTensor(), v1.ToTensor()]),
    "mean image": v1.Compose([v1.ToTensor(), v1.Normalize(torch.rand(3, 47, 61), STD)]),
}


def described(value):
    if isinstance(value, torch.Tensor):
        bits = value.as_subclass(torch.Tensor).reshape(-1).view(torch.uint8).numpy()
        return type(value), value.dtype, value.shape, value.stride(), zlib.crc32(bits)
    if isinstance(value, dict):
        return described(tuple(value.items()))
    return list(map(described, value)) if isinstance(value, tuple) else value


def assert_same_both_ways(transform, data=JPEG):
    results = []
    for way in (plainly, lazily):
        torch.manual_seed(0)
        results.append((outcome(way, lambda: described(transform(opened(data)))), torch.rand(1)))
    assert results[1] == results[0]


@pytest.fixture
def look_ups(monkeypatch):
    calls, look_up = [], engines.kernels.look_up
    monkeypatch.setattr(engines.kernels, "look_up", lambda *given: calls.append(look_up(*given)))
    return calls


@pytest.mark.parametrize("name", FUSED | OTHERS)
def test_a_transform_gives_the_same_tensors_draws_and_errors(name, look_ups):
    for data in FILES:
        assert_same_both_ways((FUSED | OTHERS)[name], data)
    assert look_ups or name in OTHERS


def test_a_step_may_change_between_samples():
    transform = v1.Compose([v1.ToTensor(), step := v1.Normalize([*MEAN], torch.tensor(STD))])
    assert_same_both_ways(transform)
    step.mean[0] = 0.1
    assert_same_both_ways(transform)
    step.std.mul_(2)
    assert_same_both_ways(transform)
    transform.transforms.pop()
    assert_same_both_ways(transform)


def test_the_default_dtype_counts():
    assert_same_both_ways(FUSED["v1"])
    torch.set_default_dtype(torch.float64)
    try:
        assert_same_both_ways(FUSED["v1"])
    finally:
        torch.set_default_dtype(torch.float32)


def noisy(tensor):
    return tensor + torch.rand(tensor.shape)


@pytest.mark.parametrize("package", [v1, v2])
@pytest.mark.parametrize(
    "change", ["subclass", "class", "instance", "function", "hook", "pre-hook", "global hook"]
)
def test_a_changed_step_runs_as_it_is(monkeypatch, request, package, change):
    step, functions = package.Normalize(MEAN, STD), package.functional
    transform = package.Compose([*(floats() if package is v2 else [v1.ToTensor()]), step])
    assert_same_both_ways(transform)  # its table is now known
    forward = {"forward": lambda self, tensor: noisy(tensor)}
    if change == "subclass":
        step.__class__ = type("Normalize", (package.Normalize,), forward)
    elif change == "class":
        monkeypatch.setattr(package.Normalize, "forward", forward["forward"])
    elif change == "instance":
        step.forward = noisy
    elif change == "function":
        owner, name = (functions, "normalize") if package is v1 else (functions, "to_image")
        monkeypatch.setattr(owner, name, lambda *given, **_: torch.rand(3, 2, 256))
    elif change == "hook":
        step.register_forward_hook(lambda module, given, result: noisy(result))
    elif change == "pre-hook":
        step.register_forward_pre_hook(lambda module, given: noisy(*given))
    else:
        register = torch.nn.modules.module.register_module_forward_hook
        handle = register(lambda module, _, result: noisy(result) if module is step else None)
        request.addfinalizer(handle.remove)
    assert_same_both_ways(transform)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.slow
def test_torchscript_compiles_the_originals():
    def scripted(image):
        steps = torch.nn.Sequential(v1.ConvertImageDtype(torch.float32), v1.Normalize(MEAN, STD))
        return torch.jit.script(steps)(F.pil_to_tensor(image))

    ours = lazily(scripted, opened(JPEG))  # first, because TorchScript keeps what it has compiled
    assert torch.equal(ours, scripted(opened(JPEG)))


@pytest.mark.parametrize("version", ["0.15.2", "1.0.0"])
def test_the_hooks_stay_off_in_another_torchvision(monkeypatch, look_ups, version):
    monkeypatch.setattr(torchvision, "__version__", version)
    assert_same_both_ways(FUSED["v1"])
    assert not look_ups and f"not made for torchvision {version}" in registry.explain()[1]


def test_the_hooks_stay_off_if_a_function_is_replaced(monkeypatch, look_ups):
    monkeypatch.setattr(F, "to_tensor", lambda image: noisy(F.pil_to_tensor(image)))
    assert_same_both_ways(FUSED["v1"])
    assert not look_ups and "functional.to_tensor has been replaced" in registry.explain()[1]


def test_the_hooks_are_gone_afterwards():
    def functions():
        return v1.Compose.__call__, v2.Compose.forward, F.to_tensor, F.F_t.normalize

    before = functions()
    assert set(lazily(functions)).isdisjoint(before) and functions() == before
