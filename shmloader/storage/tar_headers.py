"""Reads the headers of a tar's ordinary files and folders, several times faster than tarfile."""

from __future__ import annotations

import os
import zlib
from typing import IO

_BLOCK = 512
_FILE, _FOLDER, _PAX, _LONG_NAME = b"05xL"
_USUAL_HEADERS = 3 * _BLOCK  # a PAX header, one block of its records, and the member's own header
_MOST_EXTRA = 1 << 16  # bytes of PAX records, or of a long name
_ADLER_MODULUS = 65521


def read_plain(file: IO[bytes], offset: int) -> tuple[str, bool, int, bytes] | None:
    """Return (name, is_folder, size, all its headers) for the member at `offset`.

    Returns None for anything else, such as a link, a damaged header or the end marker.
    """
    file.seek(offset)
    data = file.read(_USUAL_HEADERS)
    try:
        header, end, name = data[:_BLOCK], _BLOCK, None
        size = _checked_size(header)
        if (kind := header[156]) in (_PAX, _LONG_NAME) and size <= _MOST_EXTRA:
            end = 2 * _BLOCK + size + -size % _BLOCK
            if end > len(data):
                data += file.read(end - len(data))
            extra, header = data[_BLOCK : _BLOCK + size], data[end - _BLOCK : end]
            name = _pax_path(extra) if kind == _PAX else _text(extra)
            size, kind = _checked_size(header), header[156]
    except ValueError:
        return None
    if kind not in (_FILE, _FOLDER):
        return None
    if name is None:
        name = _text(header[:100])
        if header[345]:
            name = f"{_text(header[345:500])}/{name}"
    return name, kind == _FOLDER, size if kind == _FILE else 0, data[:end]


def _checked_size(header: bytes) -> int:
    """Return the size that a header gives. Raises ValueError if the header is not sound."""
    # The checksum is the sum of the bytes, with spaces in its own place. Half of Adler-32 is
    # one more than the sum, and is much faster to compute.
    total = zlib.adler32(header[:148] + b"        " + header[156:]) & 0xFFFF
    checksum, size = int(header[148:156].rstrip(b"\0 "), 8), int(header[124:136].rstrip(b"\0 "), 8)
    if len(header) < _BLOCK or size < 0 or total != (checksum + 1) % _ADLER_MODULUS:
        raise ValueError
    return size


def _pax_path(records: bytes) -> str | None:
    """Return the path in PAX records, if any. Raises ValueError if they change the data's place."""
    path = None
    while records:  # each is "LENGTH KEY=VALUE\n"
        digits, _, rest = records.partition(b" ")
        key, equals, value = rest[: int(digits) - len(digits) - 2].partition(b"=")
        if not equals or int(digits) < 5 or key.startswith((b"size", b"hdrcharset", b"GNU.")):
            raise ValueError
        if key == b"path":
            path = value.decode()
        records = records[int(digits) :]
    return path


def _text(field: bytes) -> str:
    return os.fsdecode(field.partition(b"\0")[0])
