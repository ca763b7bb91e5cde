"""Lazy images in the core loaders."""

import numpy as np
import pytest
from lazy_support import is_lazy, opened
from PIL import Image, ImageFile, JpegImagePlugin
from support import Computed, Threaded, encode, epochs, labels, photo, run_script

from shmloader import DataLoader, ImageFolder, ImageList, SequentialLoader
from shmloader import transforms as T
from shmloader.imaging import engines

pytestmark = pytest.mark.skipif(not engines.HAS_JPEG, reason="needs the native engine")
loaders = pytest.mark.parametrize("kind", [SequentialLoader, DataLoader, Threaded])

PHOTO = photo(60, 50)
JPEG, PNG, BMP = (encode(PHOTO, kind) for kind in ("JPEG", "PNG", "BMP"))
DAMAGED = JPEG[:-300] + b"\xff\xd9"  # it loads, but only Pillow knows what it then holds


def small(image):
    return np.asarray(image.convert("RGB").crop((5, 5, 40, 50)).resize((9, 9)))


def sample(index):
    image = opened([JPEG, PNG][index % 2]).convert("RGB")
    return small(image), int(is_lazy(image))


def stats_of(loader):
    epochs(loader)
    stats = loader.stats()
    return stats.native_share, stats.pillow_fallbacks, stats.full_decodes


@loaders
@pytest.mark.parametrize("native", [True, False])
def test_a_users_dataset_gets_lazy_images_unless_they_are_turned_off(kind, native):
    with kind(Computed(4, sample), 4, native=native) as loader:
        [(images, lazy)] = loader
    assert np.array_equal(images, [sample(index)[0] for index in range(4)])
    assert lazy.tolist() == [native] * 4 and loader.stats().native_share == (native or None)


@loaders
@pytest.mark.parametrize("cache", [None, "1MB"])
@pytest.mark.parametrize(("engine", "native"), [("auto", True), ("auto", False), ("pillow", True)])
@pytest.mark.slow
def test_a_users_step_gets_lazy_images_unless_they_are_turned_off(
    folder, kind, engine, native, cache
):
    def step(image):
        return np.append(small(image), is_lazy(image))

    options = {} if kind is SequentialLoader else {"cache": cache}
    dataset = ImageFolder(folder, T.Compose([T.CenterCrop(40), step]), engine=engine)
    with kind(dataset, 23, native=native, **options) as loader:
        for _ in range(2):
            [(rows, _)] = loader
            assert np.array_equal(rows[:, :-1], [dataset[index][0][:-1] for index in range(23)])
            assert set(rows[:, -1]) == {native and engine == "auto"}


@loaders
def test_the_training_loop_gets_plain_images_and_the_hooks_are_gone_afterwards(kind):
    def methods():
        return {**vars(Image.Image), **vars(ImageFile.ImageFile), "im": None}, Image.Image.load

    epochs(kind(Computed(1, sample)))  # Python adds to a class when it is first used
    before = methods()
    with kind(Computed(40, sample), 2) as loader:
        assert [(lazy.all(), sample(0)[1]) for _, lazy in loader] == [(True, False)] * 20
    assert methods() == before


@loaders
def test_a_fallback_for_a_damaged_file_runs_unless_pillow_is_told_to_load_it(kind, monkeypatch):
    def guarded(index):
        try:
            image = opened([JPEG, PNG][index][:-300]).convert("RGB")
        except OSError:
            return small(PHOTO), 0
        return small(image), 1

    assert labels(kind(Computed(2, guarded))) == [0, 0]
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    [(images, loaded)] = kind(Computed(2, guarded), 2)
    assert loaded.all() and np.array_equal(images, [guarded(0)[0], guarded(1)[0]])


@loaders
def test_a_plugin_for_jpeg_keeps_its_effect(kind, monkeypatch):
    class Marked(JpegImagePlugin.JpegImageFile):
        def load_end(self):
            self.im.paste((1, 2, 3), (0, 0, *self.size))

    monkeypatch.setitem(Image.OPEN, "JPEG", (Marked, Image.OPEN["JPEG"][1]))
    [(images, _)] = kind(Computed(1, sample))
    assert (images == (1, 2, 3)).all()


@loaders
@pytest.mark.slow
def test_each_file_is_counted_once_for_the_engine_that_decoded_it(kind, tmp_path):
    files = [JPEG, PNG, BMP, DAMAGED]
    assert stats_of(kind(Computed(4, lambda i: small(opened(files[i]))), 2)) == (0.5, 2, {})
    paths = [tmp_path / str(number) for number in range(4)]
    for path, data in zip(paths, files, strict=True):
        path.write_bytes(data)
    for step in T.Resize(9), small:
        assert stats_of(kind(ImageList(paths, transform=step), 2)) == (0.5, 2, {})


@loaders
def test_the_calls_that_need_a_whole_jpeg_are_counted(kind):
    def use(index):
        uses = np.array, np.asarray, lambda a: a.rotate(9), lambda a: a.load()[0, 0], small
        uses[index](opened(JPEG).convert("RGB"))
        return index

    full_decodes = {"numpy.array": 2, "rotate": 1, "pixel access": 1}
    assert stats_of(kind(Computed(5, use), 2)) == (1, 0, full_decodes)


@pytest.mark.parametrize("missing", ["_jpeg", "_kernels"])
@pytest.mark.parametrize("kind", ["SequentialLoader", "DataLoader", "Threaded"])
@pytest.mark.slow
def test_a_missing_engine_gives_one_warning_once_a_dataset_loads_an_image(kind, missing):
    out = run_script(
        f"""
        from PIL import Image
        from shmloader.imaging import context, engines
        engines.HAS_JPEG, engines.HAS_KERNELS = False, {missing == "_jpeg"}
        context.variable.set(context.Context(is_native=engines.HAS_KERNELS))
        data = encode(photo(9, 9), "JPEG")
        for load in int, lambda index: np.array(Image.open(io.BytesIO(data))):
            with warnings.catch_warnings(record=True) as caught:
                warnings.filterwarnings("always", "Pillow is used in place of")
                epochs({kind}(Computed(4, load), 2), 2)
            print(len(caught))
        """
    )
    assert out.split() == ["0", "1"]
