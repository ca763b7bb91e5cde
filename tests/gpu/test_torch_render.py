"""`render=` through the whole loader."""

import dataclasses
import random
import threading

import pytest
from gpu_support import DEVICE, on_cpu, random_jpeg, torch
from gpu_support import every_address_is_checked as every_address_is_checked
from gpu_support import pytestmark as pytestmark
from PIL import Image
from support import MEAN, STD, count_warnings, encode, photo, shmloader
from torch_support import Ours, Theirs, assert_same, passes_in_a_fork
from torchvision import datasets, transforms
from torchvision.transforms import functional, v2

from shmloader import ImageFolder, OptionError, SampleError
from shmloader import transforms as T
from shmloader.torch import install, rendering, uninstall
from shmloader.torch.gpu import launch

COUNT = 6


def folder_of(root, files):
    for number, data in enumerate(files):
        (path := root / f"class{number % 2}" / f"{number}.jpg").parent.mkdir(exist_ok=True)
        path.write_bytes(data)
    return root


@pytest.fixture(scope="module")
def jpegs(tmp_path_factory):
    rng = random.Random(3)
    return folder_of(tmp_path_factory.mktemp("jpegs"), [random_jpeg(rng, 12) for _ in range(COUNT)])


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Of the six files, the GPU can decode two."""
    image, turned = photo(12, 9), Image.Exif()
    turned[0x0112] = 6
    sound = encode(image, "JPEG", quality=20)
    damaged = sound[:-12] + b"\xff\x00" * 5 + sound[-2:]
    files = [sound, encode(image, "PNG"), encode(image, "JPEG", progressive=True), damaged]
    files += [encode(image.convert("CMYK"), "JPEG"), encode(image, "JPEG", quality=9, exif=turned)]
    return folder_of(tmp_path_factory.mktemp("mixed"), files)


def classic(module=transforms, *more):
    steps = [module.RandomResizedCrop((6, 8)), module.RandomHorizontalFlip(), *more]
    return module.Compose([*steps, module.ToTensor(), module.Normalize(MEAN, STD)])


def epoch(loader):
    torch.manual_seed(1), random.seed(1)
    return list(map(on_cpu, loader))


def share_if_same(dataset, batch_size=COUNT, **options):
    """Compare with a loader that has no device, and return the GPU's share."""
    options = {"shuffle": True, "num_workers": 1} | options
    loader = Ours(dataset, batch_size, device=DEVICE, render="gpu", **options)
    found, expected = epoch(loader), epoch(Ours(dataset, batch_size, **options))
    assert_same(found, expected)
    leaves = map(torch.utils._pytree.tree_leaves, (found, expected))
    for ours, theirs in zip(*leaves, strict=True):
        assert not torch.is_tensor(ours) or ours.stride() == theirs.stride()
    return loader.stats().gpu_share


@pytest.mark.parametrize("num_workers", [0, 2])
def test_torchvisions_folder_is_rendered(jpegs, num_workers):
    assert share_if_same(datasets.ImageFolder(jpegs, classic()), num_workers=num_workers) == 1


@pytest.mark.parametrize(
    "ending",
    [
        [],
        [T.PILToTensor()],
        [T.ToTensor("float16", channels_last=True), T.Normalize(MEAN, STD)],
        [T.ToTensor("bfloat16"), T.RandomVerticalFlip()],
    ],
)
def test_our_datasets_are_rendered_to_every_type(jpegs, ending):
    steps = T.Compose([T.Resize((9, 9), "lanczos"), T.RandomCrop(7), *ending])
    assert share_if_same(ImageFolder(jpegs, steps)) == 1


def test_one_batch_mixes_jpegs_and_pixels(mixed):
    assert share_if_same(datasets.ImageFolder(mixed, classic())) == 2 / 6
    assert share_if_same(ImageFolder(mixed, classic(T))) == 1 / 6  # ours turns the last file


@pytest.mark.parametrize(
    "steps",
    [
        classic(transforms, transforms.RandAugment(), transforms.ColorJitter(0.5)),
        transforms.Compose([classic(), transforms.RandomErasing(1)]),
        T.Compose([T.Resize((5, 5)), T.Grayscale(), T.ToTensor()]),
        T.MultiCrop([classic(T)] * 2),
        T.MultiCrop([classic(T)]),
    ],
)
def test_other_steps_still_run_on_the_cpu(jpegs, steps):
    kind = datasets.ImageFolder if isinstance(steps, transforms.Compose) else ImageFolder
    assert share_if_same(kind(jpegs, steps)) == 0


@pytest.mark.filterwarnings("ignore:In epoch")
def test_errors_and_states_are_those_of_the_cpu(tmp_path):
    sound = encode(photo(8, 8), "JPEG", quality=5)
    dataset = ImageFolder(folder_of(tmp_path, [sound, sound[:-9], b"text", sound]), classic(T))

    def story(**options):
        with pytest.raises(SampleError) as caught:
            epoch(Ours(dataset, 4, num_workers=1, **options))
        told = [str(caught.value)]
        for on_error in ("skip", "replace"):
            loader = Ours(dataset, 4, num_workers=1, on_error=on_error, max_errors=9, **options)
            told += [epoch(loader), list(map(str, loader.errors)), loader.state_dict()]
        return told

    assert_same(story(device=DEVICE, render="gpu"), story())


class Own:
    def __init__(self, root, transform):
        self.paths, self.transform = sorted(root.glob("*/*")), transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, i):
        return self.transform(Image.open(self.paths[i]).convert("RGB")), i


def by_functions(image):
    return functional.normalize(functional.to_tensor(image.resize((5, 4))), MEAN, STD)


def as_diffusers(samples):
    images = torch.stack([image for image, _ in samples])
    return {"pixel_values": images.to(memory_format=torch.contiguous_format).float()}


V2 = v2.Compose(
    [
        v2.Resize((5, 6)),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(MEAN, STD),
    ]
)


@pytest.mark.parametrize(
    ("transform", "options"),
    [
        (by_functions, {}),
        (V2, {}),
        (classic(), {"collate_fn": as_diffusers}),
        (classic(), {"num_workers": 0}),
    ],
)
def test_a_users_own_dataset_is_rendered(jpegs, transform, options):
    assert share_if_same(Own(jpegs, transform), exact=True, **options) == 1


def test_a_folder_with_a_collate_fn_is_rendered(jpegs):
    assert share_if_same(datasets.ImageFolder(jpegs, classic()), collate_fn=as_diffusers) == 1


@dataclasses.dataclass
class Opaque:
    images: object


def test_tensors_that_the_transfer_cannot_find_are_computed_in_the_worker(jpegs):
    def collate(samples):
        return Opaque(torch.stack([image for image, _ in samples])), [image for image, _ in samples]

    options = {"num_workers": 1, "collate_fn": collate}
    ((opaque, rows),) = Ours(
        Own(jpegs, by_functions), COUNT, device=DEVICE, render="gpu", **options
    )
    assert type(opaque.images) is torch.Tensor and not opaque.images.is_pinned()
    assert_same(opaque.images, torch.stack([image for image, _ in Own(jpegs, by_functions)]))
    assert_same(on_cpu(rows), list(opaque.images))


def test_install_gives_pytorchs_batches(mixed):
    def compare():
        assert_same(found, epoch(Theirs(dataset, COUNT, True, num_workers=1)))

    dataset = Own(mixed, classic())
    install(device=DEVICE, render="gpu")
    try:
        found = epoch(Theirs(dataset, COUNT, True, num_workers=1))
    finally:
        uninstall()
    passes_in_a_fork(compare)


def test_run_passes_the_device_on(jpegs, tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import sys, torch\n"
        "from torchvision import datasets, transforms as T\n"
        "steps = [T.Resize((4, 4)), T.ToTensor(), lambda x: (x, type(x).__name__)]\n"
        "dataset = datasets.ImageFolder(sys.argv[1], T.Compose(steps))\n"
        "for (images, kinds), _ in torch.utils.data.DataLoader(dataset, 9, num_workers=1):\n"
        "    print(images.device.type, *set(kinds))\n"
    )
    done = shmloader("run", "--report", "--device", DEVICE, "--render", "gpu", script, jpegs)
    assert done.stdout == f"{DEVICE} DeferredTensor\n", done.stderr
    assert "decoded on the GPU: 100%" in done.stderr
    assert "needs a device" in shmloader("run", "--render", "gpu", script).stderr


@pytest.mark.parametrize("options", [{}, {"device": DEVICE}])
def test_nothing_is_deferred_unless_the_gpu_is_to_render(jpegs, options):
    ((kinds, _),) = Ours(Own(jpegs, lambda image: type(by_functions(image)).__name__), 9, **options)
    assert set(kinds) == {"Tensor"}


def wrong_pixels(data, headers, starts, out):
    out.fill_(7)
    return []


def no_memory(*arguments):
    raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize("fault", [wrong_pixels, no_memory])
@pytest.mark.parametrize("is_own", [False, True])
def test_a_fault_of_the_gpu_gives_one_warning_and_the_cpus_batches(
    jpegs, monkeypatch, fault, is_own
):
    calls = []
    monkeypatch.setattr(launch, "decode", lambda *given: calls.append(1) or fault(*given))
    dataset = (Own if is_own else datasets.ImageFolder)(jpegs, classic())
    loader = Ours(dataset, 1, num_workers=1, device=DEVICE, render="gpu")
    with pytest.warns(UserWarning, match="differ|out of memory") as caught:
        assert_same([epoch(loader), epoch(loader)], [epoch(Ours(dataset, 1, num_workers=1))] * 2)
    assert (count_warnings(caught, "The CPU decodes"), calls, loader.stats().gpu_share) == (
        1,
        [1],
        0,
    )


def test_auto_turns_to_the_gpu_while_the_loop_waits(jpegs, monkeypatch):
    monkeypatch.setattr(rendering, "_WINDOW", 0)
    dataset = datasets.ImageFolder(jpegs, classic())
    options = {"sampler": [0] * 8, "num_workers": 1, "batch_slots": 2, "read_slots": 1}
    loader, found = Ours(dataset, device=DEVICE, render="auto", **options), []
    torch.manual_seed(1)
    monkeypatch.setattr(rendering, "_WAITING", 0)
    for batch in loader:
        found.append(on_cpu(batch))
        for thread in threading.enumerate():
            thread.name == "shmloader-jit" and thread.join()
    assert_same(found, epoch(Ours(dataset, **options)))
    assert 0 < loader.stats().gpu_share < 1


def test_auto_tries_the_cpu_again_ever_more_rarely():
    def choices(rule, waits_on_cpu, steps):
        for _ in range(steps):
            rule.note(0.3 if waits_on_cpu and not rule.wants_gpu else 0.001, 0.6)
            yield rule.wants_gpu

    rule = rendering.WaitRule()
    assert not any(choices(rule, False, 100))
    assert 3 <= list(choices(rule, True, 1000)).count(False) <= 7
    assert not list(choices(rule, False, 600))[-1]


def test_render_is_checked(monkeypatch):
    for options in ({"render": "gpu"}, {"render": "fast", "device": DEVICE}):
        with pytest.raises(OptionError, match="render"):
            Ours([1], **options)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(OptionError, match="needs a CUDA device"):
        Ours([1], device="cpu", render="gpu")
    assert_same(list(Ours([1], device="cpu", render="auto")), [torch.tensor([1])])
