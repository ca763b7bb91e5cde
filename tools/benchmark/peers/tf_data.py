"""tf.data, with the steps of TensorFlow's own ImageNet pipelines, and its autotuning."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ..jobs import Job, list_images
from . import CPUS, Epochs
from .channels_last import scale_and_shift


def _decode_random_crop(data: Any) -> Any:
    corner, size, _ = tf.image.sample_distorted_bounding_box(
        tf.image.extract_jpeg_shape(data),
        tf.zeros([0, 0, 4]),
        min_object_covered=0,
        aspect_ratio_range=(3 / 4, 4 / 3),
        area_range=(0.08, 1.0),
        max_attempts=10,
        use_image_if_no_bounding_boxes=True,
    )
    return tf.io.decode_and_crop_jpeg(data, tf.concat([corner[:2], size[:2]], 0), channels=3)


def threads(root: str, job: Job) -> Epochs:
    paths, labels = list_images(root, job)
    scale, shift = scale_and_shift(job)

    def load(path: Any, label: Any) -> tuple[Any, Any]:
        data = tf.io.read_file(path)
        image = _decode_random_crop(data) if job.random_crop else tf.io.decode_png(data, channels=3)
        image = tf.image.resize(image, (job.image_size, job.image_size))
        return tf.image.random_flip_left_right(image) * scale + shift, label

    options = tf.data.Options()
    options.deterministic = False
    options.threading.private_threadpool_size = CPUS
    options.threading.max_intra_op_parallelism = 1
    dataset = (
        tf.data.Dataset.from_tensor_slices((paths, labels))
        .shuffle(len(paths))
        .repeat()
        .map(load, num_parallel_calls=tf.data.AUTOTUNE)
        .batch(job.batch_size, drop_remainder=True)
        .prefetch(tf.data.AUTOTUNE)
        .with_options(options)
    )
    batches = ((x.transpose(0, 3, 1, 2), y) for x, y in dataset.as_numpy_iterator())
    return Epochs(batches, len(paths), job.batch_size)
