"""From a JPEG's coefficients to its pixels, each step rounds as Pillow's libjpeg does."""

import numpy as np
import pytest
from PIL import Image
from reference import jpeg, needs_native, pillows
from support import encode, noise

from shmloader import decode_image
from shmloader.imaging import pillow
from shmloader.imaging.plan import Conversion, Form
from shmloader.imaging.planned import PlannedImage

pytestmark = needs_native

SAMPLINGS = ["4:4:4", "4:2:2", "4:2:0", "grey"]


def natively(file, box=None):
    picture = PlannedImage.open(file, exif_transpose=True)
    picture = picture.crop(*box) if box else picture
    out = np.empty((*picture.size[::-1], 3), np.uint8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pillow, "decode", lambda *_, **__: pytest.fail("Pillow was used"))
        picture.write(out, Conversion(Form.HWC))
    return out


@pytest.mark.parametrize("luma", [0, 128, 255])
def test_every_pair_of_chroma_levels(luma):
    blue, red = np.indices((256, 256), np.uint8).repeat(8, 1).repeat(8, 2)  # a flat block is exact
    planes = map(Image.fromarray, [np.full_like(red, luma), blue, red])
    file = encode(Image.merge("YCbCr", list(planes)), "JPEG", quality=100, subsampling="4:4:4")
    assert np.array_equal(natively(file), pillows(file))


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_width_and_height_near_the_size_of_a_vector(sampling):
    for side in [*range(1, 70), 255, 256, 257, 273]:
        for size in [(side, 1500), (1500, side)]:  # long enough for our own Huffman stage
            file = jpeg(noise(*size, side), sampling, quality=90)
            assert np.array_equal(natively(file), pillows(file)), size


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("side", [63, 64, 66])
def test_every_start_and_end_of_a_region(sampling, side):
    file = jpeg(noise(side, side), sampling, quality=98)
    whole = np.asarray(pillows(file))
    for start in range(35):
        for end in range(side - 19, side + 1):
            box = start, start, end - start, end - start
            assert np.array_equal(natively(file, box), whole[start:end, start:end]), box


@pytest.mark.parametrize("quantiser", [2, 5, 9, 17, 40, 255])
def test_coefficients_that_are_too_large_for_the_transform(quantiser):
    image = noise(96, 96).point(lambda level: 255 * (level > 127))
    file = bytearray(jpeg(image, "grey", quality=100))
    table = file.index(b"\xff\xdb") + 5
    file[table : table + 64] = [quantiser] * 64
    assert np.array_equal(decode_image(bytes(file)), pillows(file))


def test_a_file_whose_components_are_red_green_and_blue():
    file = jpeg(noise(96, 96), "4:4:4", quality=90)
    adobe = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"  # its last byte means RGB
    relabelled = file[:2] + adobe + file[file.index(b"\xff\xdb") :]
    assert not np.array_equal(pillows(relabelled), pillows(file))
    assert np.array_equal(natively(relabelled), pillows(relabelled))
