"""Times the stored winners again, built by today's code and toolchain, in turns with their baselines."""

import json
import warnings
from collections.abc import Iterable
from pathlib import Path

from tmabench.devices import Trial
from tmabench.jobs.tune import Outcome
from tmabench.kernels import Case, InputError, Space, Variant, make_case
from tmabench.results import Record, StoreError, StoreWarning, newest_winners, read_records
from tmabench.tuning.final import run_round
from tmabench.tuning.loop import Tester


def stored_winners(folder: Path, gpu: str | None) -> dict[str, Record]:
    """By case. Raises `StoreError` if there are none."""
    if not (winners := newest_winners(read_records(folder), gpu)):
        raise StoreError(f"{folder} holds no winners: run tmabench tune first, or give --results another folder")
    return winners


def cases_of(winners: Iterable[Record]) -> list[Case]:
    """Less any that this version can't read, each of which draws a warning."""
    cases = []
    for record in winners:
        try:
            cases.append(make_case(record.workload, json.loads(record.problem)))
        except InputError as error:
            warnings.warn(f"{record.case} was left out: {error}", StoreWarning, stacklevel=2)
    return cases


def bench_case(tester: Tester, case: Case, winner: Record | None) -> Outcome:
    """A winner that no longer builds is a finding, and so is stored like any other trial."""
    if not winner:
        return Outcome(case, reason="it has no stored winner: run tmabench tune first")
    tester.progress.begin(case, "timing the winner", 1)
    try:
        config = Space(case, {name: (value,) for name, value in winner.knobs.items()}).complete(winner.knobs)
        rejection = Variant(case, config).rejection
    except InputError as error:
        config, rejection = winner.knobs, str(error)
    if rejection:
        trial = Trial(Variant(case, config), "build-failed", f"its config is no longer valid: {rejection}")
        record = tester.journal.record_of(trial, tester.device.identity, "bench")
    else:
        (record,) = run_round(tester, case, [config], "bench")
    tester.journal.store([record])
    tester.progress.end(case)
    if record.status != "ok":
        return Outcome(case, config=config, reason=f"{record.status}: {record.reason}", trials=1, failures=(record,))
    return Outcome(case, record, config, trials=1)
