"""The points from which a sampler chooses. Most spaces are too large to list, so most come from near the leaders."""

import itertools
import math
import random
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import numpy as np

from tmabench.kernels import Config
from tmabench.tuning.grid import ABSENT, Grid, Point, Points, SearchSpace

_MUTANTS = 400
_STRANGERS = 200
_LISTED_STRANGERS = 600
_LISTED_NEAR = 300
_KNOWN_DESIGNS = 100
_MOST_CHECKS = 40  # Of new designs, in one pass over candidates. Each costs as much as 100 predictions.


@dataclass(frozen=True)
class Guide:
    """A rough model of the costs, and the knobs that it depends on."""

    estimate: Callable[[Config], float]
    knobs: Collection[str]


class ListedCandidates:
    """For a space that can be listed. They are valid by their making."""

    def __init__(self, space: SearchSpace, grid: Grid, seed: int) -> None:
        self._rng = np.random.default_rng(random.Random(seed).getrandbits(64))
        self._every = list(map(grid.point, space.samples(random.Random(seed))))
        self._array = np.array(self._every)
        self._near: dict[Point, tuple[Points, Points]] = {}

    def fresh(self, tried: Collection[Point], count: int) -> list[Point]:
        """Up to so many random valid points that are untried."""
        return list(itertools.islice((point for point in self._every if point not in tried), count))

    def around(self, ranking: Points) -> Points:
        """`ranking` holds the trials, best first."""
        near = [self._rows_near(tuple(point)) for point in ranking[:3].tolist()]
        farther = np.concatenate([near[0][1], *(rows for _, rows in near)])
        some = self._rng.choice(farther, _LISTED_NEAR) if len(farther) > _LISTED_NEAR else farther
        strangers = self._rng.integers(len(self._array), size=_LISTED_STRANGERS)
        points: Points = self._array[np.concatenate([*(rows for rows, _ in near), some, strangers])]
        return points

    def _rows_near(self, point: Point) -> tuple[Points, Points]:
        """Those that differ in one knob, and those that differ in two."""
        if point not in self._near:
            changes = (self._array != point).sum(axis=1)
            self._near[point] = np.flatnonzero(changes == 1), np.flatnonzero(changes == 2)
        return self._near[point]


class DrawnCandidates:
    """For a space of any size. They are made without the rules, so most are invalid."""

    def __init__(self, space: SearchSpace, grid: Grid, seed: int) -> None:
        self._grid = grid
        self._rng = np.random.default_rng(random.Random(seed).getrandbits(64))
        self._samples = map(grid.point, space.samples(random.Random(seed)))
        self._pool: list[Point] = []  # Random valid points, which reach where changes to known ones don't.
        self._changed_knob = np.repeat(np.arange(len(grid.sizes)), grid.sizes)
        self._changed_value = np.concatenate([np.arange(size) for size in grid.sizes])

    def fresh(self, tried: Collection[Point], count: int) -> list[Point]:
        """Each call draws at least one more for the pool."""
        self._pool = [point for point in self._pool[-_STRANGERS:] if point not in tried]
        untried = (point for point in self._samples if point not in tried)
        self._pool += itertools.islice(untried, max(1, count - len(self._pool)))
        return self._pool[::-1][:count]

    def around(self, ranking: Points) -> Points:
        # No change to a point gives it other knobs, so the best with each set of knobs is a parent too.
        _, firsts = np.unique(self._grid.keys(np.minimum(ranking, 0)), return_index=True)
        parents = [ranking[np.union1d(np.arange(min(count, len(ranking))), firsts)] for count in (3, 6)]
        near = [self.changes(parents[0]), self._mutants(parents[1], ranking)]
        return np.vstack([*near, self._pool, self._strangers()] if self._pool else near)

    def changes(self, parents: Points) -> Points:
        """Every change to one knob of each."""
        before = np.repeat(parents, len(self._changed_knob), axis=0)
        after = before.copy()
        knobs, values = np.tile(self._changed_knob, len(parents)), np.tile(self._changed_value, len(parents))
        after[np.arange(len(after)), knobs] = values
        return np.where(before == ABSENT, before, after)

    def _mutants(self, parents: Points, trials: Points) -> Points:
        """Several knobs change at once, since a rule often ties them: to a near value, any, or another trial's."""
        rng, sizes = self._rng, self._grid.sizes
        shape = (_MUTANTS, len(sizes))
        before = parents[(rng.random(_MUTANTS) ** 2 * len(parents)).astype(int)]
        donors = trials[(rng.random(_MUTANTS) ** 2 * len(trials)).astype(int)]
        near = np.clip(before + rng.choice((-1, 1), shape), 0, sizes - 1)
        after = np.where(rng.random(shape) < 0.5, near, rng.integers(sizes, size=shape))
        after = np.where(rng.random(shape) < 3 / np.count_nonzero(sizes > 1), after, before)
        crossed = (rng.random((_MUTANTS, 1)) < 0.3) & (rng.random(shape) < 0.5) & (donors != ABSENT)
        return np.where(before == ABSENT, before, np.where(crossed, donors, after))

    def _strangers(self) -> Points:
        """Valid points with half their knobs drawn afresh."""
        before = self._rng.choice(np.array(self._pool), _STRANGERS)
        kept = (before == ABSENT) | (self._rng.random(before.shape) < 0.5)
        return np.where(kept, before, self._rng.integers(self._grid.sizes, size=before.shape))


class Screen:
    """Passes the candidates that are valid, and that the guide rates below a cutoff.

    Rules and estimates are slow. So a verdict is kept for a whole design: the values of the knobs that the guide sees.
    """

    def __init__(self, space: SearchSpace, grid: Grid, guide: Guide | None) -> None:
        self._space, self._grid, self._guide = space, grid, guide
        self._in_design = np.array([not guide or name in guide.knobs for name in grid.values])
        self._ratings: dict[int, float] = {}  # By design. Infinite for an invalid one.
        self._valid: list[Point] = []

    def rating(self, point: Point) -> float:
        """Of a point that is known to be valid."""
        (key,) = self._designs(np.array([point]))
        return self._rate(key, point) if math.isinf(self._ratings.get(key, math.inf)) else self._ratings[key]

    def known_designs(self, leader: Points) -> Points:
        """The latest valid ones, with the leader's other knobs."""
        return self._with_others_of(leader, np.array(self._valid[-_KNOWN_DESIGNS:] or [tuple(leader)]))

    def hopeful(self, candidates: Points, cutoff: float) -> Points:
        """Those not yet known to fail."""
        return candidates[
            [row for row, key in enumerate(self._designs(candidates)) if self._ratings.get(key, 0) < cutoff]
        ]

    def passing(self, candidates: Points, leader: Points, cutoff: float) -> Iterator[Point]:
        checks = 0
        for key, candidate in zip(self._designs(candidates), candidates, strict=True):
            if key not in self._ratings and (self._space.listed or checks < _MOST_CHECKS):
                checks += 1
                # With other knobs that are known to work, lest one of those get the whole design rejected.
                self._rate(key, tuple(self._with_others_of(leader, candidate).tolist()))
            if self._ratings.get(key, math.inf) < cutoff and self._grid.config(candidate.tolist()) in self._space:
                yield tuple(candidate.tolist())

    def _rate(self, key: int, point: Point) -> float:
        self._ratings[key] = math.inf
        if (config := self._grid.config(point)) in self._space:
            self._ratings[key] = self._guide.estimate(config) if self._guide else 1.0
            self._valid.append(point)
        return self._ratings[key]

    def _designs(self, points: Points) -> list[int]:
        keys: list[int] = self._grid.keys(points * self._in_design).tolist()
        return keys

    def _with_others_of(self, leader: Points, points: Points) -> Points:
        return np.where(self._in_design | (points == ABSENT) | (leader == ABSENT), points, leader)
