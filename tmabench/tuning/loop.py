"""Keeps one device busy: its work is queued for a thread of its own, so that it never waits for the next proposal."""

import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

from tmabench.devices import Device, Trial
from tmabench.kernels import Case, Config, Space, Variant
from tmabench.results import Phase, Record
from tmabench.tuning.budget import Budget
from tmabench.tuning.journal import Journal
from tmabench.tuning.progress import Progress
from tmabench.tuning.search import check_sampler


class CaseFailed(Exception):
    """No variant of the case can run, through no fault of its own: its tensors don't fit, say."""


@dataclass(frozen=True)
class Strategy:
    trials: int = 100  # The most distinct configs for a case, stored ones included.
    sampler: str = "gp"
    seed: int = 0
    patience: int | None = None  # Trials with no improvement that end a search. 0 never ends one early.

    def __post_init__(self) -> None:
        check_sampler(self.sampler)


@dataclass(frozen=True)
class Tester:
    """A device, and the parts of a run that every device shares."""

    device: Device
    journal: Journal
    budget: Budget
    progress: Progress

    def tried(self, space: Space) -> dict[Config, Record]:
        """The stored trials that count, in the order tried: those of this origin, inside the space."""
        tried = self.journal.tried(space.case, self.device.identity)
        return {space.complete(config): record for config, record in tried.items() if config in space}

    def round_records(self, trials: Sequence[Trial], phase: Phase) -> list[Record]:
        """Of one round, not yet stored."""
        name = uuid.uuid4().hex[:12]
        for trial in trials:
            self.progress.advance(trial)
        return [replace(self.journal.record_of(trial, self.device.identity, phase), round=name) for trial in trials]


class Lane:
    """A device's queue. Close it before the device, whose end would otherwise be stored as a variant's fault."""

    def __init__(self, tester: Tester) -> None:
        self.tester = tester
        self.trying: Variant | None = None  # Still set if the device was lost in mid-trial.
        self._thread = ThreadPoolExecutor(1, "tmabench-device")
        self._lock = threading.Lock()
        self._closed = False

    def attempt_all(
        self, ask: Callable[[], Variant | None], ahead: Callable[[], int], expired: Callable[[], bool]
    ) -> Iterator[Record]:
        """Tries what `ask` gives, in the order that builds end, and stores each. Raises `CaseFailed`.

        It asks only while `ahead()` or fewer are unanswered, and asks again after each record, even after a None.
        Once `expired()`, those not yet begun are dropped.
        """
        waiting: list[Variant] = []
        queued: deque[Future[Record | None]] = deque()
        try:
            while True:
                while len(queued) <= ahead() and not expired() and (variant := ask()):
                    self.tester.device.prepare([variant])
                    waiting.append(variant)
                    queued.append(self._thread.submit(self._attempt, waiting, expired))
                if not queued:
                    return
                if record := queued.popleft().result():
                    yield record
        finally:
            for future in queued:
                future.cancel()

    def start_round(self, case: Case, configs: Sequence[Config]) -> Callable[[], list[Record]]:
        """Queues a final round. The function waits for its records, which aren't yet stored."""
        started = self._thread.submit(self.tester.device.start_final_round, case, configs)
        return lambda: self.tester.round_records(self._admitted(started.result()()), "final")

    def store(self, records: Sequence[Record]) -> None:
        with self._lock:
            if self._closed:
                raise CancelledError
            self.tester.journal.store(records)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _attempt(self, waiting: list[Variant], expired: Callable[[], bool]) -> Record | None:
        if expired():
            return None
        tester = self.tester
        variant = self.trying = tester.device.first_built(list(waiting))
        waiting.remove(variant)
        trial = tester.device.attempt(variant)
        self.trying = None
        self._admitted([trial])
        record = tester.journal.record_of(trial, tester.device.identity, "search")
        self.store([record])
        tester.progress.advance(trial)
        return record

    def _admitted(self, trials: list[Trial]) -> list[Trial]:
        if self._closed:
            raise CancelledError
        for trial in trials:
            if trial.blameless:
                raise CaseFailed(trial.reason)
        return trials
