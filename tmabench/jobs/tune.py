"""Tunes a study: for each case, a search and then a final round."""

from dataclasses import dataclass, field

from tmabench.devices import Device
from tmabench.kernels import Case, Config, Value
from tmabench.results import Record
from tmabench.tuning.budget import Budget
from tmabench.tuning.final import most_finalists, settle
from tmabench.tuning.journal import Journal
from tmabench.tuning.loop import Strategy, Tester, search_case
from tmabench.tuning.progress import Progress
from tmabench.tuning.spaces import searched_space
from tmabench.tuning.study import Entry, Study


@dataclass(frozen=True)
class Outcome:
    """What became of one case. Either it has a `winner`, or `reason` says why not."""

    case: Case
    winner: Record | None = None
    config: Config | None = None
    reason: str = ""
    trials: int = 0  # Distinct configs that count, stored ones included.
    stopped: str | None = None  # Why the search ended.
    failures: tuple[Record, ...] = ()
    held: dict[str, Value] = field(default_factory=dict)  # Knobs that the model can't see, and so never ranked.


def tune(
    study: Study, device: Device, journal: Journal, strategy: Strategy, budget: Budget, progress: Progress
) -> list[Outcome]:
    """An outcome for each entry, in order. The study must have passed `check_study`."""
    tester = Tester(device, journal, budget, progress)
    outcomes = {
        place: Outcome(entry.case, reason=f"TMA can't address it: {why}")
        for place, entry in enumerate(study.entries)
        if (why := entry.case.unaddressable)
    }

    def has_winner(place: int) -> bool:
        return any(record.winner for record in journal.comparable(study.entries[place].case, device.identity))

    # Cases with no result go first, so that a run which ran out of time is completed by the next.
    queue = sorted((place for place in range(len(study.entries)) if place not in outcomes), key=has_winner)
    for turn, place in enumerate(queue):
        entry = study.entries[place]
        if turn and budget.spent and not has_winner(place):
            outcomes[place] = Outcome(entry.case, reason="the time ran out before its turn: run again to carry on")
        else:
            outcomes[place] = _tune_case(tester, entry, strategy, budget.deadline(len(queue) - turn))
    return [outcomes[place] for place in sorted(outcomes)]


def _tune_case(tester: Tester, entry: Entry, strategy: Strategy, deadline: float) -> Outcome:
    identity = tester.device.identity
    space, held = searched_space(entry, identity)
    stopped = search_case(tester, space, strategy, tester.budget.search_deadline(deadline, most_finalists(identity)))
    winner = settle(tester, space, deadline)
    tester.progress.end(entry.case)
    tried = tester.tried(space)
    failures = tuple(record for record in tried.values() if record.status != "ok")
    reason = ""
    if not winner:
        last = max(failures, key=lambda record: record.timestamp)
        reason = f"{len(failures)} of {len(tried)} variants failed, the last as {last.status}: {last.reason}"
    config = space.complete(winner.knobs) if winner else None
    return Outcome(entry.case, winner, config, reason, len(tried), stopped, failures, held)
