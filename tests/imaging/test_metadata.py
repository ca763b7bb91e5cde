"""A user's step sees one image, whichever engine decoded it and whether it was cached."""

import numpy as np
import pytest
from PIL import ImageOps
from reference import describe, files_with_metadata
from support import Threaded, encode, epochs, frozen, photo

from shmloader import ImageFolder, ImageList, SequentialLoader, decode_image
from shmloader import transforms as T

engines = pytest.mark.parametrize("engine", ["auto", "pillow"])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return files_with_metadata(tmp_path_factory.mktemp("metadata"))


@pytest.mark.parametrize("exif_transpose", [True, False])
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    "before",
    [[], [T.Resize(20), T.Resize(9)], [T.CenterCrop(50)], [T.RandomCrop(9)]],
    ids=["first", "resized", "padded", "cropped"],
)
@pytest.mark.slow
def test_neither_the_engine_nor_the_cache_shows(root, before, mode, exif_transpose):
    def dataset(engine):
        steps = T.Compose([*before, describe])
        return ImageFolder(root, steps, mode=mode, engine=engine, exif_transpose=exif_transpose)

    expected = epochs(SequentialLoader(dataset("pillow"), 5), 2)
    assert epochs(SequentialLoader(dataset("auto"), 5), 2) == expected
    for engine in ("auto", "pillow"):
        loader = Threaded(dataset(engine), 5, cache="8MB")
        assert epochs(loader, 2) == expected and loader.stats().cache_hits == 10


@engines
@pytest.mark.parametrize("exif_transpose", [True, False])
def test_a_users_exif_transpose_leaves_the_image_upright(root, engine, exif_transpose):
    own = ImageFolder(root, ImageOps.exif_transpose, engine=engine, exif_transpose=exif_transpose)
    assert frozen(list(own)) == frozen(list(ImageFolder(root)))


@engines
def test_the_other_metadata_stays_when_the_image_is_turned(root, engine):
    dataset = ImageList([root / "exif.jpg"], None, lambda image: [image], engine=engine)
    [image], _ = dataset[0]
    assert dict(image.getexif()) == {0x010F: "A camera maker"}
    assert image.info["icc_profile"] == b"profile" and image.size == (24, 40)


def test_broken_exif_does_not_reach_a_step():
    data = encode(photo(9, 9), "PNG", exif=b"Exif\0\0not a TIFF header")
    assert np.array_equal(decode_image(data, ImageOps.exif_transpose), photo(9, 9))


def test_a_step_that_is_added_after_the_cache_was_filled_sees_the_metadata(root):
    dataset = ImageFolder(root, T.Resize((8, 8)))
    with Threaded(dataset, 10, cache="8MB") as loader:
        list(loader)
        dataset.transform = T.Compose([dataset.transform, describe])
        assert next(iter(loader))[0] == [text for text, _ in dataset]
