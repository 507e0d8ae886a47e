"""The final round. The best of many noisy timings is biased, so the leaders are checked and timed afresh."""

import math
from collections.abc import Callable, Sequence

from tmabench.kernels import Case, Config, Space
from tmabench.results import Phase, Record, with_winner
from tmabench.tuning.loop import Lane, Tester

_FINALISTS = 8
_IN_REACH = 1.15  # No noise or drift in a search hides a lead larger than this.
_MOST_ROUNDS = 8  # For a case in one run, while every finalist fails.


def start_final(lane: Lane, space: Space, rounds: int = _MOST_ROUNDS) -> Callable[[], Record | None]:
    """Queues a round of the leaders and the previous winner. The function waits for it, and stores its winner.

    If they all fail, the next in the ranking get a round.
    """
    tester, case, identity = lane.tester, space.case, lane.tester.device.identity
    tried = tester.tried(space)
    if standing := _standing_winner(tester, space, tried):
        return lambda: standing
    ranking = sorted((c for c in tried if math.isfinite(tried[c].cost_ms)), key=lambda config: tried[config].cost_ms)
    failed = tried.keys() - ranking
    winners = (r.knobs for r in reversed(tester.journal.records(case)) if r.winner and r.gpu == identity.gpu)
    previous = next((space.complete(config) for config in winners if config in space and config not in failed), None)
    # An estimate is the same every time, so the model's round only has to find a leader that passes its checks.
    leaders = ranking[: _FINALISTS if identity.device == "gpu" else 1]
    leaders = [config for config in leaders if tried[config].cost_ms <= _IN_REACH * tried[leaders[0]].cost_ms]
    if not (finalists := list(dict.fromkeys(leaders + ([previous] if previous else [])))):
        return lambda: None
    tester.progress.begin(case, "final round", len(finalists))
    started, finish = tester.budget.now(), lane.start_round(case, finalists)

    def decide() -> Record | None:
        records = with_winner(finish(), previous)
        tester.budget.note_final_round(tester.budget.now() - started)
        winner = next((record for record in records if record.winner), None)
        # The winner goes last, so a round cut short by a crash has none, and is held again.
        lane.store(sorted(records, key=lambda record: record.winner))
        if winner or rounds == 1 or tester.budget.spent:
            return winner
        return start_final(lane, space, rounds - 1)()

    return decide


def run_round(tester: Tester, case: Case, configs: Sequence[Config], phase: Phase) -> list[Record]:
    """A round by itself, with nothing else to do meanwhile. Its records aren't yet stored."""
    return tester.round_records(tester.device.final_round(case, configs), phase)


def _standing_winner(tester: Tester, space: Space, tried: dict[Config, Record]) -> Record | None:
    """The winner of a stored round that nothing since has put in doubt, so that a finished case costs nothing."""
    records = tester.journal.comparable(space.case, tester.device.identity)
    winner = next((record for record in reversed(records) if record.winner and record.knobs in tried), None)
    if winner is None or tried[winner.knobs].status != "ok":
        return None
    searched_since = any(r.phase == "search" and r.knobs in tried for r in records[records.index(winner) :])
    leader = min(tried, key=lambda config: tried[config].cost_ms)
    leader_took_part = any(record.round == winner.round and record.knobs == leader for record in records)
    return winner if leader_took_part and not searched_since else None
