"""Plan variable elimination as a few stages, each of which works on many variables at once."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmc.interop.enumeration.tables import ABSENT, Budget, TooCostlyError

MOST_STAGES = 32
"""Each stage is compiled separately, so this bounds the time to compile."""


class Stage(NamedTuple):
    """Paths of the clique tree, side by side. A mixture has many short paths, and a chain one long one.

    Attributes:
        cliques: Shaped (step, path, axis): the variable that is eliminated, then its remaining
            neighbours. Short paths are padded at their start with `ABSENT`.
        sizes: The number of values along each axis.
        onward: The axes of a step's clique that the message from the step before has.
    """

    cliques: np.ndarray
    sizes: tuple[int, ...]
    onward: tuple[int, ...]


class Route(NamedTuple):
    """Some `rows` of a factor, their `places` among a stage's cliques, and each slot's axis or `ABSENT`."""

    stage: int
    axes: tuple[int, ...]
    rows: np.ndarray
    places: np.ndarray


class Plan:
    """For variables with these `sizes`, and factors that each have a row of variables for each entry.

    The last stage has one extra variable, of one value, whose clique collects the total.
    """

    def __init__(self, sizes: np.ndarray, factors: Sequence[np.ndarray], budget: Budget) -> None:
        self.root, counts = len(sizes), [*sizes.tolist(), 1]
        ties = _eliminated(counts, factors, budget)
        self._rank = np.argsort([*ties, self.root])
        rank = self._rank.tolist()
        cliques = {each: (each, *sorted(others, key=rank.__getitem__)) for each, others in ties.items()}
        self.stages = [*_stages(cliques, counts), Stage(np.full((1, 1, 1), self.root), (1,), ())]
        if len(self.stages) > MOST_STAGES:
            raise TooCostlyError
        self._cliques = np.full((self.root + 1, max(len(stage.sizes) for stage in self.stages)), ABSENT)
        self._homes = np.zeros((self.root + 1, 2), int)
        for number, stage in enumerate(self.stages):
            rows = stage.cliques.reshape(-1, len(stage.sizes))
            budget.check(stage.sizes, len(rows))
            places = np.flatnonzero(rows[:, 0] != ABSENT)
            self._cliques[rows[places, 0], : rows.shape[1]] = rows[places]
            self._homes[rows[places, 0]] = np.stack([np.full(len(places), number), places], 1)

    def routes(self, variables: np.ndarray) -> Iterator[Route]:
        """Each row of a factor goes to the clique of the first of its variables to be eliminated."""
        padded = np.pad(
            np.where(variables < 0, self.root, variables), ((0, 0), (0, 1)), constant_values=self.root
        )
        owners = padded[np.arange(len(padded)), self._rank[padded].argmin(1)]
        axes = (self._cliques[owners][:, None] == variables[..., None]).argmax(-1)
        stages, places = self._homes[owners].T
        kinds = np.column_stack([stages, np.where(variables < 0, ABSENT, axes)])
        for kind in np.unique(kinds, axis=0):
            rows = np.flatnonzero((kinds == kind).all(1))
            rows = rows[np.argsort(places[rows], kind="stable")]
            yield Route(int(kind[0]), tuple(kind[1:].tolist()), rows, places[rows])


def neighbours(count: int, factors: Sequence[np.ndarray]) -> list[set[int]]:
    """For each variable, the others that share an entry of a factor with it."""
    found: list[set[int]] = [set() for _ in range(count)]
    for rows in factors:
        for first, second in itertools.combinations(rows.T, 2):
            tied = (first >= 0) & (second >= 0) & (first != second)
            for code in np.unique(first[tied] * count + second[tied]).tolist():
                found[code // count].add(code % count)
                found[code % count].add(code // count)
    return found


def _eliminated(sizes: list[int], factors: Sequence[np.ndarray], budget: Budget) -> dict[int, set[int]]:
    """The variables in order of minimum degree, each with its neighbours when it is eliminated."""
    tied, done = neighbours(len(sizes) - 1, factors), dict[int, set[int]]()
    queue = sorted((len(others), each) for each, others in enumerate(tied))
    while queue:
        degree, each = heapq.heappop(queue)
        if each not in done and degree == len(others := tied[each]):
            budget.check([sizes[each], *(sizes[other] for other in others)], 1)
            done[each] = others
            for other in others:
                tied[other] |= others - {other}
                tied[other].remove(each)
                heapq.heappush(queue, (len(tied[other]), other))
    return done


class _Path:
    """Cliques of one shape, each of which hands its message to the next in the same way."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.cliques: list[tuple[int, ...]] = []
        self.shape, self.onward, self.level = shape, tuple[int, ...](), 0


def _stages(cliques: dict[int, tuple[int, ...]], sizes: list[int]) -> list[Stage]:
    paths, arriving = list[_Path](), defaultdict[int, list[_Path]](list)
    for variable, clique in cliques.items():
        path, children = _Path(tuple(sizes[each] for each in clique)), arriving.pop(variable, [])
        for child in sorted(children, key=lambda child: -len(child.cliques)):
            onward = tuple(map(clique.index, child.cliques[-1][1:]))
            if child.shape == path.shape and child.onward in ((), onward):
                path, child.onward = child, onward
                break
        else:
            paths.append(path)
        path.cliques.append(clique)
        path.level = max([path.level, *(child.level + 1 for child in children if child is not path)])
        if len(clique) > 1:
            arriving[clique[1]].append(path)
    groups: dict[Any, list[_Path]] = defaultdict(list)
    for path in paths:  # Paths of very different lengths would waste too much on padding.
        groups[path.level, path.shape, path.onward, math.ceil(math.log(len(path.cliques), 4))].append(path)
    stages = []
    for (_, shape, onward, _), group in sorted(groups.items(), key=lambda item: item[0]):
        table = np.full((max(len(path.cliques) for path in group), len(group), len(shape)), ABSENT)
        for column, path in enumerate(group):
            table[-len(path.cliques) :, column] = path.cliques
        stages.append(Stage(table, shape, onward))
    return stages
