import dataclasses
import json
import pickle
import threading
import time

import pytest
from support import Computed, Numbers, Threaded, augment, photo, run_script

from shmloader import DataLoader, ImageFolder, SequentialLoader
from shmloader.imaging import engines

both = pytest.mark.parametrize("kind", [SequentialLoader, DataLoader, Threaded])


class Slow(Numbers):
    def __init__(self, stage, size=48):
        super().__init__(size)
        self.stage, self.lock, self.free_at = stage, threading.Lock(), 0.0

    def read(self, i):
        # One at a time, as latency alone would be hidden. And in turn: sleeping in the lock can
        # keep one read waiting until the whole next epoch has been prefetched.
        with self.lock:
            now = time.monotonic()
            self.free_at = done = max(now, self.free_at) + 0.02 * (self.stage == "storage")
        time.sleep(done - now)
        return super().read(i)

    def decode(self, i, data):
        time.sleep(0.02 * (self.stage == "decode"))
        return super().decode(i, data)


def run(loader, step=0.0):
    for _ in loader:
        time.sleep(step)
    return loader.stats()


@pytest.mark.parametrize("stage", ["storage", "decode", "consumer"])
@pytest.mark.slow
def test_the_slowed_stage_is_named(stage):
    """One real case for each stage. test_rules.py has the rules, on made-up times."""
    stats = run(DataLoader(Slow(stage), 4, n_decoders=2), 0.2 * (stage == "consumer"))
    assert stats.bottleneck == stage
    assert stats.advice.endswith(".") and stats.advice in str(stats)


@pytest.mark.parametrize("stage", ["storage", "decode", "consumer"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (SequentialLoader, {}),
        (DataLoader, {"n_decoders": 2, "persistent_workers": True}),
        (DataLoader, {"n_decoders": 2, "read_slots": 1}),
    ],
    ids=["sequential", "persistent", "one read slot"],
)
@pytest.mark.slow
def test_a_stage_is_charged_for_the_time_that_it_sleeps(kind, options, stage):
    with kind(Slow(stage, 12), 4, **options) as loader:
        stats = run(loader, 0.06 * (stage == "consumer"))
    charged = {"storage": stats.readers, "decode": stats.decoders, "consumer": stats.consumer}
    assert charged[stage].busy >= 0.12


@pytest.mark.slow
def test_a_slow_loop_fills_the_rings_and_blocks_the_workers():
    loader = DataLoader(Numbers(200), 4, read_slots=6, batch_slots=3, n_decoders=2)
    stats = run(loader, 0.02)
    assert (stats.read_ring.slots, stats.read_ring.peak_occupancy) == (6, 6)
    assert (stats.batch_ring.slots, stats.batch_ring.peak_occupancy) == (3, 3)
    assert 0 < stats.read_ring.mean_occupancy <= 6 and 0 < stats.batch_ring.mean_occupancy <= 3
    assert stats.consumer.busy >= 49 * 0.02
    for stage in (stats.readers, stats.decoders):
        assert stage.blocked_putting > 0
        total = stage.busy + stage.blocked_getting + stage.blocked_putting
        assert total <= stage.workers * stats.seconds


@pytest.mark.slow
def test_slow_storage_starves_the_decoders():
    stats = run(DataLoader(Slow("storage"), 4, n_readers=2))
    assert stats.readers.busy >= 48 * 0.02 and stats.decoders.blocked_getting > 0
    assert "n_readers" in stats.advice


@pytest.mark.slow
def test_the_time_between_epochs_belongs_to_neither():
    with DataLoader(Numbers(200), 4, persistent_workers=True) as loader:
        run(loader)
        time.sleep(1)
        stats = run(loader)
    assert stats.decoders.blocked_putting <= stats.decoders.workers * stats.seconds


@both
def test_stats_can_be_read_before_during_and_after_an_epoch(kind):
    loader = kind(Numbers(10), 4)
    assert (loader.stats().images, loader.stats().bottleneck) == (0, None)
    assert "no batch" in str(loader.stats())
    for epoch in range(2):
        seen = [loader.stats() for _ in loader]
        assert [(s.epoch, s.batches, s.images) for s in seen] == [
            (epoch, 1, 4),
            (epoch, 2, 8),
            (epoch, 3, 10),
        ]
        stats = loader.stats()
        assert stats == seen[-1]
        assert 0 < stats.first_batch_seconds <= stats.seconds
        assert stats.images_per_second == 10 / stats.seconds


@both
def test_the_record_is_immutable_and_travels(kind):
    stats = run(kind(Numbers(10), 4))
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.decoders.busy = 0
    with pytest.raises(TypeError):
        stats.parameters["seed"] = 1
    assert json.loads(stats.to_json()) == stats.to_dict()
    assert pickle.loads(pickle.dumps(stats)) == stats


def test_parameters_are_those_in_effect(folder):
    parameters = run(DataLoader(ImageFolder(folder, augment(), engine="pillow"), 4)).parameters
    assert [name for name, value in parameters.items() if value is None] == [
        "sample_timeout",
        "cache",
        "cache_dir",
    ]
    assert (parameters["multiprocessing_context"], parameters["engine"]) == ("spawn", "pillow")
    stats = run(DataLoader([1, 2]))
    assert (stats.parameters["n_readers"], stats.read_ring) == (0, None)


def test_copies_side_path_samples_and_errors_are_counted():
    dataset = Computed(20, lambda i: ([1 // (i != 3)], Numbers(1).decode(0, b"0")[0], "name"))
    loader = DataLoader(dataset, 2, batch_slots=4, on_error="skip")
    with pytest.warns(UserWarning, match="skipped"):
        assert len(list(loader)) == 10
    stats = loader.stats()
    assert (stats.copies, stats.side_path_samples, stats.errors, stats.images) == (7, 19, 1, 19)


@both
@pytest.mark.skipif(not engines.HAS_JPEG, reason="the native engine is not built")
@pytest.mark.slow
def test_pillow_fallbacks_are_counted(kind, tmp_path):
    for name in ("0.jpg", "1.jpg", "2.png", "3.bmp", "4.webp"):
        photo(64, 64).save(tmp_path / name)
    (tmp_path / "0.jpg").write_bytes((tmp_path / "0.jpg").read_bytes()[:-99] + b"\xff\xd9")
    assert run(kind(ImageFolder(tmp_path), 2)).pillow_fallbacks == 3
    assert run(kind(ImageFolder(tmp_path, engine="pillow"), 2)).pillow_fallbacks == 0


@pytest.mark.slow
def test_restarts_are_counted(tmp_path):
    out = run_script(
        """
        def sample(i):
            if i in (5, 9) and not (mark := Path(sys.argv[1], str(i))).exists():
                mark.touch()
                os._exit(1)
            return i
        list(loader := DataLoader(Computed(20, sample)))
        print(loader.stats().restarts)
        """,
        tmp_path,
    )
    assert out == "2\n"
