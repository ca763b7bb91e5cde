"""What the columns of an Arrow table mean: images, labels and class names."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...errors import DatasetError, printable

_BYTES = ("binary", "large_binary", "binary_view")
_TEXT = ("string", "large_string", "string_view")


def check_schema(schema: Any, image: str, label: str | None, title: str) -> None:
    """Raise unless both columns exist, and the first can hold images."""
    check_names(schema.names, image, label, title)
    if all(part is None for part in empty_parts(schema, image)):
        kind = schema.field(image).type
        raise DatasetError(
            f"Column {image!r} of {printable(title)} has the type {kind}. It must hold bytes, "
            "paths, or structs with the fields bytes and path. Choose another with image=."
        )


def check_names(names: Iterable[Any], image: str, label: str | None, title: str) -> None:
    names = list(names)
    for option, name in (("image", image), ("label", label)):
        if name is not None and (count := names.count(name)) != 1:
            raise DatasetError(
                f"{printable(title)} has {count or 'no'} column{'s' * bool(count)} {name!r}. Its "
                f"columns are {', '.join(map(repr, names))}. Choose one with {option}="
                + (", or pass label=None." if option == "label" else ".")
            )


def image_parts(images: Any) -> tuple[Any, Any]:
    """Split an array of images into an array of bytes and one of paths. Either may be None."""
    images = _plain(images)
    data = paths = images
    if pa.types.is_struct(images.type):
        fields = dict(zip((field.name for field in images.type), images.flatten(), strict=True))
        data, paths = (_plain(fields.get(name, pa.nulls(0))) for name in ("bytes", "path"))
    if str(data.type) == "binary_view":
        data = data.cast(pa.large_binary())
    return (
        data if str(data.type) in _BYTES else None,
        paths.cast(pa.large_string()) if str(paths.type) in _TEXT else None,
    )


def empty_parts(schema: Any, image: str) -> tuple[Any, Any]:
    """Return `image_parts` for no rows, which shows what a column can hold."""
    return image_parts(pa.nulls(0, schema.field(image).type))


def spans_of(data: Any) -> tuple[Any, NDArray[np.int64], NDArray[np.int64]]:
    """Return the buffer of an array of bytes, and each value's start and size. A null has none."""
    _, offsets, buffer = data.buffers()
    dtype = np.dtype(np.int64 if pa.types.is_large_binary(data.type) else np.int32)
    bounds = np.frombuffer(offsets, dtype, len(data) + 1, data.offset * dtype.itemsize)
    sizes = np.diff(bounds).astype(np.int64)
    if data.null_count:
        sizes[~valid(data)] = 0
    return buffer or pa.py_buffer(b""), bounds[:-1].astype(np.int64), sizes


def valid(array: Any) -> NDArray[np.bool_]:
    """Return whether each value is not null."""
    return np.array(array.is_valid().to_pylist() if array.null_count else [True] * len(array), bool)


def plain_labels(labels: Any) -> Any:
    """Return a chunked array of labels with the type that all shards can share."""
    labels = _plain(labels.combine_chunks())
    return labels.cast(pa.large_string()) if str(labels.type) in _TEXT else labels


def label_values(labels: Any, name: str) -> NDArray[Any]:
    """Return labels as a NumPy array. A null gets a stand-in, as its sample fails anyway."""
    kind = labels.type
    if str(kind) in _TEXT:
        encoded = labels.fill_null("").dictionary_encode()  # equal labels then share one string
        return np.array(encoded.dictionary.to_pylist(), object).take(np.asarray(encoded.indices))
    present = labels.drop_null()
    rows = None
    if hasattr(present, "value_lengths"):
        lengths = present.value_lengths().unique().to_pylist() or [0]
        rows = present.flatten() if len(lengths) == 1 else None
    values = present if rows is None else rows
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    if values.null_count or not any(check(values.type) for check in checks):
        raise DatasetError(
            f"Column {name!r} has the type {kind}. A label must be a number, a string, or a list "
            "of numbers that has one length in all rows. Choose another with label=, or pass "
            "label=None."
        )
    array = values.to_numpy(zero_copy_only=False)
    array = array if rows is None else array.reshape(len(present), lengths[0])
    result = np.full((len(labels), *array.shape[1:]), -1).astype(array.dtype)
    result[valid(labels)] = array
    return result


def class_names(schema: Any, label: str | None) -> list[str] | None:
    """Return the names of a ClassLabel, which the `datasets` library keeps in the schema."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return list(map(str, features[label]["names"]))
    except (LookupError, TypeError, ValueError):
        return None


def _plain(array: Any) -> Any:
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
