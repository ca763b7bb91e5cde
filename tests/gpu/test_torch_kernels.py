"""The GPU's kernels give the CPU's pixels, and stay within their buffers."""

import io
import random

import numpy as np
import pytest
from gpu_support import DEVICE, IS_INTERPRETED, random_jpeg, torch
from gpu_support import every_address_is_checked as every_address_is_checked
from gpu_support import pytestmark as pytestmark
from PIL import Image
from support import SHARED, encode, needs_shared, noise, photo

from shmloader.hooks.tensors import Table
from shmloader.imaging import packets
from shmloader.imaging.jpeg import Jpeg
from shmloader.imaging.plan import INTERLEAVED
from shmloader.imaging.planned import PlannedImage
from shmloader.torch.batches.packed import PackedImages
from shmloader.torch.gpu import huffman, launch
from shmloader.torch.rendering import Renderer
from tools.fuzz import gpu_cases
from tools.fuzz.packet_cases import FILTERS, planned

SEEDS = range(1 if IS_INTERPRETED else 50)


def decoded_on_gpu(images):
    """Compare with the CPU, and return how many images the kernels have decoded."""
    renderer = Renderer("gpu")
    renderer._is_checked = True  # or it would hide a difference
    batch = PackedImages.of(images, Table.of(INTERLEAVED), renderer.span)
    tensor, count = renderer.render(batch, lambda tensor: tensor.to(DEVICE))
    renderer.warn_of_failure()
    different = [n for n, a in enumerate(tensor.cpu()) if (a.numpy() != images[n].pixels()).any()]
    assert not different
    return count


def whole(data, size):
    return PlannedImage(Jpeg.recognise(data, False)).resize(*size, Image.Resampling.BILINEAR)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_baseline_jpeg_and_plan_give_the_cpus_pixels(seed):
    rng = random.Random(seed)
    size = rng.randint(2, 24), rng.randint(2, 24)
    assert decoded_on_gpu([planned(random_jpeg(rng), size, rng) for _ in range(60)]) == 60


@pytest.mark.parametrize("kind", FILTERS, ids=repr)
def test_the_cpu_renders_a_packet_with_the_filter_of_its_plan(kind):
    data = encode(photo(64, 48), "JPEG")
    image = PlannedImage(Jpeg.recognise(data, False)).resize(23, 17, kind)
    out = np.empty(packets.room_for((23, 17), len(data)), np.uint8)
    length = packets.write(image, out, 256)
    assert out[0]
    np.testing.assert_array_equal(packets.pixels_of(out[:length]), image.pixels())


def test_weights_that_are_kept_serve_only_the_same_resize():
    data = encode(photo(14, 12), "JPEG", quality=5)
    crops = (PlannedImage(Jpeg.recognise(data, False)).crop(n % 5, n % 3, 9, 9) for n in range(18))
    images = [image.resize(6, 6, Image.Resampling(1 + n // 6)) for n, image in enumerate(crops)]
    images = [image.flip(vertical=False) if n % 2 else image for n, image in enumerate(images)]
    assert decoded_on_gpu(images) == 18


@needs_shared
def test_real_files_give_pillows_pixels():
    paths = sorted(SHARED.rglob("*.JPEG"), key=lambda path: path.stat().st_size)
    files = [path.read_bytes() for path in (paths[2:6] if IS_INTERPRETED else paths)]
    images = [whole(data, (32, 24)) for data in files]
    assert decoded_on_gpu(images) >= 0.97 * len(files)
    for data, image in zip(files, images, strict=True):
        expected = Image.open(io.BytesIO(data)).convert("RGB").resize((32, 24), Image.BILINEAR)
        assert (image.pixels() == np.asarray(expected)).all()


def test_a_file_of_megabytes_overflows_no_position():
    """Each restart interval is short, so that the interpreter needs few steps."""
    data = encode(noise(1600, 1600, channels=1), "JPEG", quality=90, restart_marker_blocks=1)
    assert len(data) > 1 << 20
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "_WARP", 1 << 17 if IS_INTERPRETED else launch._WARP)
        image = PlannedImage(Jpeg.recognise(data, False)).crop(1580, 1580, 20, 20)
        assert decoded_on_gpu([image]) == 1


def test_a_batch_that_exceeds_the_scratch_memory_goes_in_groups(monkeypatch):
    groups, run = [], launch.run
    monkeypatch.setattr(launch, "_MOST_SCRATCH", 60_000)
    monkeypatch.setattr(launch, "run", lambda *given: groups.append(len(given[1])) or run(*given))
    images = [whole(encode(photo(9, 8, seed), "JPEG", quality=9), (5, 4)) for seed in range(3)]
    images.insert(1, PlannedImage(photo(5, 4)))
    assert decoded_on_gpu(images) == 3 and groups == [2, 1]


def test_lanes_that_are_not_in_step_leave_their_image_to_the_cpu(monkeypatch):
    if not IS_INTERPRETED:
        pytest.skip("a compiled kernel keeps its limit")
    monkeypatch.setattr(launch, "_LAUNCHES", 1)
    monkeypatch.setattr(huffman, "MOST_PASSES", 1)
    assert decoded_on_gpu([whole(encode(photo(17, 16), "JPEG"), (5, 4))]) == 0


def test_unusual_files_travel_as_pixels():
    flat = Image.new("L", (4200, 4200))  # it has too many pixels
    files = [encode(photo(30, 20), "JPEG", progressive=True), encode(photo(4, 9), "JPEG")]
    files += [encode(flat, "JPEG"), encode(photo(30, 20), "JPEG")[:-2] + b"\xff\xd0\xff\xd9"]
    images = [
        image for data in files if Jpeg.recognise(data, False) for image in [whole(data, (7, 5))]
    ]
    batch = PackedImages.of(images, Table.of(INTERLEAVED), launch.SPAN)
    assert not batch.headers()[:, 0].any() and decoded_on_gpu(images) == 0


@pytest.mark.filterwarnings("ignore")
def test_damaged_files_are_decoded_exactly_or_given_up():
    if not IS_INTERPRETED:
        rng, size = random.Random(0), (9, 7)
        files = (gpu_cases.damaged_jpeg(rng) for _ in range(3000))
        sound = filter(gpu_cases.engines.jpeg.cannot_fail, files)
        assert decoded_on_gpu([image for data in sound if (image := planned(data, size, rng))])
    else:
        assert all(gpu_cases.run_batch(-1, 25))


@pytest.mark.skipif(not IS_INTERPRETED, reason="only the interpreter shows addresses")
def test_the_check_of_addresses_finds_a_buffer_that_is_too_short():
    batch = PackedImages.of([whole(encode(photo(8, 8), "JPEG", quality=5), (4, 4))], None, 256)
    out = torch.empty(47, dtype=torch.uint8)
    with pytest.raises(Exception, match="out of bounds"):
        launch.decode(torch.from_numpy(batch.data), batch.headers(), batch.starts, out)
