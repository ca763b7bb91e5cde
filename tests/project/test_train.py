import json

import pytest
from support import train


@pytest.mark.parametrize("loader", ["shm", "sequential"])
@pytest.mark.slow
def test_the_report_counts_what_was_loaded(folder, tmp_path, loader):
    options = "--epochs 2 --batch-size 4 --image-size 16 --recipe ffhq --limit 10 --drop-last"
    options += " --engine pillow --n-readers 2 --n-decoders 3 --read-slots 5 --batch-slots 4"
    options += " --seed 3 --step-ms 50 --backend thread"
    done = train(folder, "--loader", loader, *options.split(), "--json", tmp_path / "report.json")
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["images"] == 16
    assert report["images_per_second"] == 16 / report["seconds"]
    assert report["seconds"] >= report["seconds_waiting"] + 4 * 0.05
    assert report["parameters"]["seed"] == 3
    assert all(text in done.stdout for text in ("images/s", "Waiting for data", "batch_size"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere does not exist"),
        ([".", "--epochs", "0"], "at least 1"),
        ([".", "--recipe", "multicrop"], "ten views"),
    ],
)
@pytest.mark.slow
def test_a_mistake_gets_a_message_and_no_traceback(arguments, message):
    done = train(*arguments)
    assert done.returncode != 0
    assert message in done.stderr and "Traceback" not in done.stderr
