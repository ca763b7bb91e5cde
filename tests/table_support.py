"""Tables and their files, for the tests of ImageTable. Importing it skips them without pyarrow."""

import time
from collections import Counter

import pytest
from support import augment

from shmloader import (
    ImageFolder,
)
from shmloader.datasets.tables import reading

pa = pytest.importorskip("pyarrow", minversion="18")
pq = pytest.importorskip("pyarrow.parquet")


@pytest.fixture(scope="module")
def images(folder):
    return ImageFolder(folder, augment())


@pytest.fixture(scope="module")
def table(images):
    rows = [{"bytes": images.read(n), "path": f"{n}.jpg"} for n in range(len(images))]
    return pa.table({"label": list(images.targets), "image": rows})


@pytest.fixture
def unpacked(monkeypatch):
    """Counts how often each row group is read in this process."""
    counts, read = Counter(), reading.RowGroups._images

    def counted(self, state, group):
        counts[group] += 1
        return read(self, state, group)

    monkeypatch.setattr(reading.RowGroups, "_images", counted)
    return counts


def parquet(table, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **{"row_group_size": 5} | options)
    return path


def arrow(table, path, new=pa.ipc.new_stream, **options):
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, 5)
    return path


def settled(path):
    time.sleep(0.03)  # a file has no version until the clock has moved on
    return path


def contents(dataset):
    return [(dataset.read(n), dataset.targets[n]) for n in range(len(dataset))]


def groups(dataset):
    return {container.group for container in dataset._files._containers}


def with_classes(table, names):
    features = f'{{"info": {{"features": {{"label": {{"names": {names}}}}}}}}}'
    return table.replace_schema_metadata({"huggingface": features.replace("'", '"')})


WRITERS = {
    "snappy": parquet,
    "plain": lambda t, path: parquet(t, path, compression="none", use_dictionary=False),
    "dictionary": lambda t, path: parquet(t, path, compression="none"),
    "stream": arrow,
    "file": lambda t, path: arrow(t, path, pa.ipc.new_file),
    "memory": lambda t, path: t,
}
