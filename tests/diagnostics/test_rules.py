"""The rules that name a bottleneck and its cause, on made-up times that no machine can change."""

import dataclasses

import pytest

from shmloader import DataLoader
from shmloader.diagnostics.advice import verdict
from shmloader.diagnostics.profile import Profile
from shmloader.diagnostics.timing import DECODING, OTHER, PLAN, Timing
from shmloader.diagnostics.usage import Usage
from shmloader.imaging import engines
from shmloader.stats import RingStats, StageStats

SECOND, MILLISECOND = 10**9, 10**6
RING = RingStats(slots=4, slot_bytes=1, mean_occupancy=1, peak_occupancy=1)
GIVEN = dict(read_slots=None, n_readers=None, shuffle=False, cache=None, cache_dir=None)
BUSY = Usage(decoding=10 * SECOND)
STARVED = Usage(decoding=SECOND, decoders_starved=9 * SECOND, bytes_read=10**9)


@pytest.fixture(autouse=True)
def two_cpus_and_the_engine(monkeypatch):
    monkeypatch.setattr("shmloader.system.cpu_share", lambda: 2)
    monkeypatch.setattr(engines, "HAS_JPEG", True)


def epoch(decoders=2, engine="auto", backend="process", **fields):
    """The statistics of 100 images in 10 batches, which took 10 seconds after the first batch."""
    parameters = dict(n_decoders=decoders, engine=engine, backend=backend, cache=None)
    usual = dict(images=100, batches=10, seconds=11, first_batch_seconds=1, read_ring=RING)
    usual["decoders"] = StageStats(decoders, busy=0, blocked_getting=0, blocked_putting=0)
    return dataclasses.replace(DataLoader([0]).stats(), parameters=parameters, **usual | fields)


def profile_of(cpu, waits={}, file=("JPEG", 200_000)):
    """Ten images, with these milliseconds of CPU time and of waiting in each part."""
    parts = {
        part: [int(time * MILLISECOND), int((time + waits.get(part, 0)) * MILLISECOND)]
        for part, time in cpu.items()
    }
    profile = Profile()
    for _ in range(10):
        profile.add(Timing(images=1, is_first=False, parts=parts, files=[file] if file else []))
    return profile


USUAL = {DECODING: 3, "Resize": 0.1, PLAN: 0.8, OTHER: 0.1}


def judge(stats=None, usage=BUSY, profile=None, waited=9, storage="files", **given):
    profile = profile or profile_of(USUAL)
    return verdict(stats or epoch(), usage, profile, waited, storage, GIVEN | given)


def decode_advice(*arguments, **options):
    bottleneck, advice = judge(*arguments, **options)
    assert bottleneck == "decode"
    return advice


@pytest.mark.parametrize(
    ("usage", "waited", "bottleneck"),
    [
        (BUSY, 0.9, "consumer"),
        (STARVED, 0.9, "consumer"),
        (BUSY, 1.1, "decode"),
        (STARVED, 1.1, "storage"),
        (Usage(decoding=8 * SECOND, decoders_starved=2 * SECOND), 9, "decode"),
        (Usage(decoding=7 * SECOND, decoders_starved=3 * SECOND), 9, "storage"),
    ],
)
def test_the_waits_of_the_loop_and_the_decoders_name_the_bottleneck(usage, waited, bottleneck):
    assert judge(usage=usage, waited=waited)[0] == bottleneck


@pytest.mark.parametrize(
    ("reading", "decoding", "bottleneck"), [(4, 3, "storage"), (3, 4, "decode"), (3, 3, "consumer")]
)
def test_without_workers_the_longest_stage_is_the_bottleneck(reading, decoding, bottleneck):
    usage = Usage(reading=reading * SECOND, decoding=decoding * SECOND)
    found, advice = judge(epoch(decoders=0), usage, waited=reading + decoding)
    assert found == bottleneck and advice.endswith("DataLoader overlaps the three stages.")


@pytest.mark.parametrize(
    ("usage", "options", "words"),
    [
        ({}, dict(n_readers=2), "raise n_readers"),
        (dict(readers_putting=SECOND), dict(read_slots=1), "raise read_slots"),
        ({}, {}, "pass cache="),
        ({}, dict(storage="URLs"), "come from the network"),
        (dict(disk_bytes=10**9), dict(shuffle=True), "shmloader pack"),
    ],
)
def test_slow_storage_gets_the_remedy_that_fits(usage, options, words):
    bottleneck, advice = judge(usage=STARVED._replace(**usage), **options)
    assert bottleneck == "storage" and words in advice


def test_a_getitem_that_waits_for_the_disk_is_told_about_path_of():
    usage = BUSY._replace(decoders_blocked=5 * SECOND, disk_bytes=10**9)
    bottleneck, advice = judge(epoch(read_ring=None), usage, storage=None)
    assert bottleneck == "storage" and "path_of=" in advice


CAUSES = {
    "The step spin is slow: it takes 83% of the CPU time": profile_of(USUAL | {"spin": 20}),
    "The step doze is slow: it takes 30.1 ms for each image, and waits": profile_of(
        USUAL | {"doze": 0.1}, waits={"doze": 30}
    ),
    "The source images are very large": profile_of(USUAL, file=("JPEG", 3_000_000)),
    "Resizing is slow": profile_of(USUAL | {PLAN: 20}),
    "WEBP is a slow format": profile_of(USUAL, file=("WEBP", 200_000)),
    "PNG is a slow format": profile_of(USUAL, file=("PNG", 200_000)),
}


@pytest.mark.parametrize("decoders", [0, 2])
@pytest.mark.parametrize("cause", CAUSES)
def test_the_part_that_takes_most_of_the_time_is_named(cause, decoders):
    assert decode_advice(epoch(decoders), profile=CAUSES[cause]).startswith(cause)


@pytest.mark.parametrize(
    "cpu",
    [USUAL, USUAL | {"step": 3}, {DECODING: 0.1, "step": 0.4}, {DECODING: 1, PLAN: 4}],
    ids=["usual", "a step under half", "a quick step", "a quick resize"],
)
def test_if_no_part_stands_out_there_are_too_few_cpus(cpu):
    advice = decode_advice(profile=profile_of(cpu))
    assert advice.startswith("There are too few CPUs: this process has 2.")
    assert advice.endswith(f"about {1000 / sum(cpu.values()):.0f} images/s.")


def test_idle_cpus_ask_for_more_decoders(monkeypatch):
    monkeypatch.setattr("shmloader.system.cpu_share", lambda: 16)
    assert "fewer decoders (2) than CPUs (16)" in decode_advice()


def test_an_engine_that_is_off_or_missing_is_named_if_it_could_help(monkeypatch):
    off, webp = epoch(engine="pillow"), CAUSES["WEBP is a slow format"]
    assert 'remove engine="pillow"' in decode_advice(off)
    assert decode_advice(off, profile=webp).startswith("WEBP")
    monkeypatch.setattr(engines, "HAS_JPEG", False)
    assert "shmloader doctor" in decode_advice(epoch(pillow_fallbacks=100))


def test_a_datasets_own_code_is_named():
    advice = decode_advice(
        epoch(engine=None, read_ring=None), profile=profile_of({OTHER: 20}, file=None)
    )
    assert advice.startswith("__getitem__ is the slow part")


def test_a_lack_of_slots_comes_before_a_slow_step():
    usage, slow = BUSY._replace(decoders_putting=6 * SECOND), profile_of({"spin": 20})
    assert "no free slot" in decode_advice(usage=usage, profile=slow)
    assert "batches are copies" in decode_advice(epoch(copies=6), usage, slow)


@pytest.mark.parametrize("has_gil", [False, True])
def test_threads_are_told_about_the_gil_if_there_is_one(monkeypatch, has_gil):
    monkeypatch.setattr("shmloader.system.has_gil", lambda: has_gil)
    assert ("GIL" in decode_advice(epoch(backend="thread"))) == has_gil
