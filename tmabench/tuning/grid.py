"""What a search needs of a space, and the space's configs as numbers."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tmabench.kernels import Config, Value

Point = tuple[int, ...]  # For each knob, the position of its value.
Points = NDArray[np.int64]
Floats = NDArray[np.float64]

ABSENT = -1  # The position of a knob that a config lacks.

_MOST_PAIRED = 12  # Knobs. Their pairs grow as the square.


class SearchSpace(Protocol):
    """A workload's `Space` is one, and so is a measured table."""

    @property
    def knobs(self) -> Mapping[str, tuple[Value, ...]]: ...

    @property
    def listed(self) -> bool:
        """Whether all its samples together cost little."""

    def __contains__(self, config: Config) -> bool:
        """Whether it is valid, and so can be tried."""

    def complete(self, values: Mapping[str, Value]) -> Config:
        """A config, valid or not, from a value for every knob: those that don't apply are dropped."""

    def samples(self, rng: random.Random) -> Iterator[Config]:
        """Distinct valid configs in random order, until there are no more."""


class Grid:
    """Gives each config a point, and each point features whose squared distances say how unlike two configs are.

    A knob has up to three kinds of distance: whether two values differ, how far apart their logarithms are, and whether
    just one is a power of two. Hardware limits fall on products of sizes, so each pair of sizes has a distance too.
    Each distance is a group of features, to which the process gives a weight.
    """

    def __init__(self, knobs: Mapping[str, Sequence[Value]]) -> None:
        self.values = {name: _ordered(values) for name, values in knobs.items()}
        self.sizes = np.array([len(values) for values in self.values.values()])
        self._positions = {name: {v: i for i, v in enumerate(values)} for name, values in self.values.items()}
        self._multipliers = np.random.default_rng(0).integers(1 << 62, size=len(self.sizes)) | 1
        axes = [_axes(values) for values in self.values.values()]
        groups = list(map(_groups, axes))
        self._tables = {knob: _centred(np.hstack(own)) for knob, own in enumerate(groups) if own}
        self._roundness = [_centred(_is_round(own).sum(axis=1)) for own in axes]

        sizes = [knob for knob, own in enumerate(axes) if len(own) > 2 and own.size and (own > 0).all()][:_MOST_PAIRED]
        self._logs = {knob: _centred(np.log(axes[knob]).sum(axis=1)) for knob in sizes}
        pairs = list(itertools.combinations(sizes, 2))
        spans = np.array([np.ptp(self._logs[a]) + np.ptp(self._logs[b]) + 1e-9 for a, b in pairs])
        self._pairing = np.array([[knob in pair for pair in pairs] for knob in sizes]) * 1.5 / spans

        # Groups of one family tend to matter together: those of a knob are one, and each pair is its own.
        counts = [len(own) for own in groups if own]
        self.family_of_group = np.repeat(np.arange(len(counts) + len(pairs)), counts + [1] * len(pairs))
        self.pairs = len(pairs)  # Their groups come last.
        widths = [group.shape[1] for own in groups for group in own] + [1] * len(pairs)
        self.group_of_feature = np.repeat(np.arange(len(widths)), widths)

    def point(self, config: Config) -> Point:
        return tuple(own[config[name]] if name in config else ABSENT for name, own in self._positions.items())

    def config(self, point: Sequence[int]) -> Config:
        pairs = zip(self.values.items(), point, strict=True)
        return Config({name: values[position] for (name, values), position in pairs if position != ABSENT})

    def keys(self, points: Points) -> Points:
        """A 64-bit hash of each."""
        return points @ self._multipliers

    def features(self, points: Points) -> Floats:
        columns = [table[points[:, knob]] for knob, table in self._tables.items()]
        if self.pairs:
            columns.append(np.column_stack([own[points[:, knob]] for knob, own in self._logs.items()]) @ self._pairing)
        return np.hstack(columns)

    def roundness(self, points: Points) -> Floats:
        """How many more of each one's sizes are powers of two than is usual."""
        total: Floats = np.sum([own[points[:, knob]] for knob, own in enumerate(self._roundness)], axis=0)
        return total


def _axes(values: Sequence[Value]) -> Floats:
    """The numbers in each value: one in 128, two in 64x128, and 0 in "none". Words have no columns."""
    try:
        axes = np.array([[0.0] if v == "none" else [float(part) for part in str(v).split("x")] for v in values])
    except ValueError:
        return np.empty((len(values), 0))
    return axes if np.isfinite(axes).all() else axes[:, :0]


def _ordered(values: Sequence[Value]) -> tuple[Value, ...]:
    axes = _axes(values)
    return tuple(values[i] for i in sorted(range(len(values)), key=lambda i: tuple(axes[i])))


def _centred(table: NDArray[Any]) -> Floats:
    """With a last row of zeros, which an absent knob takes."""
    return np.concatenate([table - table.mean(axis=0), np.zeros_like(table[:1])])


def _is_round(axes: Floats) -> NDArray[np.bool_]:
    round_: NDArray[np.bool_] = (np.frexp(axes)[0] == 0.5) | (axes == 0)
    return round_


def _groups(axes: Floats) -> list[Floats]:
    """A row for each value of a knob."""
    if len(axes) < 3:
        return [np.array([[0.0], [1.0]])] if len(axes) == 2 else []
    groups = [np.eye(len(axes)) * math.sqrt(0.5)]
    for axis in [*axes.T, axes.prod(axis=1)] if axes.shape[1] > 1 else axes.T:
        scale = np.log(axis) if (axis > 0).all() else np.unique(axis, return_inverse=True)[1]
        if span := np.ptp(scale):
            groups.append(1.3 * scale[:, None] / span)
        if 1 < _is_round(axis).sum() < len(axis) - 1:
            groups.append(_is_round(axis)[:, None].astype(np.float64))
    return groups
