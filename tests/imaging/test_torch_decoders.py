"""The hooks in torchvision.io and torchcodec give what those libraries give."""

import random

import pytest
from decoder_files import (
    CASES,
    agrees,
    is_cached,
    needs_engine,
    picture,
    random_files,
    real_files,
    saved,
)
from lazy_support import lazily
from PIL import Image

from shmloader.hooks import registry
from shmloader.imaging import plain_files

torch = pytest.importorskip("torch")
io = pytest.importorskip("torchvision.io")
decode_image = io.decode_image  # as a script binds it before any loader starts
pytestmark = needs_engine

MODES = ["RGB"] * 4 + ["UNCHANGED"] * 2 + ["GRAY", "GRAY_ALPHA", "RGB_ALPHA"]


def described(tensor):
    memory = tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().resizable()
    return type(tensor), tensor.dtype, tensor.shape, memory, tensor.numpy().tobytes()


def as_tensor(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def torchvision_call(rng, data, path):
    path.write_bytes(data)
    options = {"mode": rng.choice(MODES), "apply_exif_orientation": rng.random() < 0.5}
    by_path = [(decode_image, str(path)), (io.read_image, path)]
    by_bytes = [(each, as_tensor(data)) for each in (decode_image, io.decode_jpeg, io.decode_png)]
    function, source = rng.choice(by_path + by_bytes)
    return lambda: described(function(source, **options))


def torchcodec_call(rng, data, path):
    decoders = pytest.importorskip("torchcodec.decoders._image_decoders")
    path.write_bytes(data)
    dtype = rng.choice([torch.uint8] * 3 + [torch.uint16, "auto"])
    options = {"mode": rng.choice(MODES), "output_dtype": dtype}
    function = rng.choice([decoders.decode_image] * 3 + [decoders.decode_jpeg, decoders.decode_png])
    source = rng.choice([path, data, as_tensor(data)])
    return lambda: described(function(source, **options))


def is_declined_png(data):
    if not data.startswith(plain_files.PNG_START):
        return False
    file = plain_files.recognise(data, applies_orientation=False)
    return not file or not file.decode(bytearray(file.width * file.height * 3), 3, False)


def count_native(call_for, cases, path, capfd):
    if call_for is torchvision_call:
        # It may crash the process on a damaged PNG, with no hook too. So it gets only those that
        # the native decoder takes. The others reach it unchanged.
        cases = (case for case in cases if not is_declined_png(case[1]))
    return sum(agrees(call_for(*case, path), capfd) for case in cases)


libraries = pytest.mark.parametrize("call_for", [torchvision_call, torchcodec_call])


@libraries
def test_random_files_give_the_librarys_tensors_and_messages(call_for, tmp_path, capfd):
    assert count_native(call_for, random_files(), tmp_path / "a", capfd) > CASES // 20


@libraries
def test_real_files_give_the_librarys_tensors_and_messages(call_for, tmp_path, capfd):
    assert count_native(call_for, real_files(), tmp_path / "a", capfd) > 5


@libraries
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_the_cache_keeps_the_strides_of_each_orientation(call_for, format, tmp_path):
    hits = 0
    for seed in range(24):
        rng, exif = random.Random(seed), Image.Exif()
        exif[0x112] = seed % 8 + 1
        data = saved(picture(rng, "RGB"), format, exif=exif)
        hits += is_cached(call_for(rng, data, tmp_path / "a"))
    assert hits > 6


def test_unusual_tensors_are_left_to_torchvision(capfd):
    data = as_tensor(saved(picture(random.Random(0), "RGB"), "PNG"))
    for given in (data[None], data[:0], data.char(), data.repeat_interleave(2)[::2]):
        assert not agrees(lambda given=given: described(decode_image(given)), capfd)


@pytest.mark.filterwarnings("ignore")
def test_a_dataset_can_still_script_a_decoder():
    data = as_tensor(saved(picture(random.Random(0), "RGB"), "PNG"))
    scripted = lazily(torch.jit.script, io.decode_png)
    assert described(scripted(data)) == described(io.decode_png(data))


def test_explain_has_a_line_for_torchvisions_decoders():
    assert sum(line.startswith("torchvision.io: ordinary") for line in registry.explain()) == 1
