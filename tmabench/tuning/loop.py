"""The search loop for one case: keeps builds ahead of the device, and stores each trial as it ends."""

import functools
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tmabench.devices import Device, Trial
from tmabench.devices.estimate import estimate_ms
from tmabench.kernels import Config, Space, Variant
from tmabench.results import Record
from tmabench.tuning.budget import Budget
from tmabench.tuning.journal import Journal
from tmabench.tuning.progress import Progress
from tmabench.tuning.search import Search, check_sampler
from tmabench.tuning.starts import starting_points


@dataclass(frozen=True)
class Tester:
    """A device, and the parts of a run that every device shares."""

    device: Device
    journal: Journal
    budget: Budget
    progress: Progress

    def attempt_all(self, variants: Iterable[Variant]) -> Iterator[Record]:
        """Takes a variant only when there is room ahead, so a lazy `variants` sees the results so far."""
        ahead: deque[Variant] = deque()
        for variant in variants:
            self.device.prepare([variant])
            ahead.append(variant)
            if len(ahead) > self.device.lookahead:
                yield self._store(self.device.attempt(ahead.popleft()))
        while ahead:
            yield self._store(self.device.attempt(ahead.popleft()))

    def tried(self, space: Space) -> dict[Config, Record]:
        """The stored trials that count, in the order tried: those of this origin, inside the space."""
        tried = self.journal.tried(space.case, self.device.identity)
        return {space.complete(config): record for config, record in tried.items() if config in space}

    def _store(self, trial: Trial) -> Record:
        record = self.journal.record_of(trial, self.device.identity, "search")
        self.journal.store([record])
        self.progress.advance(trial)
        return record


@dataclass(frozen=True)
class Strategy:
    trials: int = 100  # The most distinct configs for a case, stored ones included.
    sampler: str = "gp"
    seed: int = 0

    def __post_init__(self) -> None:
        check_sampler(self.sampler)


def search_case(tester: Tester, space: Space, strategy: Strategy, deadline: float) -> str:
    """Returns why it stopped: `trials`, `time` or `exhausted`."""
    known = {config: record.cost_ms for config, record in tester.tried(space).items()}
    if (wanted := strategy.trials - len(known)) <= 0:
        return "trials"
    if tester.budget.spent and min(known.values(), default=math.inf) < math.inf:
        return "time"
    tester.progress.begin(space.case, f"resuming after {len(known)} trials" if known else "searching", wanted)
    identity = tester.device.identity

    @functools.cache
    def estimate(config: Config) -> float:
        return estimate_ms(Variant(space.case, config), identity.chip)

    starts = starting_points(space, tester.journal, identity, estimate, strategy.trials)
    search = Search(space, strategy.sampler, strategy.seed, starts, known, estimate)
    proposals = (Variant(space.case, config) for config in itertools.islice(iter(search.ask, None), wanted))
    for record in tester.attempt_all(proposals):
        search.tell(record.knobs, record.cost_ms)
        known[record.knobs] = record.cost_ms
        if len(known) < strategy.trials and tester.budget.now() >= deadline:
            return "time"
    return "trials" if len(known) >= strategy.trials else "exhausted"
