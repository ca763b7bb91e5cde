import copy
import os

import pytest
from PIL import Image, ImageOps
from support import (
    SHARED,
    Computed,
    Numbers,
    augment,
    descriptors,
    epochs,
    frozen,
    needs_shared,
    photo,
    run_script,
)

from shmloader import DataLoader, ImageFolder, OptionError, SequentialLoader
from shmloader import transforms as T

RECIPES = {
    "random first": augment(),
    "fixed throughout": T.Compose([T.Resize(30), T.CenterCrop(24), T.ToTensor()]),
    "resize, then random": T.Compose([T.Compose([T.Resize(33, "bicubic")]), augment()]),
    "padded": T.Compose([T.CenterCrop(70), T.Resize(20), T.RandomCrop(16), T.PILToTensor()]),
    "flip first": T.Compose([T.RandomVerticalFlip(), T.Resize((9, 17), "lanczos")]),
    "user's step": T.Compose([T.Resize((20, 20)), ImageOps.invert, T.RandomCrop(8)]),
    "one step": T.Resize((8, 8)),
}


def epoch(loader):
    return [frozen(batch) for batch in loader]


@pytest.mark.parametrize("engine", ["auto", "pillow"])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.slow
def test_it_changes_no_byte(folder, recipe, engine):
    dataset = ImageFolder(folder, RECIPES[recipe], engine=engine)
    loader = DataLoader(dataset, 5, True, cache="1GB", multiprocessing_context="fork")
    assert epochs(loader, 3) == epochs(SequentialLoader(dataset, 5, True), 3)
    assert loader.stats().cache_hits == 23


@needs_shared
@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_nor_for_any_format():
    dataset = ImageFolder(SHARED / "formats", RECIPES["resize, then random"])
    options = {"on_error": "skip", "max_errors": 1.0}
    loader = DataLoader(dataset, 16, cache="1GB", **options)
    assert epochs(loader, 2) == epochs(SequentialLoader(dataset, 16, **options), 2)


@pytest.mark.filterwarnings("ignore:In epoch")
@pytest.mark.slow
def test_nor_for_a_file_whose_damage_only_some_crops_reach(tmp_path):
    photo(200, 400).save(path := tmp_path / "1.jpg")
    path.write_bytes(path.read_bytes()[:-3000] + b"\xff\xc4\0\1" + path.read_bytes()[-2996:])
    dataset, options = (
        ImageFolder(tmp_path, T.RandomCrop(16)),
        {"on_error": "skip", "max_errors": 1},
    )
    loader = DataLoader(dataset, cache="1GB", persistent_workers=True, **options)
    assert epochs(loader, 30) == epochs(SequentialLoader(dataset, **options), 30)


@pytest.mark.slow
def test_cached_samples_are_not_read_again_even_in_new_workers(folder):
    with DataLoader(ImageFolder(folder, augment()), 5, cache="1GB") as loader:
        first = epoch(loader)
        loader.set_epoch(0)
        assert epoch(loader) == first and loader.stats().bytes_read == 0


@pytest.mark.parametrize("persistent", [False, True])
def test_when_only_part_fits_that_part_stays(folder, persistent):
    dataset = ImageFolder(folder, augment())
    oracle, hits = SequentialLoader(dataset, 5, True), []
    with DataLoader(dataset, 5, True, cache=150_000, persistent_workers=persistent) as loader:
        for _ in range(5):
            assert epoch(loader) == epoch(oracle)
            hits.append(loader.stats().cache_hits)
    assert persistent or hits[0] == 0  # the next epoch's prefetch may get to a sample first
    assert 5 < hits[2] == hits[3] == hits[4] < 15
    assert 130_000 < loader.stats().cache_bytes <= 150_000


@pytest.mark.slow
def test_the_budget_is_only_a_ceiling_and_close_frees_it(folder):
    before = descriptors()
    with DataLoader(ImageFolder(folder, T.Resize((8, 8))), 5, cache="100TB") as loader:
        epoch(loader)
        (fd, _), _ = descriptors() - before  # and its mapping's copy
        assert os.fstat(fd).st_blocks * 512 < 5_000_000 and loader.stats().cache_bytes < 7000
    assert descriptors() == before


@pytest.mark.slow
def test_a_budget_too_small_for_anything_is_harmless():
    assert epochs(DataLoader(Numbers(99), 9, cache=1), 2) == epochs(DataLoader(Numbers(99), 9), 2)


@pytest.mark.slow
def test_changing_the_fixed_steps_starts_it_afresh(folder):
    dataset = ImageFolder(folder, T.Compose([T.Resize(16), T.RandomCrop(16)]))
    oracle = SequentialLoader(dataset, 5)
    with DataLoader(dataset, 5, cache="1GB", multiprocessing_context="fork") as loader:
        for size, crop, hits in ((16, 16, 0), (32, 32, 0), (32, 20, 23)):
            dataset.transform = T.Compose([T.Resize(size), T.RandomCrop(crop)])
            assert epoch(loader) == epoch(oracle) and loader.stats().cache_hits == hits
        oracle.set_epoch(3)
        assert epoch(copy.deepcopy(loader)) == epoch(oracle)


def test_a_step_that_draws_on_its_image_cannot_spoil_the_cache(folder):
    def scribble(image):
        image.paste(Image.eval(image, lambda level: level // 2))
        return image

    dataset = ImageFolder(folder, T.Compose([T.Resize((8, 8)), scribble]))
    first, second = epochs(DataLoader(dataset, 5, cache="1GB"), 2)
    assert first == second


def test_a_dataset_of_ones_own_needs_the_hooks():
    with pytest.raises(OptionError, match="__getitem__"):
        DataLoader(Computed(3, int), cache="1GB", native=False)


@pytest.mark.parametrize("call", ["os.pwritev", "fcntl.lockf"])
@pytest.mark.slow
def test_a_decoder_that_dies_while_filling_it_does_no_harm(folder, tmp_path, call):
    run_script(
        f"""
        import fcntl
        real = {call}
        def dying(*arguments):
            result = real(*arguments)
            if len(os.listdir(sys.argv[2])) < 3:
                Path(sys.argv[2], str(os.getpid())).touch()
                os._exit(1)
            return result
        {call} = dying
        dataset = ImageFolder(sys.argv[1], augment())
        loader = DataLoader(dataset, 5, cache="1GB", multiprocessing_context="fork")
        assert epochs(loader, 2) == epochs(SequentialLoader(dataset, 5), 2)
        assert loader.stats().cache_hits == 23 and len(os.listdir(sys.argv[2])) >= 3
        """,
        folder,
        tmp_path,
    )


@pytest.mark.slow
def test_it_stops_filling_when_the_machine_is_short_of_memory(tmp_path):
    out = run_script(
        """
        import shmloader.system
        from PIL import Image
        from shmloader import ImageList, transforms as T
        shmloader.system.available_memory = lambda: 200 << 20
        os.chdir(sys.argv[1])
        for number in range(80):
            Image.new("L", (1024, 1024)).save(f"{number}.png")
        dataset = ImageList(os.listdir(), transform=T.RandomCrop(8), mode="L")
        time.sleep(0.03)
        epochs(loader := DataLoader(dataset, 8, cache="8GB", multiprocessing_context="fork"), 2)
        print(loader.stats().cache_hits)
    """,
        tmp_path,
    )
    assert out == "31\n"


@pytest.mark.parametrize(
    ("size", "expected"),
    [("8GB", 8 * 10**9), ("1.5 gib", 3 << 29), ("512M", 512 * 10**6), (2e9, 2 * 10**9), (0, 0)],
)
def test_sizes_as_people_write_them(size, expected):
    assert DataLoader(Numbers(1), cache=size).stats().parameters["cache"] == expected


@pytest.mark.parametrize("size", [True, "8", "lots", "-1GB", -1, 0.5, "1,5GB", float("inf")])
def test_other_sizes_are_refused(size):
    with pytest.raises(OptionError, match="8GB"):
        DataLoader(Numbers(1), cache=size)
