"""A run of JPEGs in one native call gives the bytes that the Python steps give."""

import random
import struct
import time

import numpy as np
import pytest
from PIL import Image
from reference import FILTERS, exif, jpeg, needs_native
from support import MEAN, STD, augment, encode, epochs, photo

from shmloader import (
    DataLoader,
    ImageFolder,
    ImageList,
    SampleError,
    SequentialLoader,
    decode_image,
)
from shmloader import transforms as T
from shmloader.imaging import engines, native, pillow, runs
from shmloader.imaging.jpeg import EntryPoints
from shmloader.imaging.planned import PlannedImage
from shmloader.pipeline.ipc.status_table import WorkerStatusTable
from shmloader.transforms.compose import program_of

pytestmark = needs_native
FILE = encode(photo(60, 50), "JPEG")


def in_a_run(files, steps, like, seed=0, table=None, exif_transpose=True):
    """Each file's array, or None if the run has left it out."""
    program, rows = program_of(steps), np.zeros((len(files), *like.shape), like.dtype)
    samples = [(file, seed, 100 + row, rows[row], EntryPoints()) for row, file in enumerate(files)]
    status = (table or WorkerStatusTable(1)).entry(0)
    loaded = runs.load(samples, program, runs.size_of(program, rows), status, exif_transpose)
    return [row if pixels else None for row, pixels in zip(rows, loaded, strict=True)]


def random_steps(rng):
    def size(most=60):
        return rng.choice([rng.randint(1, most), (rng.randint(1, most), rng.randint(1, most))])

    resample, low = rng.choice(FILTERS), rng.uniform(0.05, 3)
    resize = rng.choice(
        [
            T.Resize(size(), resample),
            T.Resize(30, resample, max_size=rng.randint(31, 70)),
            T.RandomResizedCrop(size(), interpolation=resample),
            T.RandomResizedCrop(size(), sorted([low / 3, rng.random()]), (low, 3), resample),
        ]
    )
    flips = [T.RandomHorizontalFlip(rng.random()), T.RandomVerticalFlip()]
    crops = [T.CenterCrop(size(30)), T.RandomCrop(size(30), pad_if_needed=True)]
    floats = T.ToTensor(rng.choice(["float32", "float16"]), channels_last=rng.random() < 0.3)
    ending = rng.choice(
        [[T.PILToTensor()], [floats], [floats, T.Normalize(MEAN, STD), flips[0]], []]
    )
    return T.Compose([*rng.sample([resize, *flips, *crops], rng.randint(1, 5)), *ending])


@pytest.mark.parametrize("pillow_version", [(10, 0), (12, 2), (13, 0)])
def test_random_steps_give_the_bytes_of_the_python_steps(pillow_version, monkeypatch):
    monkeypatch.setattr(native, "PILLOW", pillow_version)
    padded, pixels = [], PlannedImage.pixels
    monkeypatch.setattr(PlannedImage, "pixels", lambda self: padded.append(1) or pixels(self))
    rng, compared = random.Random(pillow_version[0]), 0
    sizes = [(rng.randint(20, 130), rng.randint(20, 130)) for _ in range(20)] + [(3, 400), (1, 1)]
    files = [jpeg(photo(*size), rng.choice(["4:2:0", "4:4:4", "grey"])) for size in sizes]
    for _ in range(500):
        file, steps, seed = (
            rng.choice(files),
            random_steps(rng),
            rng.getrandbits(rng.choice([20, 64])),
        )
        random.seed(seed)
        padded.clear()
        expected = decode_image(file, steps)
        (ours,) = in_a_run([file], steps, expected, seed)
        assert (ours is None) == bool(padded), steps
        if ours is not None:
            assert ours.tobytes() == expected.tobytes(), steps
            compared += 1
    assert compared > 300


def test_many_draws_follow_pythons_generator():
    steps = T.Compose([T.RandomResizedCrop((50, 60), (2, 3), (1, 2))] * 31 + [T.RandomCrop(9)])
    file = encode(photo(60, 50), "JPEG")
    random.seed(2**63)
    expected = decode_image(file, steps)
    np.testing.assert_array_equal(in_a_run([file], steps, expected, 2**63)[0], expected)


def test_a_run_leaves_out_what_it_cannot_do(monkeypatch):
    steps, like = T.Resize(25), np.empty((25, 30, 3), np.uint8)
    turned = encode(photo(60, 50), "JPEG", exif=exif(3))
    others = [b"", encode(photo(60, 50), "PNG"), FILE[:-50], encode(photo(50, 50), "JPEG"), turned]
    loaded = in_a_run([FILE, *others, FILE], steps, like)
    assert [row is not None for row in loaded] == [True, *[False] * len(others), True]
    assert in_a_run([turned], steps, like, exif_transpose=False)[0] is not None
    assert in_a_run([FILE], T.Compose([T.Resize(40), steps]), like) == [None]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2999)
    assert in_a_run([FILE], steps, like) == [None]


def test_a_run_shows_its_current_task_and_when_that_began():
    table, before = WorkerStatusTable(1), time.monotonic()
    in_a_run([FILE] * 3, T.Resize(25), np.empty((25, 30, 3), np.uint8), table=table)
    task_id, began = table.current(0)
    assert task_id == 102 and before <= began <= time.monotonic()


class OwnCrop(T.CenterCrop):
    def __call__(self, image):
        return image


@pytest.mark.parametrize(
    "steps",
    [
        [OwnCrop(8)],
        [np.asarray],
        [T.RandomCrop(8, padding=1)],
        [T.ColorJitter(0.2)],
        [T.ToTensor(), T.CenterCrop(8)],
        [T.ToTensor(), T.Normalize(0.1, 0.2), T.Normalize(0.1, 0.2)],
        [T.PILToTensor(), T.Normalize(0.1, 0.2)],
        [T.Resize(2**21)],
        [T.RandomVerticalFlip()] * 33,
    ],
)
def test_steps_that_need_python_make_no_program(steps):
    assert program_of(T.Compose(steps)) is None


def with_segments(*bodies):
    segments = (b"\xff\xe1" + struct.pack(">H", len(body) + 2) + body for body in bodies)
    return FILE[:2] + b"".join(segments) + FILE[2:]


def xmp(text):
    return b"http://ns.adobe.com/xap/1.0/\0" + text


@pytest.mark.filterwarnings("ignore")
def test_a_file_counts_as_upright_only_if_pillow_finds_it_so():
    little = b"Exif\0\0II*\0\x08\0\0\0\x01\0" + struct.pack("<HHIHHI", 0x112, 3, 1, 1, 0, 0)
    upright = [exif(1), little, xmp(b'<a tiff:Orientation="1"/>'), xmp(b"<b:c>5</b:c>")]
    turned = [exif(6), xmp(b'<a tiff:Orientation="6"/>'), xmp(b"<tiff:Orientation>3<")]
    turned.append(little[:16] + struct.pack("<HHI4sI", 0x11A, 2, 2, b"7", 0))  # a strange dpi
    for body in upright + turned:
        assert engines.jpeg.header(with_segments(body))[2] == (body in turned)
    rng = random.Random(0)
    for _ in range(3000):
        bodies = [bytearray(body) for body in rng.sample(upright + turned, rng.randint(1, 2))]
        for _ in range(rng.randint(0, 2)):
            body = rng.choice(bodies)
            body[rng.randrange(len(body))] = rng.choice([0, 1, 3, 4, 6, 8, rng.randrange(256)])
        file = with_segments(*bodies)
        assert engines.jpeg.header(file)[2] or pillow.header_orientation(file) == 1


@pytest.mark.parametrize("backend", ["process", "thread"])
@pytest.mark.parametrize("label", [int, str, lambda number: [number, 0.5]])
def test_a_loader_loads_runs_natively_and_the_rest_one_by_one(folder, backend, label, monkeypatch):
    paths = [path for path, _ in ImageFolder(folder).samples] * 4
    dataset = ImageList(paths, list(map(label, range(len(paths)))), augment())
    expected = epochs(SequentialLoader(dataset, 8, shuffle=True), 2)
    opened, open_one = [], PlannedImage.open
    monkeypatch.setattr(PlannedImage, "open", lambda *a, **k: opened.append(1) or open_one(*a, **k))
    with DataLoader(dataset, 8, shuffle=True, backend=backend) as loader:
        assert epochs(loader, 2) == expected
        assert loader.stats().native_share == 1
    assert len(opened) < len(paths)  # a quarter of the files are PNGs


def test_a_step_that_was_given_a_bad_value_fails_as_a_sample(folder):
    dataset = ImageFolder(folder, T.CenterCrop(8))
    with DataLoader(dataset, 4, backend="thread") as loader, pytest.raises(SampleError):
        for _ in range(3):
            for _ in loader:
                dataset.transform.size = 8
