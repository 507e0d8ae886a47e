"""A search: Optuna's ask and tell over a space's valid configs, on a study that lives only in memory."""

import random
from collections.abc import Iterable, Mapping
from typing import Any

import optuna
from optuna.trial import TrialState

from tmabench.kernels import Config, InputError, nearest
from tmabench.tuning.candidates import Guide
from tmabench.tuning.grid import Grid, SearchSpace
from tmabench.tuning.sampler import POINT, Exhausted, ProcessSampler, distributions

SAMPLERS = ("gp", "tpe", "random")

_MOST_REFUSALS = 10  # TPE knows no rules and repeats itself. After so many in a row, a random config takes the turn.


def check_sampler(name: str) -> None:
    if name not in SAMPLERS:
        raise InputError(f"--sampler {name}: there is no such sampler; {nearest(name, SAMPLERS)}")


class Search:
    """`known` gives the costs of earlier trials; `starts` are tried first. A failure's cost is infinite."""

    def __init__(
        self,
        space: SearchSpace,
        sampler: str = "gp",
        seed: int = 0,
        starts: Iterable[Config] = (),
        known: Mapping[Config, float] | None = None,
        guide: Guide | None = None,
    ) -> None:
        check_sampler(sampler)
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._space = space
        self._grid = Grid(space.knobs)
        self._distributions = distributions(self._grid)
        self._starts = iter(starts)
        self._samples = space.samples(random.Random(seed))
        self._attempts = 0 if sampler == "random" else _MOST_REFUSALS
        self._study = optuna.create_study(
            sampler=ProcessSampler(space, self._grid, seed, guide)
            if sampler == "gp"
            else optuna.samplers.TPESampler(seed=seed % 2**32)
        )
        self._pending: dict[Config, optuna.Trial] = {}
        self._asked = set(known or ())
        for config, cost in (known or {}).items():
            self._study.add_trial(
                optuna.trial.create_trial(
                    params=self._parameters(config),
                    distributions=self._distributions,
                    value=cost,
                    user_attrs={POINT: self._grid.point(config)},
                )
            )

    def ask(self) -> Config | None:
        """A valid config that is neither tried nor pending, or None if there is none left."""
        if start := next(filter(self._is_new, self._starts), None):
            return self._ask_for(start)
        for _ in range(self._attempts):
            try:
                trial = self._study.ask(self._distributions)
            except Exhausted:
                return None
            positions = trial.params  # Each reading is a deep copy.
            config = self._space.complete(self._grid.config([positions[name] for name in self._grid.values]))
            if self._is_new(config):
                return self._hand_out(config, trial)
            self._study.tell(trial, state=TrialState.FAIL)
        return next((self._ask_for(config) for config in self._samples if config not in self._asked), None)

    def tell(self, config: Config, cost: float) -> None:
        self._study.tell(self._pending.pop(config), cost)

    def _is_new(self, config: Config) -> bool:
        return config not in self._asked and config in self._space

    def _ask_for(self, config: Config) -> Config:
        self._study.enqueue_trial(self._parameters(config))
        return self._hand_out(config, self._study.ask(self._distributions))

    def _hand_out(self, config: Config, trial: optuna.Trial) -> Config:
        trial.set_user_attr(POINT, self._grid.point(config))
        self._asked.add(config)
        self._pending[config] = trial
        return config

    def _parameters(self, config: Config) -> dict[str, Any]:
        pairs = zip(self._grid.values, self._grid.point(config), strict=True)
        return {name: max(position, 0) for name, position in pairs}
