from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from nvidia.dali import fn, pipeline_def, types

from .. import recipes
from ..jobs import MEAN, STD, Job, list_images
from . import CPUS, Epochs


def _epochs(
    root: str,
    job: Job,
    views_of: Callable[[Any], list[Any]],
    as_array: Callable[[Any], Any] = np.asarray,
    device_id: int | None = None,
    **options: Any,
) -> Epochs:
    """Run a pipeline in which `views_of` makes one or more images from each file."""
    paths, labels = list_images(root, job)

    def graph() -> tuple[Any, ...]:
        files, targets = fn.readers.file(files=paths, labels=labels, shuffle_after_epoch=True)
        return *map(_flip_and_normalise, views_of(files)), targets

    define = pipeline_def(
        batch_size=job.batch_size, num_threads=CPUS, device_id=device_id, **options
    )
    pipeline = define(graph)()
    pipeline.build()

    def batches() -> Iterator[tuple[Any, Any]]:
        while True:  # views of DALI's buffers: its framework iterators would add a copy
            *views, targets = (as_array(output.as_tensor()) for output in pipeline.run())
            yield views if len(views) > 1 else views[0], targets

    return Epochs(batches(), len(paths), job.batch_size)


def _flip_and_normalise(images: Any) -> Any:
    return fn.crop_mirror_normalize(
        images,
        dtype=types.FLOAT,
        output_layout="CHW",
        mean=[255 * value for value in MEAN],
        std=[255 * value for value in STD],
        mirror=fn.random.coin_flip(),
    )


def _decode_and_resize(files: Any, job: Job, device: str = "cpu") -> Any:
    if job.random_crop:
        images = fn.decoders.image_random_crop(
            files,
            device=device,
            random_area=[0.08, 1.0],
            random_aspect_ratio=[3 / 4, 4 / 3],
            num_attempts=10,
        )
    else:
        images = fn.decoders.image(files, device=device)
    return fn.resize(images, size=[job.image_size] * 2)  # linear, with antialiasing


def on_cpu(root: str, job: Job) -> Epochs:
    return _epochs(root, job, lambda files: [_decode_and_resize(files, job)])


def on_gpu(root: str, job: Job) -> Epochs:
    """The first GPU decodes and transforms, and the batches stay on it."""
    import torch

    def views_of(files: Any) -> list[Any]:
        return [_decode_and_resize(files, job, "mixed")]

    return _epochs(root, job, views_of, torch.from_dlpack, device_id=0)


def rand_augment(root: str, job: Job) -> Epochs:
    from nvidia.dali.auto_aug.rand_augment import rand_augment as augment

    def views_of(files: Any) -> list[Any]:
        images = _decode_and_resize(files, job)
        as_torchvision = {"fill_value": 0, "interp_type": types.INTERP_NN}
        return [augment(images, recipes.OPERATIONS, recipes.MAGNITUDE, **as_torchvision)]

    return _epochs(root, job, views_of, enable_conditionals=True)


def _chance(probability: float) -> Any:
    return fn.random.coin_flip(probability=probability, dtype=types.BOOL)


def _around(centre: float, limit: float) -> Any:
    return fn.random.uniform(range=[centre - limit, centre + limit])


def _one_view(images: Any, view: recipes.View) -> Any:
    """DALI turns each `if` on a random value into a choice for each image."""
    images = fn.random_resized_crop(
        images, size=[view.side] * 2, random_area=view.area, interp_type=types.INTERP_CUBIC
    )
    coloured = _chance(1 - recipes.GREY_CHANCE)
    if _chance(recipes.JITTER_CHANCE):
        images = fn.color_twist(  # one pass does the jitter and the grey
            images,
            brightness=_around(1, recipes.BRIGHTNESS),
            contrast=_around(1, recipes.CONTRAST),
            saturation=_around(1, recipes.SATURATION) * coloured,
            hue=_around(0, 360 * recipes.HUE),
        )
    elif not coloured:
        images = fn.saturation(images, saturation=0.0)
    if _chance(view.blur_chance):
        sigma = fn.random.uniform(range=recipes.BLUR_SIGMA)
        images = fn.gaussian_blur(images, sigma=sigma, window_size=recipes.BLUR_TAPS)
    if view.solarize_chance and _chance(view.solarize_chance):
        levels = list(range(256))
        values = [n if n < recipes.SOLARIZE_THRESHOLD else 255 - n for n in levels]
        images = fn.lookup_table(images, keys=levels, values=values, dtype=types.UINT8)
    return images


def multi_crop(root: str, job: Job) -> Epochs:
    def views_of(files: Any) -> list[Any]:
        images = fn.decoders.image(files)
        return [_one_view(images, view) for view in recipes.VIEWS]

    return _epochs(root, job, views_of, enable_conditionals=True)
