"""Two gloo ranks under torchrun, on loopback."""

import csv
import json
import shutil
import socket
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from PIL import Image
from support import REPO, photo, script, train, wait_until
from torch_support import assert_same, torch

from shmloader import ImageFolder

_LAUNCHER = """
os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", *sys.argv[1:]])
"""


@contextmanager
def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    with script(_LAUNCHER, *options, *arguments) as process:
        yield process


def finish(*arguments):
    with torchrun(*arguments) as process:
        _, err = process.communicate(timeout=100)
    assert process.returncode == 0, err


RANK = """
import json, sys, warnings
import torch, torchvision, shmloader, shmloader.torch
from shmloader import transforms as T
warnings.simplefilter("ignore")
torch.distributed.init_process_group("gloo")
rank, root = torch.distributed.get_rank(), sys.argv[1]
paths = [path for path, _ in shmloader.ImageFolder(root).samples]
ours = shmloader.ImageList(paths, range(23), T.Resize((8, 8)))
V = torchvision.transforms
theirs = torchvision.datasets.ImageFolder(root, V.Compose([V.Resize((8, 8)), V.ToTensor()]))
theirs.samples = list(zip(paths, range(23)))
sampler = torch.utils.data.DistributedSampler(theirs, shuffle=False)
lenient = dict(on_error="skip", max_errors=1.0)
loaders = [shmloader.DataLoader(ours, 2, rank=rank, world_size=2, **lenient)] + [
    shmloader.torch.DataLoader(theirs, 1, sampler=sampler, num_workers=1, native=native, **lenient)
    for native in (True, False)
]
one = torch.ones(1)  # kept: PyTorch 2.6 can hang at the end if gloo's thread has to free it
results = []
for loader in loaders:
    results.append([])
    for _, labels in loader:
        torch.distributed.all_reduce(one)  # hangs if the other rank has fewer steps
        results[-1].append(labels.tolist())
json.dump(results, open(f"{root}/{rank}.json", "w"))
torch.distributed.destroy_process_group()
"""


def test_an_odd_set_with_bad_files_on_one_rank_is_covered_exactly_once(folder, tmp_path):
    root = shutil.copytree(folder, tmp_path / "set")
    bad = {0, 1, 8}
    for index, (path, _) in enumerate(ImageFolder(root).samples):
        if index in bad:
            open(path, "w").close()
    (tmp_path / "rank.py").write_text(RANK)
    finish(tmp_path / "rank.py", root)
    core, by_row, whole = zip(
        *(json.loads((root / f"{r}.json").read_text()) for r in range(2)), strict=True
    )
    good = sorted(set(range(23)) - bad)
    assert core[0][0] == [] and all(core[1]) and len(core[0]) == len(core[1]) == 6
    for ranks in (core, by_row):
        assert sorted(i for steps in ranks for step in steps for i in step) == good
    assert [len(steps) for steps in (*by_row, *whole)] == [12] * 4


def test_a_run_killed_mid_epoch_and_resumed_ends_with_the_same_weights(folder, tmp_path):
    options = "--model cnn --epochs 3 --batch-size 1 --drop-last --image-size 16"
    common = [REPO / "train.py", folder, *options.split(), "--checkpoint-every", 5, "--checkpoint"]
    finish(*common, unbroken := tmp_path / "unbroken.pt")
    with torchrun(*common, resumed := tmp_path / "resumed.pt", "--step-ms", 400) as process:
        wait_until(resumed.exists, 90)
        launcher = psutil.Process(process.pid)
        for victim in [launcher, *launcher.children()]:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
        process.communicate(timeout=20)
    assert 0 < torch.load(resumed)["loader"]["position"] < 22
    finish(*common, resumed)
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
        finish(REPO / "examples" / "fine_tune.py", root, tmp_path / out, *options)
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
