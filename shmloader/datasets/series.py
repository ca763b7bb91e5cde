"""Tells from their names whether files are shards of one dataset, its splits, or its classes.

A series is a set of names that differ only in counters, dates and hashes. Different splits and
configurations differ in more than that.
"""

from __future__ import annotations

import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, NamedTuple

from ..errors import printable, warn
from ..storage.filesystem import without_query

SPLIT_NAME = re.compile(
    r"(train(ing)?|val(id(ation)?)?|test(ing)?|eval(uation)?|dev|hold-?out)[\W_]*(set|data|\d*)",
    re.IGNORECASE,
)

# Archives with these names are no classes. More words here would change the labels of datasets.
_NO_CLASS = re.compile(r"((train(ing)?|val(id(ation)?)?|test|data|images|batch|of)[\W\d_]*)+", re.I)
_SHARD_WORD = re.compile(r"(?<![a-z])(shard|part|chunk)s?(?![a-z])", re.I)
_SHARD_NUMBER = re.compile(r"(?<!\d)0\d{4}")  # as WebDataset and img2dataset write it
_IMAGENET_CLASS = re.compile(r"n\d{8}")

_DECLARED = re.compile(r"(\d+)[-_]of[-_](\d+)(?=[^/]*$)")
_PIECES = re.compile(
    r"""(?P<partition> (?<![^/]) [^/=]+ = ) (?P<value> [^/]+ ) (?=/)
    | (?<![a-z0-9]) (?P<hash>
        [0-9a-f]{8} (?: -[0-9a-f]{4} ){3} -[0-9a-f]{12}
        | [0-9a-f]{16,}
        | (?= [a-f]*\d ) (?= \d*[a-f] ) [0-9a-f]{6,}
        | (?= [a-z0-9]{8} ) \d* (?: [a-z]+\d+ ){2,} [a-z][a-z0-9]*
    ) (?![a-z0-9])
    | (?P<date> \d{4}-\d\d-\d\d (?: [T_\ ] \d\d (?: [-:]?\d\d ){1,2} )? )
    | (?P<number> \d+ )""",
    re.IGNORECASE | re.VERBOSE,
)
# What follows one of these words chooses among datasets, even if it counts 1, 2, 3.
_CHOICE = re.compile(r"(?<![a-z])((v|version|fold)[-_.=]?|(split|subset|config|stage)=)$", re.I)
_MOST_NAMED = 6


class _Name(NamedTuple):
    """A name cut into fixed texts, and the values that lie between them."""

    whole: str
    texts: tuple[str, ...]
    values: tuple[str, ...]
    numbers: tuple[bool, ...]  # whether each value is a plain number, which may be no counter


def _parsed(name: str) -> _Name:
    texts, values, numbers, end = list[str](), list[str](), list[bool](), 0
    declared = _DECLARED.search(name)
    for piece in _PIECES.finditer(name):
        start, stop = piece.span("value") if piece["partition"] else piece.span()
        if _CHOICE.search(name, max(0, start - 10), start) or SPLIT_NAME.fullmatch(
            name[start:stop]
        ):
            continue
        is_counter = bool(declared and start >= declared.start())
        if declared and not (is_counter or piece["partition"]):
            continue  # all before "-00001-of-00003" names one whole dataset
        if piece["hash"] and "/" in name[start:]:
            continue  # it names a revision or a run
        texts.append(name[end:start])
        values.append(name[start:stop])
        numbers.append(bool(piece["number"]) and not is_counter)
        end = stop
    return _Name(name, (*texts, name[end:]), tuple(values), tuple(numbers))


def _is_counter(values: Collection[str], *, in_folder: bool) -> bool:
    """Return whether these different numbers count shards, unlike 10 and 100, or 2014 and 2017."""
    if any(value.startswith("0") for value in values):
        return True
    if not in_folder and (len(values) > 3 or max(map(len, values)) > 4):
        return True
    numbers = sorted(map(int, values))
    return numbers[-1] - numbers[0] < 2 * len(numbers) - 1


def series_of(names: Sequence[str]) -> list[list[str]]:
    """Group relative paths by their series. Each group keeps the order of the paths."""
    groups = _grouped(names)
    return [list(names)] if len(groups) > 1 and _are_counted_through(names) else groups


def _are_counted_through(names: Sequence[str]) -> bool:
    """Return whether files in a folder and below it, in any format, are one run of numbers."""
    stems = [os.path.splitext(os.path.basename(name))[0] for name in names]
    folders = {part for name in names for part in name.split("/")[:-1]}
    return (
        any("/" not in name for name in names)
        and not any(map(_DECLARED.search, names))
        and len({tuple(re.findall(r"\d+", stem)[:1]) for stem in stems}) == len(stems)
        and len(_grouped(stems)) == 1
        and not any(map(SPLIT_NAME.search, folders))
    )


def _grouped(names: Iterable[str]) -> list[list[str]]:
    alike = defaultdict[tuple[str, ...], list[_Name]](list)
    for name in map(_parsed, names):
        alike[name.texts].append(name)
    series = defaultdict[tuple[str, ...], list[str]](list)
    for texts, group in alike.items():
        numbers = {
            place: {name.values[place] for name in group}
            for place in range(len(texts) - 1)
            if all(name.numbers[place] for name in group)
        }
        in_folder = {place for place in numbers if "/" in "".join(texts[place + 1 :])}
        telling = [p for p in numbers if not _is_counter(numbers[p], in_folder=p in in_folder)]
        if any(len(numbers[place]) == len(group) for place in numbers.keys() - telling):
            # One counter runs through all, so a file name's other numbers only describe the file.
            telling = [place for place in telling if place in in_folder]
        for name in group:
            series[(*texts, *(name.values[place] for place in telling))].append(name.whole)
    return list(series.values())


def pattern_for(series: Sequence[str], others: Collection[str]) -> str:
    """Return a folder or a glob pattern that has the names of a series, and none of the others."""
    if len(series) == 1:
        return series[0]
    folder = os.path.commonpath(series)
    if folder and not any(other.startswith(f"{folder}/") for other in others):
        return folder
    names = list(map(_parsed, series))
    columns = [set(values) for values in zip(*(name.values for name in names), strict=False)]

    def pattern(pieces: Iterable[str]) -> str:
        return "".join(map(str.__add__, names[0].texts, [*pieces, ""]))

    plain = pattern("*" if len(values) > 1 else min(values) for values in columns)
    if not fnmatch.filter(others, plain):
        return plain
    return pattern(
        f"[{''.join(sorted({value[0] for value in values}))}]*" if len(values) > 1 else min(values)
        for values in columns
    )


def describe(groups: Sequence[Sequence[str]], folder: str) -> str:
    """Return a quoted pattern for each of several series, whose names start at `folder`."""
    every = {name for group in groups for name in group}
    groups = sorted(groups, key=lambda group: "train" not in group[0])
    patterns = (pattern_for(group, every - set(group)) for group in groups[:_MOST_NAMED])
    shown = ", ".join(f'"{printable(os.path.join(folder, each))}"' for each in patterns)
    return shown + (f" and {len(groups) - _MOST_NAMED} more" if len(groups) > _MOST_NAMED else "")


def shard_number(name: str) -> int | None:
    """Return 1 for a name such as "train-00001-of-00003", or None if it declares no total."""
    declared = _DECLARED.search(name)
    return int(declared[1]) if declared else None


def why_incomplete(series: Iterable[str]) -> str | None:
    """Return how a series differs from what its names declare, as in "-00001-of-00003", or None."""
    by_start = defaultdict[str, list[tuple[str, re.Match[str]]]](list)
    for name in series:
        if declared := _DECLARED.search(name):
            by_start[name[: declared.start()]].append((name, declared))
    for start, shards in by_start.items():
        (first, example), seen = shards[0], dict[int, str]()
        for name, declared in shards:
            earlier = seen.setdefault(int(declared[1]), name)
            if earlier != name or int(declared[2]) != int(example[2]):
                other = printable(first if earlier == name else earlier)
                return f"{other} and {printable(name)} are shards of different saves"
        total = int(example[2])
        lowest = int(0 not in seen and total in seen)  # some programs count from 1
        missing = next((n for n in range(lowest, total + lowest) if n not in seen), None)
        if missing is not None:
            name = f"{start}{missing:0{len(example[1])}}{example[0][len(example[1]) :]}"
            return f"{printable(name)} is missing, and only {len(seen)} of {total} shards are there"
    return None


def warn_unless_one_series(pattern: str, locations: Sequence[str]) -> None:
    """Warn if the files that a pattern has matched are not one whole dataset."""
    paths = list(map(without_query, locations))
    folder = os.path.commonprefix(paths).rpartition("/")[0]  # noqa: RUF071, as it may be a URL
    groups = series_of([path[len(folder) :].lstrip("/") for path in paths])
    if len(groups) > 1:
        warn(
            f"{printable(pattern)} matches files that may be of different splits: "
            f"{describe(groups, folder)}. All are loaded. If you want that, pass them as a list."
        )
    elif groups and (problem := why_incomplete(groups[0])):
        warn(f"Among the files that {printable(pattern)} matches, {problem}.")


def what_archives_are(names: Collection[str]) -> Literal["classes", "shards", "unclear"]:
    """Judge archives that have no class folders by their names, without the suffixes."""
    if len(names := set(names)) < 2:
        return "shards"
    if all(map(_IMAGENET_CLASS.fullmatch, names)):
        return "classes"
    if all(map(_NO_CLASS.fullmatch, names)):
        return "shards"
    have_shard_words = all(map(_SHARD_WORD.search, names))
    if len({re.sub(r"\d+", "", name) for name in names}) == len(names):  # they differ in words
        return "unclear" if have_shard_words else "classes"
    return "shards" if have_shard_words or all(map(_SHARD_NUMBER.search, names)) else "unclear"


def archives_are_classes(names: Collection[str], where: str, advice: str) -> bool:
    """Return whether each archive is one class. If that is unclear, it warns and says no."""
    verdict = what_archives_are(names)
    if verdict == "unclear":
        warn(
            f"The archives in {where} have no class folders. Their names look like those of "
            f"shards, so {advice}"
        )
    return verdict == "classes"
