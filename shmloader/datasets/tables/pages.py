"""Finds where the values of an uncompressed Parquet column lie in its file.

pyarrow does not tell. The layout is that of parquet.thrift and Encodings.md in the Parquet format.
Only the headers of pages and the lengths of values are read.
"""

from __future__ import annotations

import io
import os
from typing import IO, Any

Span = tuple[int, int]  # the start and the size of a value

_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_PLAIN, _PLAIN_DICTIONARY, _RLE, _RLE_DICTIONARY = 0, 2, 3, 8
_TRUE, _FALSE, _I32, _I64, _BINARY, _STRUCT = 1, 2, 5, 6, 8, 12  # Thrift's compact types


def value_spans(file: IO[bytes], start: int, size: int, rows: int, level: int) -> list[Span] | None:
    """Return the span of each row in a column chunk of byte arrays. That of a null is (0, 0).

    `level` is the column's highest definition level. Returns None for a chunk with another
    encoding, or a damaged one. pyarrow must then read it.
    """
    spans: list[Span] = []
    dictionary: list[Span] = []
    file.seek(start)
    try:
        while len(spans) < rows:
            header = _read_struct(file)
            stop = file.tell() + header[3]
            if not file.tell() <= stop <= start + size:
                return None
            if header[1] == _DICTIONARY_PAGE:
                dictionary = _plain_values(file, header[7][1], stop)
            else:
                spans += _data_page(file, header, stop, level, dictionary, rows - len(spans))
            file.seek(stop)
    except (LookupError, TypeError, ValueError, RecursionError):
        return None
    return spans


def _data_page(
    file: IO[bytes], header: Any, stop: int, level: int, dictionary: list[Span], most: int
) -> list[Span]:
    if header[1] == _DATA_PAGE and (not level or header[5][3] == _RLE):
        count, encoding = header[5][1], header[5][2]
        level_bytes = int.from_bytes(file.read(4), "little") if level else 0
    elif header[1] == _DATA_PAGE_V2:
        count, encoding, level_bytes = header[8][1], header[8][4], header[8][5]
        file.seek(max(0, header[8][6]), os.SEEK_CUR)  # the repetition levels
    else:
        raise ValueError("an unknown kind of page")
    if not (0 <= count <= most and 0 <= level_bytes <= stop - file.tell()):
        raise ValueError("a damaged page")
    levels = file.read(level_bytes)
    defined = _unpack_runs(levels, level.bit_length(), count) if level else [0] * count
    present = defined.count(level)
    if encoding == _PLAIN or not present:
        values = _plain_values(file, present, stop)
    elif encoding in (_PLAIN_DICTIONARY, _RLE_DICTIONARY):
        data = file.read(stop - file.tell())
        values = [dictionary[number] for number in _unpack_runs(data[1:], data[0], present)]
    else:
        raise ValueError("an unknown encoding")
    rest = iter(values)
    return [next(rest) if each == level else (0, 0) for each in defined]


def _plain_values(file: IO[bytes], count: int, stop: int) -> list[Span]:
    """Return the spans of values that each follow their length, and that end at `stop`."""
    spans: list[Span] = []
    position = file.tell()
    while len(spans) < count and position + 4 <= stop:
        size = int.from_bytes(os.pread(file.fileno(), 4, position), "little")
        spans.append((position + 4, size))
        position += 4 + size
    if count and (len(spans), position) != (count, stop):
        raise ValueError("the values do not fill their page")
    return spans


def _unpack_runs(data: bytes, width: int, count: int) -> list[int]:
    """Decode `count` numbers of `width` bits, from a mix of repeated and bit-packed runs."""
    stream = io.BytesIO(data)
    numbers: list[int] = []
    while left := count - len(numbers):
        length, is_packed = divmod(_read_varint(stream), 2)
        if not is_packed:
            numbers += [int.from_bytes(stream.read(-(-width // 8)), "little")] * min(length, left)
            continue
        for _ in range(min(length, -(-left // 8))):
            eight = int.from_bytes(stream.read(width), "little")
            numbers += [eight >> n * width & (1 << width) - 1 for n in range(8)]
        del numbers[count:]
    return numbers


def _read_struct(file: IO[bytes]) -> dict[int, Any]:
    """Read a struct in Thrift's compact protocol. Return its numbers and structs, by field."""
    fields: dict[int, Any] = {}
    field = 0
    while first := file.read(1)[0]:
        step, kind = divmod(first, 16)
        field = field + step if step else _read_signed(file)
        if kind in (_I32, _I64):
            fields[field] = _read_signed(file)
        elif kind == _STRUCT:
            fields[field] = _read_struct(file)
        elif kind == _BINARY:
            file.seek(_read_varint(file), os.SEEK_CUR)
        elif kind not in (_TRUE, _FALSE):
            raise ValueError("a type that no page header has")
    return fields


def _read_signed(file: IO[bytes]) -> int:
    number = _read_varint(file)
    return number >> 1 ^ -(number & 1)


def _read_varint(file: IO[bytes]) -> int:
    number = 0
    for shift in range(0, 42, 7):
        byte = file.read(1)[0]
        number |= (byte & 127) << shift
        if byte < 128:
            return number
    raise ValueError("a number that is too long")
