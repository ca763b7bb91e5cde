"""train.py and the example project train a model, alone and as two ranks."""

import csv
import json
from contextlib import suppress
from pathlib import Path

import psutil
from launching import finish_torchrun, torchrun
from PIL import Image
from support import REPO, photo, train, wait_until
from torch_support import assert_same, torch

from shmloader import ImageFolder


def test_a_run_killed_mid_epoch_and_resumed_ends_with_the_same_weights(folder, tmp_path):
    options = "--model cnn --epochs 3 --batch-size 1 --drop-last --image-size 16"
    common = [REPO / "train.py", folder, *options.split(), "--checkpoint-every", 5, "--checkpoint"]
    finish_torchrun(*common, unbroken := tmp_path / "unbroken.pt")
    with torchrun(*common, resumed := tmp_path / "resumed.pt", "--step-ms", 400) as process:
        wait_until(resumed.exists, 90)
        launcher = psutil.Process(process.pid)
        for victim in [launcher, *launcher.children()]:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
        process.communicate(timeout=20)
    assert 0 < torch.load(resumed)["loader"]["position"] < 22
    finish_torchrun(*common, resumed)
    assert_same(torch.load(resumed)["network"], torch.load(unbroken)["network"])


def test_alone_it_learns(tmp_path):
    for number in range(32):
        (tmp_path / str(number % 2)).mkdir(exist_ok=True)
        Image.new("RGB", (20, 20), ["red", "blue"][number % 2]).save(
            tmp_path / f"{number % 2}/{number}.png"
        )
    options = "--model cnn --epochs 6 --batch-size 8 --image-size 16 --checkpoint"
    done = train(tmp_path, *options.split(), tmp_path / "a.pt", "--json", tmp_path / "report.json")
    assert done.returncode == 0, done.stderr
    losses = json.loads((tmp_path / "report.json").read_text())["losses"]
    assert losses[-1] < losses[0] / 5
    again = train(tmp_path, *options.split(), tmp_path / "a.pt")
    assert again.returncode == 0 and "for 0 images" in again.stdout


def test_the_example_project_resumes_and_predicts_each_file_once(tmp_path):
    import torchvision

    from examples.fine_tune import split_photos

    root, colours = tmp_path / "photos", {"=red": (200, 30, 30), "blue": (30, 30, 200)}
    for (name, colour), count in zip(colours.items(), (10, 25), strict=True):
        (root / name).mkdir(parents=True)
        for number in range(count):
            image = Image.blend(Image.new("RGB", (48, 40), colour), photo(48, 40, number), 0.2)
            image.save(root / name / f"{number}.jpg")
    held_out = [path for path, _ in ImageFolder(root).split([0.8, 0.2])[1].samples]
    Path(held_out[-1]).write_bytes(b"damaged")

    def run(out, epochs):
        options = f"--epochs={epochs}", "--batch-size=4", "--image-size=32"
        finish_torchrun(REPO / "examples" / "fine_tune.py", root, tmp_path / out, *options)
        return torch.load(tmp_path / out / "checkpoint.pt")

    assert run("resumed", 1)["loader"]["epoch"] == 1
    resumed, whole = run("resumed", 2), run("whole", 2)
    assert resumed["loader"] == whole["loader"]
    assert_same(resumed["model"], whole["model"])
    with (tmp_path / "resumed" / "predictions.csv").open(newline="") as file:
        _, *rows = csv.reader(file)
    model = torchvision.models.resnet18(num_classes=2).eval()
    model.load_state_dict(whole["model"])
    photos, names = split_photos(root, 32)[1], ["'=red", "blue"]
    predicted = [names[model(torch.from_numpy(photos[i][0])[None]).argmax()] for i in range(6)]
    classes = ["'=red"] * 2 + ["blue"] * 5
    assert rows == list(map(list, zip(held_out, classes, [*predicted, ""], strict=True)))
