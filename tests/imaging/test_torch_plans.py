"""A stock Compose and torch's resize give torchvision's own results when they run as plans."""

import os
import random

import numpy as np
import pytest
from lazy_support import count_kernels, lazily, opened, outcome, plainly
from support import MEAN, STD, encode, photo
from torch_support import torch

# isort: split
from test_torch_lazy_tensors import described
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from shmloader.hooks import resize
from shmloader.hooks.moves import Move
from shmloader.imaging import engines

pytestmark = pytest.mark.skipif(not engines.HAS_JPEG, reason="needs the native engine")
needs_torchs_filters = pytest.mark.skipif(
    not engines.HAS_JPEG or not resize.filter_named("bilinear"), reason="torch resizes in floats"
)

CASES = int(os.environ.get("PLAN_CASES", 300))
FILTERS = list(map(InterpolationMode, ["bilinear"] * 3 + ["bicubic"] * 2 + ["lanczos", "nearest"]))


def random_move(rng, package):
    def size():
        return rng.choice([rng.randint(14, 50), (rng.randint(14, 50), rng.randint(14, 50))])

    mode, fill = rng.choice(FILTERS), rng.choice([0, 0, 9, (1, 2, 3)])
    padding = rng.choice([None, None, 3, (1, 4), (0, 1, 2, 3)])
    padding_mode = rng.choice(["constant", "constant", "reflect", "edge", "symmetric"])
    scale, ratio = rng.choice([((0.08, 1.0), (0.75, 4 / 3)), ((0.9, 2.0), (0.3, 3.5))])
    return rng.choice(
        [
            lambda: package.Resize(size(), mode, antialias=rng.random() < 0.95),
            lambda: package.RandomResizedCrop(size(), scale, ratio, mode),
            lambda: package.RandomCrop(size(), padding, rng.random() < 0.4, fill, padding_mode),
            lambda: package.CenterCrop(size()),
            lambda: package.RandomHorizontalFlip(rng.random()),
            lambda: package.RandomVerticalFlip(),
        ]
    )()


def random_case(rng):
    """Return a Compose, and a function that makes its input."""
    package, given = rng.choice([v1, v2, v2]), photo(rng.randint(14, 90), rng.randint(14, 90))

    def moves(most):
        return [random_move(rng, package) for _ in range(rng.randint(0, most))]

    dtype = rng.choice([torch.float32] * 4 + [torch.bfloat16, torch.float64, torch.uint8])
    floats = v2.ToDtype(dtype, scale=True) if package is v2 else v1.ConvertImageDtype(dtype)
    ending = [floats, package.Normalize(MEAN, STD, rng.random() < 0.2)][: rng.choice([0, 1, 2, 2])]
    firsts = [[v2.ToImage()], [v2.PILToTensor()]] if package is v2 else [[v1.PILToTensor()]]
    if rng.random() < 0.4:
        pixels, kind = np.array(given), rng.choice([torch.Tensor, tv_tensors.Image])
        form = rng.choice([lambda t: t, lambda t: t, torch.Tensor.contiguous, lambda t: t[..., 1:]])
        steps = [*moves(3), *rng.choice([[], firsts[0]]), *ending, random_move(rng, package)]
        steps = steps[: len(steps) - (rng.random() < 0.8)] or [floats]
        tensor = form(torch.from_numpy(pixels).permute(2, 0, 1))
        return package.Compose(steps), lambda: tensor.as_subclass(kind)
    if package is v1 and rng.random() < 0.7:
        steps = [*moves(3), v1.ToTensor(), *ending[1:]]
    else:
        steps = [*moves(2), *rng.choice(firsts), *moves(3), *ending]
    data = encode(
        given.convert(rng.choice(["RGB"] * 4 + ["L"])), rng.choice(["JPEG", "PNG", "BMP"])
    )
    mode = rng.choice(["RGB"] * 9 + ["L"])
    return package.Compose(steps), lambda: opened(data).convert(mode)


def four_calls(transform, make_input, seed):
    torch.default_generator.manual_seed(seed)
    results = [outcome(lambda: described(transform(make_input()))) for _ in range(4)]
    return results, torch.rand(1).item()


@pytest.fixture
def planned(monkeypatch):
    """The moves that have run in a plan."""
    calls, move = [], Move.before_resize
    monkeypatch.setattr(Move, "before_resize", lambda *a: calls.append(a[1]) or move(*a))
    return calls


@pytest.mark.slow
def test_random_composes_give_the_same_tensors_strides_draws_and_errors(planned):
    for seed in range(CASES):
        case = *random_case(random.Random(seed)), seed
        assert lazily(four_calls, *case) == four_calls(*case), case
    assert len(planned) > CASES


@pytest.mark.parametrize("package", [v1, v2])
def test_a_random_crop_before_another_step_gives_the_same_image(package, planned):
    def described_image(image):
        return type(image), image.mode, image.size, image.info, image.tobytes()

    rng, data = random.Random(0), encode(photo(61, 47), "JPEG", dpi=(9, 9))
    inputs = [lambda: opened(data), lambda: opened(data).convert("RGB"), lambda: photo(30, 40)]
    inputs += [lambda: opened(data).resize((40, 50)), lambda: opened(data).convert("L")]
    for seed in range(CASES // 5):
        moves = [package.RandomResizedCrop(20), package.RandomHorizontalFlip()]
        moves.insert(rng.randint(0, 2), random_move(rng, package))
        case = package.Compose([*moves[: rng.randint(1, 3)], described_image]), rng.choice(inputs)
        assert lazily(four_calls, *case, seed) == four_calls(*case, seed), case
    assert planned


def test_a_move_may_change_between_samples(planned):
    def results():
        size, crop = [20, 30], v1.RandomCrop(18)
        transform = v1.Compose([v1.Resize(size), crop, v1.ToTensor()])
        changes = [
            lambda: size.reverse(),
            lambda: setattr(crop, "size", (17, 19)),
            lambda: crop.register_forward_hook(lambda *given: given[2].rotate(9)),
            lambda: transform.transforms.pop(1),
            lambda: transform.transforms.insert(0, v1.RandomVerticalFlip(1)),
        ]
        return [(four_calls(transform, lambda: photo(40, 50), 0), bool(do())) for do in changes]

    assert lazily(results) == results() and planned


def test_an_earlier_step_may_change_a_later_one():
    def results():
        def change(image):
            resize.size, normalize.mean = [20, next(numbers)], [next(numbers) / 99]
            return image

        numbers, resize, normalize = iter(range(20, 99)), v1.Resize(20), v1.Normalize([0], [1])
        transform = v1.Compose([change, resize, v1.ToTensor(), normalize])
        return four_calls(transform, lambda: photo(40, 50), 0)

    assert lazily(results) == results()


def test_the_default_dtype_may_change_after_a_plan_is_made():
    def results():
        transform = v1.Compose([v1.RandomResizedCrop(20), v1.ToTensor()])
        first = four_calls(transform, lambda: photo(40, 50), 0)
        torch.set_default_dtype(torch.float64)
        try:
            return first, four_calls(transform, lambda: photo(40, 50), 0)
        finally:
            torch.set_default_dtype(torch.float32)

    assert lazily(results) == results()


def test_v2_pads_with_the_fill_that_it_was_made_with():
    crop = v2.RandomCrop(60, padding=20, fill=3)
    crop.fill = 200
    case = v2.Compose([crop, v2.ToImage()]), lambda: photo(40, 50), 0
    assert lazily(four_calls, *case) == four_calls(*case)


@needs_torchs_filters
@pytest.mark.slow
def test_the_resize_of_a_tensor_has_torchs_bytes_and_strides(monkeypatch):
    counts, rng = count_kernels(monkeypatch, ["render"]), random.Random(0)
    forms = [lambda t: t, torch.Tensor.contiguous, lambda t: t[:, 1:], lambda t: t[..., 1:]]
    forms += [lambda t: t.contiguous()[:, 1:, 2:], lambda t: t.mT, lambda t: t[..., ::2]]
    forms += [lambda t: t[None], lambda t: t[:1], lambda t: t[:1].expand(3, -1, -1)]
    for _ in range(CASES):
        sides = [rng.choice([rng.randint(1, 9), rng.randint(3, 300)]) for _ in range(4)]
        pixels = np.random.default_rng(sides).integers(0, 256, (*sides[:2], 3), np.uint8)
        tensor = rng.choice(forms)(torch.from_numpy(pixels).permute(2, 0, 1))
        call = v2.Resize(sides[2:], rng.choice(FILTERS), antialias=rng.random() < 0.9)

        def run(way, call=call, tensor=tensor):
            return outcome(lambda: described(way(call, tensor)))

        assert run(lazily) == run(plainly), (call, tensor.shape, tensor.stride())
    assert counts["render"] > CASES / 5


def test_a_plan_leaves_its_input_and_its_result_resizable():
    tensor = torch.zeros(3, 20, 20, dtype=torch.uint8)
    steps = v2.Compose([v2.Resize(16), v2.ToDtype(torch.float32, scale=True)])
    for each in lazily(lambda: [steps(tensor), steps(tensor), v2.Resize(9)(tensor), tensor]):
        assert each.untyped_storage().resizable()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.slow
def test_torchscript_compiles_the_original_resize():
    tensor = torch.from_numpy(np.array(photo(40, 30))).permute(2, 0, 1)
    ours = lazily(lambda: torch.jit.script(v2.functional.resize_image)(tensor, [9, 8]))
    assert torch.equal(ours, v2.functional.resize_image(tensor, [9, 8]))
