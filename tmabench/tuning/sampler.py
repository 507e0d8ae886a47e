"""Our Optuna sampler. It proposes whole, valid, untried configs, by a Gaussian process's expected improvement."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial

from tmabench.kernels import Config
from tmabench.tuning.grid import ABSENT, Floats, Grid, Point, Points, SearchSpace
from tmabench.tuning.process import Process, normal_scores

POINT = "point"  # The attribute of an Optuna trial that holds its config's point, absent knobs included.

_FIRST_TRIALS = 6  # Random, where no starts are given.
_MOST_FITTED = 128  # A fit's cost is cubic in its trials.
_PARENTS = 6
_MUTANTS = 400
_STRANGERS = 200
_LISTED_STRANGERS = 600
_MODEL_MARGIN = 1.12
_UNGUIDED_EVERY = 6
_MOST_CHECKS = 150  # Of validity, in each pass over candidates.


class Exhausted(Exception):
    """Every valid config has been tried."""


def distributions(grid: Grid) -> dict[str, BaseDistribution]:
    """A knob's parameter is the position of its value."""
    return {
        name: IntDistribution(0, len(values) - 1)
        if grid.is_ordered(name)
        else CategoricalDistribution(range(len(values)))
        for name, values in grid.values.items()
    }


class ProcessSampler(BaseSampler):
    """Spaces are too large to list, and a validity check costs more than a prediction.

    So candidates are made as points, mostly near the best trials, and only the most promising are checked.
    """

    def __init__(
        self, space: SearchSpace, grid: Grid, seed: int, estimate: Callable[[Config], float] | None = None
    ) -> None:
        self._space, self._grid, self._estimate = space, grid, estimate
        self._rng = np.random.default_rng(random.Random(seed).getrandbits(64))
        self._samples: Iterator[Point] = map(grid.point, space.samples(random.Random(seed)))
        self._pool: list[Point] = []  # Random valid points, which reach where changes to known ones don't.
        self._estimates: dict[Point, float] = {}  # Of each point checked so far. Infinite for an invalid one.
        self._cutoff = math.inf  # A candidate's estimate must be below it.
        self._listed = dict.fromkeys(self._samples) if space.listed else {}  # Every valid point, in random order.
        if self._listed:
            self._samples = iter(self._listed)
        self._list = np.array(list(self._listed))
        self._distributions = distributions(grid)
        self._process: Process | None = None
        self._fitted = 0
        self._changed_knob = np.repeat(np.arange(len(grid.sizes)), grid.sizes)
        self._changed_value = np.concatenate([np.arange(size) for size in grid.sizes])

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._distributions

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        """Raises `Exhausted`."""
        trials = [other for other in study.get_trials(deepcopy=False) if POINT in other.user_attrs]
        costs = {other.user_attrs[POINT]: other.value for other in trials}
        point = self._propose(costs)
        return {name: max(position, 0) for name, position in zip(self._grid.values, point, strict=True)}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise ValueError(f"{param_name} is not a knob of this sampler's space")

    def _propose(self, costs: dict[Point, float | None]) -> Point:
        """A pending trial has no cost yet, and a failed one's is infinite."""
        fresh = (point for point in self._samples if point not in costs)
        self._pool = [point for point in self._pool[-_STRANGERS:] if point not in costs]
        self._pool += itertools.islice(fresh, 1)
        if not self._pool:
            raise Exhausted
        scored = {point: cost for point, cost in costs.items() if cost is not None}
        if len(costs) < _FIRST_TRIALS or len(set(scored.values())) < 2:
            return self._pool[-1]

        order = np.argsort(list(scored.values()), kind="stable")
        points = np.array(list(scored))[order]
        scores = normal_scores(np.array(list(scored.values())))[order]
        process = self._fit(points, scores, [point for point in costs if point not in scored])

        parents = points[:_PARENTS]
        # The model rules out what it rates well behind the measured leaders. It is sometimes wrong, so not always.
        leaders = max(self._estimated(tuple(point)) for point in parents[:3].tolist())
        self._cutoff = _MODEL_MARGIN * leaders if len(costs) % _UNGUIDED_EVERY else math.inf
        pool = np.array(self._pool)
        candidates = np.vstack([self._changes(parents[:3]), self._mutants(parents, points), self._strangers(), pool])
        best = self._most_promising(process, candidates, costs) or self._pool[-1:]
        # One step uphill from the most promising.
        best = self._most_promising(process, np.vstack([best, self._changes(np.array(best))]), costs) or best
        return best[0]

    def _fit(self, points: Points, scores: Floats, pending: list[Point]) -> Process:
        """`points` come best first. Past the limit, it fits the best and an even spread of the rest."""
        self._process = self._process or Process(self._grid)
        steps = min(30, (4 if len(points) < 64 else 1) * (len(points) - self._fitted))
        self._fitted = len(points)
        if len(points) > _MOST_FITTED:
            best = _MOST_FITTED // 2
            kept = np.append(np.arange(best), np.linspace(best, len(points) - 1, best).astype(int))
            points, scores = points[kept], scores[kept]
        self._process.fit(points, scores, np.array(pending, dtype=np.int64).reshape(-1, points.shape[1]), steps)
        return self._process

    def _most_promising(self, process: Process, candidates: Points, tried: dict[Point, float | None]) -> list[Point]:
        """Up to three valid, untried candidates, best first."""
        distinct = dict.fromkeys(map(tuple, candidates.tolist()))
        points = [point for point in distinct if point not in tried and self._estimates.get(point, 0) < self._cutoff]
        if self._listed:
            points = [point for point in points if point in self._listed]
        if not points:
            return []
        order = np.argsort(-process.expected_improvement(np.array(points)), kind="stable")
        ranked: Iterator[Point] = (points[index] for index in order[:_MOST_CHECKS])
        return list(itertools.islice((point for point in ranked if self._estimated(point) < self._cutoff), 3))

    def _estimated(self, point: Point) -> float:
        if point not in self._estimates:
            config = self._grid.config(point)
            valid = config in self._space
            self._estimates[point] = math.inf if not valid else self._estimate(config) if self._estimate else 1.0
        return self._estimates[point]

    def _changes(self, parents: Points) -> Points:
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
        """Valid points with half their knobs drawn afresh or, where there is a list, any from it."""
        if self._listed:
            return self._list[self._rng.integers(len(self._list), size=_LISTED_STRANGERS)]
        before = self._rng.choice(np.array(self._pool), _STRANGERS)
        kept = (before == ABSENT) | (self._rng.random(before.shape) < 0.5)
        return np.where(kept, before, self._rng.integers(self._grid.sizes, size=before.shape))
