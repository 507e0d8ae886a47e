"""What a search needs of a space, and the space's configs as numbers."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tmabench.kernels import Config, Value

Point = tuple[int, ...]  # For each knob, the position of its value.
Points = NDArray[np.int64]
Floats = NDArray[np.float64]

ABSENT = -1  # The position of a knob that a config lacks.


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

    A knob has up to three kinds of distance, each at most 1: whether two values differ, how far apart they are in
    order, and whether just one is a power of two. Each is a group of features, to which the process gives a weight.
    """

    def __init__(self, knobs: Mapping[str, Sequence[Value]]) -> None:
        self.values = {name: _ordered(values) for name, values in knobs.items()}
        self.sizes = np.array([len(values) for values in self.values.values()])
        self._positions = {name: {v: i for i, v in enumerate(values)} for name, values in self.values.items()}
        groups = [_groups(values) for values in self.values.values()]
        self.knob_of_group = np.repeat(np.arange(len(groups)), [len(own) for own in groups])
        widths = [group.shape[1] for own in groups for group in own]
        self.group_of_feature = np.repeat(np.arange(len(widths)), widths)
        # An absent knob takes the last row, at the centre of the knob's values.
        self._tables = {
            knob: np.vstack([np.hstack(own), np.hstack(own).mean(axis=0)]) for knob, own in enumerate(groups) if own
        }

    def is_ordered(self, name: str) -> bool:
        return len(_axes(self.values[name]).T) == 1

    def point(self, config: Config) -> Point:
        return tuple(own[config[name]] if name in config else ABSENT for name, own in self._positions.items())

    def config(self, point: Sequence[int]) -> Config:
        pairs = zip(self.values.items(), point, strict=True)
        return Config({name: values[position] for (name, values), position in pairs if position != ABSENT})

    def features(self, points: Points) -> Floats:
        return np.hstack([table[points[:, knob]] for knob, table in self._tables.items()])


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


def _groups(values: Sequence[Value]) -> list[Floats]:
    if len(values) < 3:
        return [np.array([[0.0], [1.0]])] if len(values) == 2 else []
    groups = [np.eye(len(values)) * math.sqrt(0.5)]
    axes = list(_axes(values).T)
    for axis in [*axes, np.prod(axes, axis=0)] if len(axes) > 1 else axes:
        if len(steps := np.unique(axis)[1:]):
            groups.append((axis[:, None] >= steps) / math.sqrt(len(steps)))
        powers_of_two = (np.frexp(axis)[0] == 0.5) | (axis == 0)
        if 1 < powers_of_two.sum() < len(values) - 1:
            groups.append(powers_of_two[:, None].astype(np.float64))
    return groups
