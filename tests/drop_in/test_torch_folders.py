"""A stock torchvision ImageFolder runs natively, and gives what torchvision gives."""

import shutil
import warnings

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import MEAN, SHARED, STD, augment, mapping_of, needs_shared, photo
from torch_support import Ours, assert_same, both_give, torch

import shmloader
from shmloader import OptionError, SampleError
from shmloader.imaging import engines

from torchvision import datasets, transforms as v1  # isort: skip
from torchvision.transforms import v2  # isort: skip

pytestmark = pytest.mark.skipif(not engines.HAS_KERNELS, reason="the native engine is not built")
BICUBIC = v1.InterpolationMode.BICUBIC
data = torch.utils.data


def stock(root, *steps, **options):
    return datasets.ImageFolder(root, v1.Compose(list(steps)), **options)


def usual(m=v1):
    return [m.Resize(30), m.CenterCrop(24), m.PILToTensor(), m.ConvertImageDtype(torch.float32)]


def floats():
    return v2.ToDtype(torch.float32, scale=True)


# The steps, and how many steps do not run natively.
RECIPES = {
    "v1": (lambda: [*usual()[:2], v1.ToTensor(), v1.Normalize(MEAN, STD)], 0),
    "v2": (lambda: [*usual(v2), v2.Normalize(MEAN, STD, True)], 0),
    "bytes": (lambda: [v1.Resize((9, 70), BICUBIC), v1.PILToTensor()], 0),
    "nested": (lambda: [v2.Compose([v1.Compose(usual()), v2.RandomVerticalFlip(1)])], 0),
    "tensor first": (
        lambda: [v2.ToImage(), v2.ToDtype(torch.uint8), v2.Resize(28), v2.CenterCrop(40), floats()],
        0,
    ),
    "v1 on bytes": (lambda: [v1.PILToTensor(), v1.Resize((20, 20))], 1),
    "central fallback": (lambda: [v2.RandomResizedCrop(11, (5, 6)), v2.ToImage()], 0),
    "v1 padding": (
        lambda: [v1.Resize((8, 8)), v1.RandomCrop((14, 12), (1, 2, 3, 4), fill=7), v1.ToTensor()],
        0,
    ),
    "v2 padding": (
        lambda: [
            v2.Resize((8, 8)),
            v2.RandomCrop((14, 12), (1, 2, 3, 4), padding_mode="edge"),
            v2.ToImage(),
        ],
        0,
    ),
    "after a Lambda": (lambda: [v1.Lambda(ImageOps.mirror), *usual()], 1),
    "grey": (lambda: [v1.Grayscale(), *usual(), v1.Normalize(0.5, 0.5)], 1),
    "between": (lambda: [*usual()[:2], v1.RandomInvert(1), v1.ToTensor()], 1),
    "last": (lambda: [*usual(), v1.Lambda(lambda x: [x.double(), x.flip(1)])], 1),
    "ten crops": (
        lambda: [
            v1.Resize(30),
            v1.TenCrop(9),
            lambda crops: torch.stack([*map(v1.ToTensor(), crops)]),
        ],
        2,
    ),
    "resized floats": (lambda: [v1.ToTensor(), v1.Resize((9, 9))], 1),
    "no antialiasing": (lambda: [v2.ToImage(), v2.Resize((9, 9), antialias=False)], 1),
    "bicubic bytes": (lambda: [v2.ToImage(), v2.Resize((9, 9), BICUBIC)], 0),
    "padded after Normalize": (
        lambda: [*usual(), v1.Normalize(MEAN, STD), v1.CenterCrop(30)],
        1,
    ),
    "unscaled": (lambda: [*usual(v2)[:3], v2.ToDtype(torch.float32)], 1),
    "half": (lambda: [*usual()[:3], v1.ConvertImageDtype(torch.float16)], 1),
}


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("recipe", RECIPES)
def test_deterministic_steps_match_torchvision(folder, recipe, num_workers):
    steps, left = RECIPES[recipe]
    options = {"batch_size": 5, "shuffle": True, "num_workers": num_workers, "epochs": 1}
    loader = both_give(stock(folder, *steps()), draws=True, **options)
    assert "decoded natively" in loader.explain()
    assert loader.explain().count("runs as it is") == left


@needs_shared
@pytest.mark.parametrize("recipe", ["v1", "tensor first"])
def test_so_they_do_on_real_photos(recipe):
    steps, _ = RECIPES[recipe]
    dataset = stock(SHARED / "imagenet-sample", *steps())
    both_give(dataset, batch_size=50, num_workers=2, epochs=1)


@pytest.mark.parametrize("steps", [[], [v2.ToImage()], [v1.Resize(20), v1.ToTensor()]], ids=str)
def test_samples_of_any_type_and_size_come_as_they_would(folder, steps):
    dataset = stock(folder, *steps, target_transform=str)
    as_arrays = lambda rows: [(type(x).__name__, np.asarray(x), y) for x, y in rows]  # noqa: E731
    both_give(dataset, batch_size=3, collate_fn=as_arrays, num_workers=1, epochs=1)
    if steps:
        both_give(dataset, batch_size=None, num_workers=1, epochs=1)


@pytest.mark.parametrize("collate_fn", [None, lambda rows: data.default_collate(rows)])
def test_subsets_concatenations_and_edited_sample_lists(folder, collate_fn):
    one, other = stock(folder, *usual()), stock(folder, *usual())
    other.samples = [(path, label + 10) for path, label in other.samples[::2]]
    parts = [data.Subset(one, torch.tensor([5, -1, 2])), data.Subset(one, []), other]
    dataset = data.random_split(data.ConcatDataset(parts), [12, 3])[0]
    options = {"batch_size": 4, "shuffle": True, "num_workers": 2, "collate_fn": collate_fn}
    loader = both_give(dataset, **options)
    assert (loader.stats().read_ring is not None) == (collate_fn is None)


def test_each_part_keeps_its_own_transform(folder):
    dataset = stock(folder, *usual()) + stock(folder, v1.RandomHorizontalFlip(1), *usual())
    both_give(dataset, batch_size=8, shuffle=True, num_workers=2, epochs=1, draws=True)


@pytest.mark.parametrize(
    "first", [[], [ImageOps.exif_transpose], [v1.Resize(40), ImageOps.exif_transpose]]
)
def test_exif_and_sixteen_bits_mean_what_they_do_in_torchvision(tmp_path, first):
    (tmp_path / "a").mkdir()
    (exif := Image.Exif())[0x0112] = 6
    photo(50, 30).save(tmp_path / "a/turned.jpg", exif=exif)
    photo(50, 30).save(tmp_path / "a/turned.png", exif=exif)
    photo(50, 30).save(tmp_path / "a/unlisted.gif")
    Image.fromarray(np.arange(1500, dtype=np.uint16).reshape(30, 50)).save(tmp_path / "a/deep.png")
    both_give(stock(tmp_path, *first, *usual()), batch_size=3, num_workers=1)


def test_what_may_behave_differently_runs_unchanged(folder, monkeypatch):
    class Inverted(datasets.ImageFolder):
        def __getitem__(self, i):
            return 1 - super().__getitem__(i)[0]

    class Halved(v1.Resize):
        def forward(self, image):
            return super().forward(image).point(lambda level: level // 2)

    def check(dataset, reason):
        assert reason in both_give(dataset, batch_size=9, epochs=1).explain()

    check(Inverted(folder, v1.Compose(usual())), "loads in its own way")
    check(stock(folder, *usual(), loader=lambda path: photo(30, 30)), "loader of its own")
    check(stock(folder, Halved(30), *usual()[1:]), "Halved: runs as it is")
    for change in (
        lambda step: setattr(step, "forward", lambda image: photo(30, 30)),
        lambda step: step.register_forward_hook(lambda *_: photo(30, 30)),
        lambda step: setattr(step, "new_argument", 1),
        lambda step: monkeypatch.setattr(v1.Resize, "forward", lambda *_: photo(30, 30)),
    ):
        change((steps := usual())[0])
        check(stock(folder, *steps), "Resize: runs as it is")
    monkeypatch.setattr(datasets.folder, "pil_loader", lambda path: photo(30, 30))
    check(stock(folder, *usual()), "loader of its own")


def test_one_option_turns_it_off(folder):
    loader = Ours(dataset := stock(folder, *usual()), 23, num_workers=1, native=False)
    assert_same(next(iter(loader))[0], torch.stack([image for image, _ in dataset]))
    assert "native=False" in loader.explain() and loader.stats().read_ring is None


def test_manual_seed_governs_native_and_other_augmentation(folder):
    def run(seed, **options):
        torch.manual_seed(seed)
        steps = v1.RandomResizedCrop(16), v1.RandAugment(), v1.ToTensor(), v1.RandomErasing()
        with Ours(stock(folder, *steps), 8, **options) as loader:
            assert "made by row" in loader.explain()
            return [torch.cat([x for x, _ in loader]).tolist() for _ in range(2)]

    first = run(1)
    assert first == run(1, num_workers=2) == run(1, num_workers=1, cache="1GB") != run(2)
    assert first[0] != first[1]


def test_a_transform_changed_between_epochs_or_in_a_worker_is_followed(folder):
    def shrink(_):
        data.get_worker_info().dataset.transform.transforms[1] = v1.CenterCrop(5)

    loader = Ours(dataset := stock(folder, *usual()), 4, num_workers=1, cache="1GB")
    for size in (24, 12):
        dataset.transform.transforms[1] = v1.CenterCrop(size)
        assert {x.shape[-1] for x, _ in loader} == {size}
    assert next(iter(Ours(dataset, num_workers=1, worker_init_fn=shrink)))[0].shape[-1] == 5


def test_a_bad_file_is_an_oserror_that_names_it(folder, tmp_path):
    root = shutil.copytree(folder, tmp_path / "copy")
    (root / "class1/04.png").write_text("<html>")
    with pytest.raises(OSError, match=r"04\.png") as caught:
        list(Ours(stock(root, *usual()), 4, num_workers=1))
    assert isinstance(caught.value, SampleError)
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        assert sum(len(y) for _, y in Ours(stock(root, *usual()), 4, on_error="skip")) == 22


def test_our_own_imagefolder_works_too(folder):
    loader = Ours(shmloader.ImageFolder(folder, augment()), 4, num_workers=2)
    images, labels = next(iter(loader))
    assert (images.shape, labels.dtype) == ((4, 3, 16, 16), torch.int64)
    assert loader.stats().read_ring


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", ["v1", "tensor first", "between", "bytes", "last"])
def test_batches_arrive_on_the_device(folder, device, recipe):
    dataset = stock(folder, *RECIPES[recipe][0]())
    expected = list(Ours(dataset, 2))
    with Ours(dataset, 2, num_workers=2, device=device, persistent_workers=True) as loader:
        for _ in range(2):
            batches = list(loader)
            torch.testing.assert_close(batches, expected, check_device=False)
    assert batches[0][1].device.type == device
    assert ("sent uint8" in loader.explain()) == (recipe not in ("bytes", "last"))


@pytest.mark.parametrize("device", DEVICES)
def test_the_batch_that_is_on_its_way_is_not_counted_as_delivered(folder, device):
    loader = Ours(stock(folder, *usual()), 4, num_workers=1, device=device)
    next(batches := iter(loader))
    assert loader.state_dict()["batches"] == 1 and len(list(batches)) == 5


@pytest.mark.gpu
def test_pinned_batches_are_pytorchs_own_memory(folder):
    images, _ = next(iter(Ours(stock(folder, *usual()), 4, num_workers=1, pin_memory=True)))
    file, _ = mapping_of(images.numpy())
    assert images.is_pinned() and not file.startswith(("/dev/shm/", "/memfd:shmloader"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs there to be no GPU")
def test_without_a_gpu_cuda_is_refused_and_pinning_warns():
    with pytest.raises(OptionError, match="no GPU"):
        Ours([1], device="cuda")
    with pytest.warns(UserWarning, match="pin_memory"):
        assert next(iter(Ours([1], pin_memory=True))).tolist() == [1]


def test_labels_and_files_that_change_behind_the_loader_are_followed(folder):
    def shift(_):
        data.get_worker_info().dataset.target_transform = lambda label: label + 10

    dataset = stock(folder, *usual())
    assert next(iter(Ours(dataset, num_workers=1, worker_init_fn=shift)))[1] == 10
    with Ours(dataset, 23, num_workers=1, cache="1GB") as loader:
        [(before, _)] = loader
        dataset.samples.reverse()
        assert_same(next(iter(loader))[0], before.flip(0))


def test_persistent_workers_and_the_device_agree_on_who_normalises(folder):
    dataset = stock(folder, *usual(), v1.Normalize(MEAN, STD))
    with Ours(dataset, 23, num_workers=1, persistent_workers=True, device="cpu") as loader:
        expected = list(loader)
        dataset.transform.transforms.append(v1.RandomErasing(0))
        assert_same(list(loader), expected)
        dataset.transform.transforms.pop()
        assert_same(list(loader), expected)


def test_a_batch_size_that_grows_within_an_epoch_is_explained(folder):
    batches = iter(loader := Ours(stock(folder, *usual()), 2))
    loader.batch_sampler.batch_size = 3
    with pytest.raises(OptionError, match="native=False"):
        list(batches)
