"""The quick reader of tar headers agrees with tarfile."""

import io
import tarfile
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from shmloader import DatasetError
from shmloader.storage import archives, tars

NAMES = st.lists(st.text("aé \n=.\udcff", min_size=1, max_size=60), min_size=1, max_size=4)
KINDS = st.sampled_from([tarfile.REGTYPE] * 5 + [tarfile.DIRTYPE, tarfile.SYMTYPE])
MEMBERS = st.lists(st.tuples(NAMES, KINDS, st.integers(0, 1100), st.booleans()), max_size=5)
FORMATS = st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])


def written(members, format):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w", format=format) as archive:
        for parts, kind, size, has_fraction in members:
            info = tarfile.TarInfo("/".join(parts))
            info.type, info.mtime, info.linkname = kind, 1.5 if has_fraction else 1, "a"
            info.size = size * (kind == tarfile.REGTYPE)
            if format != tarfile.USTAR_FORMAT or all(len(part) < 30 for part in parts):
                archive.addfile(info, io.BytesIO(b"x" * size))
    return bytearray(out.getvalue())


def listed(data):
    try:
        return archives.contents(io.BytesIO(data), "a.tar")
    except DatasetError:
        return None


def by_tarfile(data):
    with mock.patch.object(tars, "_read_plain", return_value=None):
        return listed(data)


@given(MEMBERS, FORMATS)
def test_a_sound_tar_has_the_same_contents(members, format):
    assert listed(data := written(members, format)) == by_tarfile(data) is not None


@given(MEMBERS, FORMATS, st.integers(0, 4000))
def test_a_cut_off_tar_is_refused_alike(members, format, length):
    assert listed(data := written(members, format)[:length]) == by_tarfile(data)


def test_any_damage_to_a_header_is_refused():
    data = written([(["a"], tarfile.REGTYPE, 5, True)] * 2, tarfile.PAX_FORMAT)
    for place in (*range(2048, 2048 + 148), *range(3072 + 156, 3072 + 512)):
        data[place] ^= 1
        assert listed(data) is None
        data[place] ^= 1
