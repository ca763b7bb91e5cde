"""Synthetic photo-like images, for when no real ones are at hand."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import trange

_NOTE = "These images are synthetic: layers of coloured noise, made by tools/synthetic.py.\n"


def photo_like(width: int, height: int, seed: int) -> Image.Image:
    """Noise that is stronger at coarser scales, so that it compresses about as a photo does."""
    rng = np.random.default_rng(seed)
    total = np.full((height, width, 3), 128, np.float32)
    for scale, strength in ((128, 0.6), (24, 0.3), (5, 0.15), (1, 0.04)):
        layer = rng.integers(0, 256, (height // scale + 2, width // scale + 2, 3), np.uint8)
        smooth = Image.fromarray(layer).resize((width, height), Image.Resampling.BILINEAR)
        total += (np.asarray(smooth, np.float32) - 128) * strength
    return Image.fromarray(total.clip(0, 255).astype(np.uint8))


def make_folder(root: Path, count: int, size: tuple[int, int], suffix: str) -> Path:
    """Fill `root` with images in ten classes, unless an earlier call has finished that."""
    note = root / "SYNTHETIC.txt"
    if not note.exists():
        for number in trange(count, desc="Making synthetic images", leave=False, disable=None):
            path = root / f"class{number % 10}" / f"{number:05}{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            photo_like(*size, seed=number).save(path, quality=95, subsampling=0)
        note.write_text(_NOTE)
    return root
