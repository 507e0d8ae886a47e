"""Times the stored winners again, built by today's code and toolchain, in turns with their baselines."""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tmabench.devices import Trial
from tmabench.jobs.tune import Outcome
from tmabench.kernels import Case, InputError, Space, Variant, make_case
from tmabench.results import Record, StoreError, StoreWarning, newest_winners, read_records
from tmabench.results.history import read_history
from tmabench.results.levels import LARGE
from tmabench.results.verdicts import play
from tmabench.tuning.final import run_round
from tmabench.tuning.loop import Tester


def stored_winners(folder: Path, gpu: str | None) -> dict[str, Record]:
    """By case. Raises `StoreError` if there are none."""
    if not (winners := newest_winners(read_records(folder), gpu)):
        raise StoreError(f"{folder} holds no winners: run tmabench tune first, or give --results another folder")
    return winners


def cases_of(winners: Mapping[str, Record]) -> list[Case]:
    """Less any that this version can't read, each of which draws a warning."""
    cases = []
    for record in winners.values():
        try:
            cases.append(_case_of(record))
        except InputError as error:
            warnings.warn(f"{record.case} was left out: {error}", StoreWarning, stacklevel=2)
    return cases


def rebuilt(winner: Record, case: Case | None = None) -> Variant | str:
    """Today's variant for a stored winner, or why there is none. A knob added since takes its default."""
    try:
        case = case or _case_of(winner)
        space = Space(case, {name: (value,) for name, value in winner.knobs.items()})
        variant = Variant(case, space.complete(winner.knobs))
        rejection = variant.rejection
    except InputError as error:
        rejection = str(error)
    return f"its config is no longer valid: {rejection}" if rejection else variant


@dataclass(frozen=True)
class Bench:
    tester: Tester
    folder: Path  # Where the tester's journal writes.
    winners: Mapping[str, Record]
    commit: str | None = None

    def run(self, cases: Sequence[Case]) -> list[Outcome]:
        """Cases that come out much slower than their history are timed again, in a fresh process."""
        outcomes = {}
        for case in cases:
            self.tester.progress.begin(case, "timing the winner", 1)
            outcomes[case] = self._time(case)
            self.tester.progress.end(case)
        if doubtful := self._doubtful(cases):
            names = "; ".join(case.name for case in doubtful)
            self.tester.progress.note(f"Much slower than before, and so timed again in a fresh process: {names}")
            self.tester.device.restart()
        for case in doubtful:
            again = self._time(case)
            outcomes[case] = min(outcomes[case], again, key=lambda each: each.winner.cost_ms if each.winner else 0)
        return list(outcomes.values())

    def _time(self, case: Case) -> Outcome:
        """A winner that no longer builds is a finding, and so is stored like any other trial."""
        tester, winner = self.tester, self.winners.get(case.name)
        if not winner:
            return Outcome(case, reason="it has no stored winner: run tmabench tune first")
        variant = rebuilt(winner, case)
        if isinstance(variant, Variant):
            (record,) = run_round(tester, case, [variant.config], "bench")
        else:
            trial = Trial(Variant(case, winner.knobs), "build-failed", variant)
            record = tester.journal.record_of(trial, tester.device.identity, "bench")
        record = replace(record, commit=self.commit)
        tester.journal.store([record])
        if record.status != "ok":
            reason = f"{record.status}: {record.reason}"
            return Outcome(case, config=record.knobs, reason=reason, trials=1, failures=(record,))
        return Outcome(case, record, record.knobs, trials=1)

    def _doubtful(self, cases: Sequence[Case]) -> list[Case]:
        rows = play(read_history(self.folder)).rows
        if rows.empty:
            return []
        rows = rows[(rows.run == self.tester.journal.run) & (rows.verdict == "suspect") & ~rows.with_machine]
        names = set(rows.case[rows.change > math.expm1(LARGE)])
        return [case for case in cases if case.name in names]


def _case_of(record: Record) -> Case:
    folder = Path(record.workload_file).parent if record.workload_file else None
    return make_case(record.workload, json.loads(record.problem), folder)
