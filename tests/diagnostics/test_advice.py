"""Real loaders measure what the rules of the advice need. test_rules.py has the rules themselves.

Each real cause is overwhelming, and is measured in CPU time, so a busy machine cannot hide it.
"""

import functools
import json
import pickle
import random
import time

import pytest
from PIL import Image
from support import Computed, Numbers, Threaded, augment, encode, epochs, photo

from shmloader import DataLoader, ImageFolder, SequentialLoader
from shmloader import transforms as T
from shmloader.diagnostics import timing
from shmloader.diagnostics.names import name_of
from shmloader.imaging import engines

needs_engine = pytest.mark.skipif(not engines.HAS_JPEG, reason="the native engine is not built")
every_loader = pytest.mark.parametrize("kind", [SequentialLoader, DataLoader, Threaded])
CAUSES = ["The step", "very large", "slow format", "native engine is", "too few CPUs"]
SMALL = T.Compose([T.Resize((16, 16)), T.ToTensor()])


@functools.cache
def file_of(width, height, format):
    return encode(photo(width, height), format, quality=95)


def folder_of(root, width, height, format="JPEG", count=32):
    for number in range(count):
        (root / f"{number}.{format.lower()}").write_bytes(file_of(width, height, format))
    return root


def stats_of(kind, dataset, **options):
    options = options if kind is SequentialLoader else {"n_decoders": 1} | options
    with kind(dataset, 2, **options) as loader:
        for _ in loader:
            pass
    return loader.stats()


def causes_in(stats):
    assert stats.bottleneck == "decode", stats
    return [cause for cause in CAUSES if cause in stats.advice]


def spin(image):
    end = time.thread_time() + 0.02
    while time.thread_time() < end:
        pass
    return image


def doze(image):
    time.sleep(0.03)
    return image


def look(image):
    image.getpixel((0, 0))
    return image


@every_loader
@pytest.mark.slow
def test_a_step_is_charged_for_its_work_and_for_its_waits(kind, tmp_path):
    steps = T.Compose([T.Resize(16), look, T.RandomApply([spin], p=1), doze, T.ToTensor()])
    times = stats_of(kind, ImageFolder(folder_of(tmp_path, 32, 32, count=8), steps)).step_times
    assert times["spin"].cpu >= 0.02 and times["doze"].wall >= 0.03


@pytest.mark.slow
def test_a_slow_step_is_named(tmp_path):
    steps = T.Compose([T.Resize(16), look, spin, T.ToTensor()])
    stats = stats_of(DataLoader, ImageFolder(folder_of(tmp_path, 32, 32), steps))
    assert causes_in(stats) == ["The step"] and "The step spin is" in stats.advice


@needs_engine
@pytest.mark.slow
def test_large_images_are_named_and_not_the_step_that_forces_their_decoding(tmp_path):
    steps = T.Compose([T.Resize((16, 16)), look, T.ToTensor()])
    dataset = ImageFolder(folder_of(tmp_path, 2000, 1500, count=16), steps)
    stats = stats_of(SequentialLoader, dataset)
    assert causes_in(stats) == ["very large"] and "3.0 megapixels" in stats.advice


@every_loader
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@needs_engine
def test_the_formats_and_sizes_of_the_timed_files_are_recorded(kind, format, tmp_path):
    stats = stats_of(kind, ImageFolder(folder_of(tmp_path, 100, 80, format, count=8), SMALL))
    assert stats.source_megapixels == 0.008
    assert stats.source_formats == {format: stats.timed_images}


@pytest.mark.slow
def test_a_slow_format_is_named(tmp_path):
    root = folder_of(tmp_path, 1000, 800, "WEBP", count=12)
    stats = stats_of(SequentialLoader, ImageFolder(root, T.CenterCrop(16)))
    assert causes_in(stats) == ["slow format"] and stats.advice.startswith("WEBP")


@pytest.mark.slow
def test_an_engine_that_is_turned_off_is_named(tmp_path):
    dataset = ImageFolder(folder_of(tmp_path, 1000, 800), SMALL, engine="pillow")
    stats = stats_of(SequentialLoader, dataset)
    assert causes_in(stats) == ["native engine is"]
    assert ('engine="pillow"' in stats.advice) == engines.HAS_JPEG


@pytest.mark.slow
def test_a_missing_engine_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(engines, "HAS_JPEG", False)
    monkeypatch.setattr(engines, "warn_if_missing", lambda: None)
    stats = stats_of(SequentialLoader, ImageFolder(folder_of(tmp_path, 1000, 800), SMALL))
    assert causes_in(stats) == ["native engine is"] and "shmloader doctor" in stats.advice


@needs_engine
@pytest.mark.slow
def test_a_postponed_resize_in_a_users_step_is_found(tmp_path):
    steps = T.Compose([lambda image: image.resize((3000, 3000)), SMALL])
    stats = stats_of(SequentialLoader, ImageFolder(folder_of(tmp_path, 32, 32, count=8), steps))
    assert stats.advice.startswith("Resizing is slow")


@pytest.mark.slow
def test_a_datasets_own_code_is_not_taken_for_a_lack_of_cpus():
    stats = stats_of(DataLoader, Computed(24, spin))
    assert stats.advice.startswith("__getitem__ is the slow part")
    assert list(stats.step_times) == ["other work"] and stats.source_megapixels is None


@needs_engine
@pytest.mark.slow
def test_decoding_in_a_users_dataset_is_not_charged_to_the_step_that_forces_it(tmp_path):
    path, steps = folder_of(tmp_path, 2000, 1500, count=1) / "0.jpeg", T.Compose([look, SMALL])

    def sample(index):
        with Image.open(path) as image:
            return steps(image.convert("RGB"))

    stats = stats_of(SequentialLoader, Computed(6, sample))
    assert causes_in(stats) == ["very large"] and stats.source_formats == {"JPEG": 5}


@every_loader
def test_the_times_are_in_the_report_and_the_dict(kind, folder):
    stats = stats_of(kind, ImageFolder(folder, augment()))
    steps = ["RandomResizedCrop", "RandomHorizontalFlip", "ToTensor", "Normalize"]
    parts = ["file decoding", *steps, "crop, resize and convert", "other work"]
    assert list(stats.step_times) == parts and all(f"\n  {part} " in str(stats) for part in parts)
    assert 8 <= stats.timed_images == sum(stats.source_formats.values()) <= 9  # a run may have two
    assert list(stats.to_dict()["step_times"]["ToTensor"]) == ["cpu", "wall"]
    assert json.loads(stats.to_json()) == stats.to_dict()
    assert pickle.loads(pickle.dumps(stats)) == stats


def test_few_images_are_timed_but_some_in_every_epoch():
    assert stats_of(SequentialLoader, Numbers(1)).timed_images == 1
    with Threaded(Numbers(700), 50, n_decoders=1, persistent_workers=True) as loader:
        for _ in range(2):
            assert sum(1 for _ in loader) == 14
            assert 8 <= loader.stats().timed_images <= 8 + 700 // 17


@pytest.mark.parametrize("seed", range(3))
def test_timing_changes_no_batch_and_repeats_no_step(seed, folder, monkeypatch):
    calls = []

    def turn(image):
        calls.append(random.random())
        return image.rotate(90 * calls[-1])

    steps = T.Compose([T.RandomResizedCrop(16), turn, T.ColorJitter(0.5), T.ToTensor()])
    dataset = ImageFolder(folder, steps)
    timed = epochs(SequentialLoader(dataset, 4, True, seed=seed))
    monkeypatch.setattr(timing.TaskTimer, "task", lambda *_: timing._UNTIMED)
    assert epochs(SequentialLoader(dataset, 4, True, seed=seed)) == timed
    assert calls[: len(dataset)] == calls[len(dataset) :]


def test_a_failed_sample_is_not_timed_and_leaves_no_stopwatch_running():
    with pytest.warns(UserWarning, match="skipped"):
        dataset = Computed(4, lambda i: 1 // (i != 3))
        stats = stats_of(SequentialLoader, dataset, on_error="skip", max_errors=1)
    assert (stats.timed_images, timing.current.stopwatch) == (2, None)


def test_steps_get_names_that_lead_to_their_code():
    class Lambda:
        def __init__(self, function):
            self.function = function

    anonymous = [lambda image: image]
    line = anonymous[0].__code__.co_firstlineno
    assert name_of(anonymous[0]) == f"lambda at test_advice.py:{line}"
    assert name_of(functools.partial(spin)) == "spin"
    assert name_of(Lambda(spin)) == "Lambda(spin)"
    assert name_of(Numbers(1).read) == "Numbers.read"
    assert name_of(T.Resize(4)) == "Resize"
