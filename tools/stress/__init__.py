"""What the soaks share."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shmloader import ImageFolder
from shmloader import transforms as T

REPO = Path(__file__).parent.parent.parent


def require(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {problem}")


def dataset(root: Path) -> ImageFolder:
    return ImageFolder(
        root, T.Compose([T.RandomResizedCrop(96), T.RandomHorizontalFlip(), T.ToTensor()])
    )


def checksums(loader: Iterable[Any]) -> list[int]:
    return [zlib.crc32(images, zlib.crc32(labels)) for images, labels in loader]
