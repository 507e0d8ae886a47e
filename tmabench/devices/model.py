"""The device for machines with no Hopper GPU: real builds and real checks, but only estimates of time."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from tmabench.devices.estimate import PROTOCOL, estimate_ms
from tmabench.devices.pool import BuildPool, cores
from tmabench.devices.trial import Identity, Trial
from tmabench.hopper import H100_SXM, Chip
from tmabench.kernels import Case, Config, Variant


class ModelDevice:
    def __init__(self, chip: Chip = H100_SXM, processes: int | None = None) -> None:
        self.identity = Identity("model", None, None, PROTOCOL, chip)
        self._pool = BuildPool(processes or cores())
        self.lookahead = 2 * self._pool.size

    def prepare(self, variants: Iterable[Variant]) -> None:
        self._pool.prepare(variants)

    def attempt(self, variant: Variant) -> Trial:
        return self._estimated(self._pool.build(variant).trial)

    def final_round(self, case: Case, configs: Sequence[Config]) -> list[Trial]:
        self._pool.forget(case)
        return [self._estimated(trial) for trial in self.verify_all(Variant(case, config) for config in configs)]

    def verify_all(self, variants: Iterable[Variant]) -> Iterator[Trial]:
        return (built.trial for built in self._pool.inspect(variants))

    def close(self) -> None:
        self._pool.close()

    def _estimated(self, trial: Trial) -> Trial:
        if trial.status != "ok":
            return trial
        return dataclasses.replace(trial, estimate_ms=estimate_ms(trial.variant, self.identity.chip))
