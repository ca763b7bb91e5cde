"""What the columns of an Arrow table mean: images, labels and class names."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...errors import DatasetError, printable, warn

_BYTES = ("binary", "large_binary", "binary_view")
_TEXT = ("string", "large_string", "string_view")


def check_schema(schema: Any, image: str, labels: tuple[str, ...], title: str) -> None:
    """Raise unless all columns exist, and the first can hold images."""
    check_names(schema.names, image, labels, title)
    if all(part is None for part in empty_parts(schema, image)):
        kind = schema.field(image).type
        raise DatasetError(
            f"Column {image!r} of {printable(title)} has the type {kind}. It must hold bytes, "
            "paths, or structs with the fields bytes and path. Choose another with image=."
        )


def check_names(names: Iterable[Any], image: str, labels: tuple[str, ...], title: str) -> None:
    names = list(names)
    for option, name in (("image", image), *(("label", label) for label in labels)):
        if (count := names.count(name)) != 1:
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
    return np.array(array.is_valid(), bool) if array.null_count else np.ones(len(array), bool)


def plain_labels(labels: Any) -> Any:
    """Return a chunked array of labels with the type that all shards can share."""
    labels = labels.combine_chunks()
    labels = labels if isinstance(labels.type, pa.FixedShapeTensorType) else _plain(labels)
    return labels.cast(pa.large_string()) if str(labels.type) in _TEXT else labels


def label_values(labels: Any, name: str) -> NDArray[Any]:
    """Return labels as a NumPy array. A null gets a stand-in, as its sample fails anyway."""
    if str(labels.type) in _TEXT:
        return _text_values(labels, name)
    values, shape = _flattened(_plain(labels).drop_null())
    if isinstance(labels.type, pa.FixedShapeTensorType):
        order = labels.type.permutation or []
        shape = tuple(labels.type.shape) if order == sorted(order) else None
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    if shape is None or values.null_count or not any(check(values.type) for check in checks):
        raise DatasetError(
            f"Column {name!r} has the type {labels.type}. A label must be a number, a string, or a "
            "list of numbers that has one length in all rows, with no nulls in it. Choose another "
            "with label=, or pass label=None."
        )
    array: NDArray[Any] = values.to_numpy(zero_copy_only=False)
    array = array.reshape(len(labels) - labels.null_count, *shape)
    if not labels.null_count:
        return array
    result = np.full((len(labels), *shape), np.array(-1).astype(array.dtype))
    result[valid(labels)] = array
    return result


def _text_values(labels: Any, name: str) -> NDArray[Any]:
    encoded = labels.fill_null("").dictionary_encode()  # equal labels then share one string
    texts, numbers = encoded.dictionary.to_pylist(), np.asarray(encoded.indices)
    is_blank = np.array([not text.strip() for text in texts], bool).take(numbers)
    if count := np.count_nonzero(is_blank) - labels.null_count:
        warn(
            f"In {count:,} of {len(labels):,} rows, column {name!r} is blank. They are loaded with "
            "that label. If it means that the class is not known, leave them out with subset()."
        )
    return np.array(texts, object).take(numbers)


def _flattened(values: Any) -> tuple[Any, tuple[int, ...] | None]:
    """Return the innermost values of nested lists, and their shape in a row if that is fixed."""
    shape: tuple[int, ...] = ()
    while hasattr(values, "value_lengths"):
        lengths = values.value_lengths().unique().to_pylist() or [0]
        if len(lengths) > 1 or values.null_count:
            return values, None
        values, shape = values.flatten(), (*shape, lengths[0])
    return values, shape


def class_names(schema: Any, label: str) -> list[str] | None:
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
