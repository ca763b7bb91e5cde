"""The ways in which datasets keep their paths. Each makes a dataset of `count` samples."""

import collections
import dataclasses
import hashlib
import os
import time
from pathlib import Path

import numpy as np
import pytest


class Made:
    """`paths(self, i)` gives a sample's files. Their bytes are the sample."""

    delay = 0

    def __init__(self, count, paths, **attributes):
        self.count, self.paths = count, paths
        vars(self).update(attributes)

    def __len__(self):
        return self.count

    def files(self, i):
        made = self.paths(self, i)
        return tuple(map(str, made if isinstance(made, list) else [made]))

    def __getitem__(self, i):
        time.sleep(self.delay)
        return sum(len(Path(path).read_bytes()) for path in self.files(i)), i

    def write(self, size=10):
        for i in range(self.count):
            for path in map(Path, self.files(i)):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(bytes(size + i))
        return self


def names(count):
    return [hashlib.md5(b"%d" % i).hexdigest()[:12] for i in range(count)]


def whole(root, count):
    return [f"{root}/images/c{i % 3}/{name}.jpg" for i, name in enumerate(names(count))]


def table(columns):
    return pytest.importorskip("pandas").DataFrame(columns)


@dataclasses.dataclass(slots=True)
class Record:
    label: int
    file: Path


def a_list(root, n):
    return Made(n, lambda d, i: d.items[i], items=whole(root, n))


def pairs(root, n):
    return Made(n, lambda d, i: d.items[i][1], items=list(enumerate(whole(root, n))))


def named_tuples(root, n):
    kind = collections.namedtuple("Row", "label path")
    return Made(n, lambda d, i: d.rows[i].path, rows=[kind(0, path) for path in whole(root, n)])


def objects_with_slots(root, n):
    return Made(n, lambda d, i: d.rows[i].file, rows=[Record(0, Path(p)) for p in whole(root, n)])


def dicts_in_a_list(root, n):
    rows = [{"meta": {"name": name, "width": 5}} for name in names(n)]
    return Made(n, lambda d, i: d.root / f"{d.rows[i]['meta']['name']}.png", rows=rows, root=root)


def a_dict_by_index(root, n):
    by_index = {i: os.path.relpath(path, root) for i, path in enumerate(whole(root, n))}
    return Made(n, lambda d, i: os.path.join(root, d.by_index[i]), by_index=by_index)


def an_array(root, n):
    return Made(n, lambda d, i: d.array[i], array=np.array(whole(root, n)))


def an_array_of_bytes(root, n):
    return Made(n, lambda d, i: d.array[i].decode(), array=np.array(whole(root, n), "S"))


def an_array_of_rows(root, n):
    rows = np.array([(name, i % 7) for i, name in enumerate(names(n))], object)
    return Made(n, lambda d, i: f"{root}/{d.rows[i, 1]}/{d.rows[i, 0]}.jpg", rows=rows)


def a_structured_array(root, n):
    rows = np.array([(1, name) for name in names(n)], [("label", int), ("name", "U12")])
    return Made(n, lambda d, i: f"{root}/{d.rows[i]['name']}", rows=rows)


def a_column(root, n):
    rows = table({"label": 1, "path": whole(root, n)}).sample(frac=1, random_state=0)
    return Made(n, lambda d, i: d.rows.iloc[i]["path"], rows=rows)


def several_columns(root, n):
    rows = table({"study": [7 * i % 11 for i in range(n)], "id": names(n), "slice": range(n)})
    rows["study"] = rows["study"].astype("category")
    text = f"{root}/{{study}}/{{id}}_{{slice:04}}.dcm"
    return Made(n, lambda d, i: text.format(**d.rows.iloc[i]), rows=rows)


def a_series(root, n):
    return Made(n, lambda d, i: f"{root}/{d.ids.iloc[i]}.jpg", ids=table({"id": names(n)})["id"])


def folders_by_hash(root, n):
    return Made(n, lambda d, i: "{0}/{1[0]}/{1[1]}/{1}.jpg".format(root, d.ids[i]), ids=names(n))


def the_index_alone(root, n):
    return Made(n, lambda d, i: f"{root}/{i + 1:06}.jpg")


def ids_into_a_dict(root, n):
    ids = [1000 + 37 * i for i in range(n)]
    index = Made(
        0, None, images={id: {"file": name} for id, name in zip(ids, names(n), strict=True)}
    )
    return Made(n, lambda d, i: f"{root}/{d.index.images[d.ids[i]]['file']}", ids=ids, index=index)


def indices_into_a_list(root, n):
    chosen = np.random.default_rng(0).permutation(2 * n)[:n]
    return Made(n, lambda d, i: d.items[d.chosen[i]], items=whole(root, 2 * n), chosen=chosen)


def repeated_files(root, n):
    return Made(n, lambda d, i: d.items[i % len(d.items)], items=whole(root, n // 2))


def a_closure(root, n):
    items = whole(root, n)
    return Made(n, lambda d, i: items[i])


def masks_in_another_list(root, n):
    masks = [f"{root}/masks/{name[::-1]}.png" for name in names(n)]
    return Made(n, lambda d, i: [d.images[i], d.masks[i]], images=whole(root, n), masks=masks)


def masks_by_replacing(root, n):
    def paths(d, i):
        return [d.items[i], d.items[i].replace("/images/", "/labels/").replace(".jpg", "_gt.png")]

    return Made(n, paths, items=whole(root, n))


def two_extensions(root, n):
    return Made(n, lambda d, i: f"{root}/{d.ids[i]}.{['jpg', 'png'][i // 2 % 2]}", ids=names(n))


def rows_by_label(root, n):
    rows = table({"id": names(n)}).sample(frac=1, random_state=0)
    return Made(n, lambda d, i: f"{root}/{d.rows.loc[i, 'id']}.jpg", rows=rows)


def names_in_the_index(root, n):
    rows = table({"id": names(n), "label": 1}).set_index("id")
    return Made(n, lambda d, i: f"{root}/{d.rows.index[i]}", rows=rows)


def numbers_among_floats(root, n):
    rows = np.array([(17 * i + 100, 0.5) for i in range(n)])
    return Made(n, lambda d, i: f"{root}/{int(d.rows[i, 0])}.png", rows=rows)


def two_lookups(root, n):
    inner, odd = ids_into_a_dict(root, 2 * n), range(1, 2 * n, 2)
    return Made(n, lambda d, i: d.inner.files(d.odd[i])[0], inner=inner, odd=odd)


def masks_with_another_prefix(root, n):
    items = [f"{root}/image_{name}.png" for name in names(n)]
    return Made(n, lambda d, i: [d.items[i], d.items[i].replace("/image_", "/mask_")], items=items)


SHAPES = [
    *(rows_by_label, names_in_the_index, numbers_among_floats, two_lookups),
    masks_with_another_prefix,
    *(a_list, pairs, named_tuples, objects_with_slots, dicts_in_a_list, a_dict_by_index, an_array),
    *(an_array_of_bytes, an_array_of_rows, a_structured_array, a_column, several_columns, a_series),
    *(folders_by_hash, the_index_alone, ids_into_a_dict, indices_into_a_list, repeated_files),
    *(a_closure, masks_in_another_list, masks_by_replacing, two_extensions),
]
