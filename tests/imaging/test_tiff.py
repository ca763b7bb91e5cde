"""A TIFF gives its right pixels, or says what would be lost."""

import io

import numpy as np
import pytest

from shmloader import ImageError, decode_image

tifffile = pytest.importorskip("tifffile")


def tiff(levels, dtype=np.uint8, planar=False, **options):
    pixels = np.tile(np.array(levels, dtype), (8, 8, 1))
    layout = {"planarconfig": "separate" if planar else "contig", "photometric": "rgb"}
    pixels = pixels.transpose(2, 0, 1) if planar else pixels
    tifffile.imwrite(file := io.BytesIO(), pixels, **layout | options)
    return file.getvalue()


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_three_bands_are_right_or_refused(dtype, planar, compression):
    levels = np.array([60, 120, 180]) * (257 if dtype is np.uint16 else 1)
    file = tiff(levels, dtype, planar, compression=compression)
    if planar and dtype is np.uint16 and not compression:
        with pytest.raises(ImageError, match="planar"):
            decode_image(file)
    else:
        assert (decode_image(file) == [60, 120, 180]).all()


@pytest.mark.parametrize("planar", [False, True])
def test_a_band_that_is_no_alpha_is_not_dropped_in_silence(planar):
    file = tiff([10, 20, 30, 40], planar=planar, extrasamples=["unspecified"], compression="zlib")
    with pytest.warns(UserWarning, match="bands beyond"):
        assert (decode_image(file) == [10, 20, 30]).all()
    with pytest.raises(ImageError, match="4 bands"):
        decode_image(file, mode="RGBA")
    file = tiff([10, 20, 30, 40], planar=planar, extrasamples=["unassalpha"])
    assert (decode_image(file, mode="RGBA") == [10, 20, 30, 40]).all()
    assert (decode_image(file) == [10, 20, 30]).all()


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("count", [2, 3, 5, 13])
def test_many_grey_bands_are_refused(count, planar):
    with pytest.raises(ImageError, match="bands"):
        decode_image(tiff(range(count), planar=planar, photometric="minisblack"))


def test_further_pages_are_refused_unless_they_are_previews():
    def pages(*sizes):
        with tifffile.TiffWriter(file := io.BytesIO()) as writer:
            for shade, size in enumerate(sizes, 1):
                writer.write(np.full((size, size), shade, np.uint8))
        return file.getvalue()

    with pytest.raises(ImageError, match="several pages"):
        decode_image(pages(8, 8))
    assert np.array_equal(decode_image(pages(8, 4)), np.ones((8, 8, 3)))
