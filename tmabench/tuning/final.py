"""The final round. The best of many noisy timings is biased, so the leaders are checked and timed afresh."""

import math
import uuid
from collections.abc import Sequence
from dataclasses import replace

from tmabench.devices import Identity
from tmabench.kernels import Case, Config, Space
from tmabench.results import Phase, Record, pick_winner
from tmabench.tuning.loop import Tester


def most_finalists(identity: Identity) -> int:
    """An estimate is the same every time, so the model's round only has to find a leader that passes its checks."""
    return 8 if identity.device == "gpu" else 1


def settle(tester: Tester, space: Space, deadline: float) -> Record | None:
    """The winner among the leaders and the previous winner. If they all fail, the next in the ranking get a round."""
    case, identity, budget = space.case, tester.device.identity, tester.budget
    tried = tester.tried(space)
    ranking = sorted((c for c in tried if math.isfinite(tried[c].cost_ms)), key=lambda config: tried[config].cost_ms)
    if standing := _standing_winner(tester, space, tried):
        return standing
    failed = tried.keys() - ranking
    winners = (record.knobs for record in reversed(tester.journal.records(case)) if record.winner)
    previous = next((space.complete(config) for config in winners if config in space and config not in failed), None)
    while ranking or previous:
        count = budget.affordable(deadline, most_finalists(identity))
        finalists = list(dict.fromkeys(ranking[:count] + ([previous] if previous else [])))
        tester.progress.begin(case, "final round", len(finalists))
        started = budget.now()
        records = run_round(tester, case, finalists, "final")
        budget.note_final_round(budget.now() - started, len(finalists))
        winner = pick_winner(records, previous)
        records = [replace(record, winner=record is winner) for record in records]
        # The winner goes last, so a round cut short by a crash has none, and is held again.
        tester.journal.store(sorted(records, key=lambda record: record.winner))
        if winner or budget.spent:
            return next((record for record in records if record.winner), None)
        ranking, previous = [config for config in ranking if config not in finalists], None
    return None


def run_round(tester: Tester, case: Case, configs: Sequence[Config], phase: Phase) -> list[Record]:
    """Its records, not yet stored."""
    name = uuid.uuid4().hex[:12]
    trials = tester.device.final_round(case, configs)
    for trial in trials:
        tester.progress.advance(trial)
    return [replace(tester.journal.record_of(trial, tester.device.identity, phase), round=name) for trial in trials]


def _standing_winner(tester: Tester, space: Space, tried: dict[Config, Record]) -> Record | None:
    """The winner of a stored round that nothing since has put in doubt, so that a finished case costs nothing."""
    records = tester.journal.comparable(space.case, tester.device.identity)
    winner = next((record for record in reversed(tester.journal.records(space.case)) if record.winner), None)
    if winner is None or winner not in records or winner.knobs not in tried or tried[winner.knobs].status != "ok":
        return None
    searched_since = any(r.phase == "search" and r.timestamp > winner.timestamp and r.knobs in tried for r in records)
    leader = min(tried, key=lambda config: tried[config].cost_ms)
    leader_took_part = any(record.round == winner.round and record.knobs == leader for record in records)
    return winner if leader_took_part and not searched_since else None
