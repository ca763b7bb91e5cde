"""Learns how a dataset makes its paths, from the files that some of its samples have opened.

A pattern makes one path for each sample. It joins fixed text and fields, which are the sample's
values or parts of them. It is found from the paths of two samples, and then tried on the others.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..storage.opens import Key, Opened
from .values import Route, Values

_LEAST_RIGHT = 3  # paths that a pattern must explain; any two can be explained
_MOST_PAIRS, _MOST_PATHS = 12, 32  # pairs of samples that are compared; paths of one sample
_FIELD_COST = 1.5  # one character of fixed text costs 1


def _without(separator: str, split: Callable[..., Any]) -> Callable[[str], str]:
    def cut(text: str) -> str:
        folder, slash, name = text.rpartition("/")
        return f"{folder}{slash}{split(name, separator, 1)[0]}"

    return cut


def _after_underscore(cut: Callable[[str], str], text: str) -> str:
    return os.path.basename(cut(text)).partition("_")[2]


def _ending(names: int, cut: Callable[[str], str], text: str) -> str:
    return "/".join(cut(text).split("/")[-names:])


def _characters(start: int, stop: int, text: str) -> str:
    return text[start:stop]


def _padded(width: int, added: int, number: int) -> str:
    return f"{number + added:0{width}}"


# The ways in which a value gets into a path, the most usual first.
_CUTS: list[Callable[[str], str]] = [
    str,
    *(_without(s, split) for s in "._" for split in (str.rsplit, str.split)),
]
_CUTS.append(os.path.dirname)
_TEXT_FORMS: list[Callable[[Any], str]] = [
    functools.partial(_ending, names, cut) for names in (0, 1, 2, 3) for cut in _CUTS
]
_TEXT_FORMS += [functools.partial(_after_underscore, cut) for cut in _CUTS[:2]]
_TEXT_FORMS += [  # as in folders that are named by the start of a hash
    functools.partial(_characters, n * width, (n + 1) * width)
    for width in (1, 2, 3)
    for n in (0, 1, 2)
]
_NUMBER_FORMS: list[Callable[[Any], str]] = [
    functools.partial(_padded, width, added) for added in (0, 1) for width in range(1, 13)
]


def _forms(value: Key) -> list[Callable[[Any], str]]:
    return _TEXT_FORMS if isinstance(value, str) else _NUMBER_FORMS


class Field(NamedTuple):
    route: Route
    form: Callable[[Any], str]


Pattern = tuple[str | Field, ...]


class Rule:
    """The patterns of one dataset. With none, no sample has any path."""

    def __init__(self, values: Values, patterns: Sequence[Pattern] = ()) -> None:
        self._values, self.patterns = values, patterns

    def __call__(self, key: Key) -> list[str]:
        """Return the files that a sample should open. Some may not exist."""
        paths = (self._path(pattern, key) for pattern in self.patterns)
        return list(dict.fromkeys(filter(None, paths)))

    def _path(self, pattern: Pattern, key: Key) -> str | None:
        parts = []
        for part in pattern:
            if isinstance(part, Field):
                value = self._values.at(key, part.route)
                if value is None or part.form not in _forms(value):
                    return None
                part = part.form(value)
            parts.append(part)
        return None if "\0" in (path := "".join(parts)) else path


def learn(dataset: Any, samples: Sequence[Opened], seconds: float = math.inf) -> Rule:
    """Return a rule that explains as many of these samples' paths as it can in so much CPU time."""
    values, patterns = Values(dataset), list[Pattern]()
    unexplained = {sample.key: list(sample.paths[:_MOST_PATHS]) for sample in samples}
    for with_lookups in (False, True):
        values_of = functools.cache(functools.partial(values.of, with_lookups=with_lookups))
        until = time.thread_time() + seconds / 2
        candidates = functools.partial(_candidates, values_of, unexplained, until)
        while found := _best(values, candidates(), samples, unexplained):
            patterns.append(found)
            for key, paths in unexplained.items():
                made = Rule(values, [found])(key)
                paths[:] = [path for path in paths if path not in made]
    return Rule(values, patterns)


def _best(
    values: Values,
    candidates: Iterator[Pattern],
    samples: Sequence[Opened],
    unexplained: dict[Key, list[str]],
) -> Pattern | None:
    """Return the pattern that explains the most of the paths that are left, if any is sound."""
    best, most = None, _LEAST_RIGHT - 1
    for pattern in candidates:
        rule = Rule(values, [pattern])
        made = [(sample, path) for sample in samples for path in rule(sample.key)]
        right = len({path for sample, path in made if path in unexplained[sample.key]})
        if right <= most:
            continue
        # A path that does not exist costs little, as when files have one of two extensions.
        if sum(path not in sample.paths and os.path.exists(path) for sample, path in made) < right:
            best, most = pattern, right
        if most == sum(map(bool, unexplained.values())):
            break
    return best


def _candidates(
    values_of: Callable[[Key], dict[Route, Key]], paths: dict[Key, list[str]], until: float
) -> Iterator[Pattern]:
    keys = [key for key in paths if paths[key]]
    pairs = (pair for gap in (1, 2, 3) for pair in zip(keys, keys[gap:], strict=False))
    for one, other in itertools.islice(pairs, _MOST_PAIRS * (len(keys) >= _LEAST_RIGHT)):
        if time.thread_time() > until:
            return
        fields = _fields(values_of(one), values_of(other))
        for both in zip(paths[one], paths[other], strict=False):
            if both[0] != both[1] and (pattern := _align(both, fields)):
                yield pattern


def _fields(one: dict[Route, Key], other: dict[Route, Key]) -> dict[tuple[str, str], Field]:
    """Return the simplest field for each pair of texts that two samples' values can give."""
    fields: dict[tuple[str, str], Field] = {}
    for route, first in one.items():
        if type(second := other.get(route)) is type(first):
            # Only the whole of a constant, such as a root folder, says more than fixed text does.
            for form in _forms(first)[: 1 if first == second else None]:
                texts = form(first), form(second)
                if all(texts) and (first == second or texts[0] != texts[1]):
                    fields.setdefault(texts, Field(route, form))
    return fields


def _align(paths: tuple[str, str], fields: dict[tuple[str, str], Field]) -> Pattern | None:
    """Return the shortest pattern that gives both paths, by Dijkstra's search, or None."""
    one, other = paths
    present = [(a, b, field) for (a, b), field in fields.items() if a in one and b in other]
    numbers, seen = itertools.count(), set()
    heap: list[tuple[float, int, int, int, Pattern]] = [(0.0, next(numbers), 0, 0, ())]
    while heap:
        cost, _, i, j, pattern = heapq.heappop(heap)
        if (i, j) == (len(one), len(other)):
            return _joined(pattern)
        if (i, j) in seen:
            continue
        seen.add((i, j))
        moves: list[tuple[float, str, str, str | Field]] = [
            (_FIELD_COST, a, b, field)
            for a, b, field in present
            if one.startswith(a, i) and other.startswith(b, j)
        ]
        if (character := one[i : i + 1]) and character == other[j : j + 1]:
            moves.append((1.0, character, character, character))
        for more, a, b, part in moves:
            entry = cost + more, next(numbers), i + len(a), j + len(b), (*pattern, part)
            heapq.heappush(heap, entry)
    return None


def _joined(pattern: Pattern) -> Pattern:
    parts: list[Any] = []
    for kind, group in itertools.groupby(pattern, type):
        members = list(group)
        parts += ["".join(map(str, members))] if kind is str else members
    return tuple(parts)
