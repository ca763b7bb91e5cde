"""Train a ResNet on a folder of photos, and write its predictions for the held-out photos.

    python examples/fine_tune.py PHOTOS OUT
    torchrun --nproc-per-node 2 examples/fine_tune.py PHOTOS OUT

PHOTOS has one subfolder for each class. OUT gets checkpoint.pt and predictions.csv. If the
checkpoint exists, training goes on from there.
"""

from __future__ import annotations

import argparse
import csv
import os
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import distributed

from shmloader import DataLoader, ImageFolder
from shmloader import transforms as T

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
DEVICE = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--pretrained", action="store_true", help="download ImageNet's weights")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--checkpoint-every", type=int, default=100, metavar="STEPS")
    return parser.parse_args()


def split_photos(root: Path, size: int) -> tuple[Any, Any]:
    """Return 80% of each class for training, and 20% for evaluation. Every rank gets the same."""
    floats = [T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    training, held_out = ImageFolder(root).split([0.8, 0.2], seed=0)
    training.transform = T.Compose([T.RandomResizedCrop(size), T.RandomHorizontalFlip(), *floats])
    held_out.transform = T.Compose([T.Resize(size * 8 // 7), T.CenterCrop(size), *floats])
    return training, held_out


def train(model: Any, dataset: Any, arguments: argparse.Namespace) -> None:
    loader = DataLoader(
        dataset,
        arguments.batch_size,
        weights="balanced",  # each class is drawn equally often
        drop_last=True,
        on_error="replace",
        max_errors=0.5,  # a damaged file in a small class is drawn many times
        rank=RANK,
        world_size=RANKS,
        persistent_workers=True,
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if (checkpoint := arguments.out / "checkpoint.pt").exists():
        for name, state in torch.load(checkpoint, map_location="cpu").items():
            parts[name].load_state_dict(state)
    parallel = torch.nn.parallel.DistributedDataParallel(model) if RANKS > 1 else model
    with loader:
        for epoch in range(loader.state_dict()["epoch"], arguments.epochs):
            for step, (images, labels) in enumerate(loader, 1):
                logits = parallel(torch.from_numpy(images).to(DEVICE))
                loss = torch.nn.functional.cross_entropy(
                    logits, torch.from_numpy(labels).to(DEVICE)
                )
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                if step % arguments.checkpoint_every == 0:
                    save(parts, checkpoint)
            save(parts, checkpoint)
            if RANK == 0:
                print(f"Epoch {epoch} is done.", flush=True)


def save(parts: dict[str, Any], path: Path) -> None:
    if RANK == 0:
        unfinished = path.with_suffix(".partial")
        torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
        unfinished.replace(path)


def predict(model: Any, dataset: Any, batch_size: int) -> dict[int, int]:
    """Return the predicted label for the index of each photo that could be loaded."""
    for buffer in model.buffers() if RANKS > 1 else ():  # each rank has its own batch statistics
        distributed.broadcast(buffer, 0)
    model.eval()
    options: dict[str, Any] = {
        "on_error": "skip",
        "max_errors": 1.0,
        "rank": RANK,
        "world_size": RANKS,
    }
    predictions: dict[int, int] = {}
    with DataLoader(dataset, batch_size, with_indices=True, pad_last=True, **options) as loader:
        for indices, (images, _) in loader:
            with torch.no_grad():
                labels = model(torch.from_numpy(images).to(DEVICE)).argmax(1)
            predictions.update(zip(indices.tolist(), labels.tolist(), strict=True))
    predictions.pop(-1, None)  # the index of padding rows
    shares = [predictions] * RANKS
    if RANKS > 1:
        distributed.all_gather_object(shares, predictions)
    return {index: label for share in shares for index, label in share.items()}


def write_csv(dataset: Any, predictions: dict[int, int], path: Path) -> None:
    """Write a row for each photo. One that could not be loaded has no prediction."""
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(["file", "class", "prediction"])
        for index, (photo, label) in enumerate(dataset.samples):
            predicted = dataset.classes[predictions[index]] if index in predictions else ""
            writer.writerow(map(as_text, [photo, dataset.classes[label], predicted]))


def as_text(cell: str) -> str:
    """Keep a spreadsheet from running a name such as "=1+1" as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def main() -> None:
    arguments = parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    if DEVICE != "cpu":
        torch.cuda.set_device(DEVICE)
    if RANKS > 1:
        distributed.init_process_group("gloo" if DEVICE == "cpu" else "nccl")
    training, held_out = split_photos(arguments.photos, arguments.image_size)
    torch.manual_seed(0)
    model = torchvision.models.resnet18(weights="DEFAULT" if arguments.pretrained else None)
    model.fc = torch.nn.Linear(model.fc.in_features, len(training.classes))
    train(model.to(DEVICE), training, arguments)
    predictions = predict(model, held_out, arguments.batch_size)
    if RANK == 0:
        write_csv(held_out, predictions, arguments.out / "predictions.csv")
        right = sum(held_out.targets[index] == label for index, label in predictions.items())
        print(f"{right} of {len(predictions)} predictions are right.")
    if RANKS > 1:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
