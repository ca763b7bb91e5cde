"""Write one image with a grid of augmented samples, each labelled with its label."""

from __future__ import annotations

import argparse

from ..datasets.display import MAX_PIXELS, draw_sheet, load_tiles, output_path
from ..errors import OptionError, printable
from ..options import whole_number
from ..transforms.recipes import IMAGE_SIZES, recipe
from .sources import add_source_arguments, open_dataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    add = parser.add_argument
    add("-o", "--output", default="shmloader-preview.png", help="default: %(default)s")
    add("--count", type=int, default=24, help="samples or views to show (default: %(default)s)")
    add("--image-size", type=int, default=224, help="default: %(default)s")
    add(
        "--recipe",
        choices=list(IMAGE_SIZES),
        default="imagenet",
        help="imagenet (default): a random resized crop and a flip; ffhq: a resize and a flip; "
        "randaugment, trivialaugment: imagenet and that step; multicrop: DINO's ten views",
    )
    add("--seed", type=int, default=0, help="default: %(default)s")


def run(arguments: argparse.Namespace) -> int:
    size = whole_number("--image-size", arguments.image_size)
    count = whole_number("--count", arguments.count)
    if count * size * size > MAX_PIXELS:
        raise OptionError("The sheet would exceed 50 megapixels: lower --count or --image-size.")
    output = output_path("--output", arguments.output)
    transform = recipe(arguments.recipe, size, normalize=False)
    dataset = open_dataset(
        arguments.data, transform, labels=arguments.label_key, image=arguments.image_key
    )
    tiles = load_tiles(dataset, count, arguments.seed, size)
    draw_sheet(tiles, size).save(output)
    print(f"Wrote {len(tiles)} samples to {printable(output)}")
    return 0
