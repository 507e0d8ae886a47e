"""Prints the outcomes of `tune` and `bench`, for people and as JSON."""

import statistics
from collections import Counter
from collections.abc import Sequence

from tmabench.cli.exits import Exit
from tmabench.cli.output import counted, duration, listed, print_table, print_text, rate_text
from tmabench.devices import Identity
from tmabench.jobs.tune import Outcome
from tmabench.results import TIE, Record

ESTIMATES = "Every figure is an ESTIMATE, from a model of the {chip}. Nothing was measured."
_FAULTS = ("wrong", "fault", "timeout")


def exit_status(outcomes: Sequence[Outcome]) -> Exit:
    """A variant that failed is no failure of the run, so long as its case has a winner."""
    unsettled = [outcome for outcome in outcomes if not outcome.winner]
    if any(record.status in _FAULTS for outcome in unsettled for record in outcome.failures):
        return Exit.WRONG
    return Exit.NO_RESULT if unsettled else Exit.FINE


def winners_document(identity: Identity, outcomes: Sequence[Outcome]) -> dict[str, object]:
    return {"device": identity.device, "gpu": identity.gpu, "cases": list(map(_case_document, outcomes))}


def print_winners(identity: Identity, outcomes: Sequence[Outcome]) -> None:
    measured = identity.device == "gpu"
    print_text(f"Measured on {identity.gpu}." if measured else ESTIMATES.format(chip=identity.chip.name))
    if won := [(outcome, outcome.winner) for outcome in outcomes if outcome.winner]:
        print_text()
        figures = ["time", "rate", "roofline", "vs baseline"] if measured else ["est. time", "est. rate", "roofline"]
        rows = [[outcome.case.name, *_figures(outcome, winner), str(winner.checked)] for outcome, winner in won]
        print_table([["case", *figures, "checked"], *rows], right=range(1, len(figures) + 1), wrap=0)
    if len(ratios := [ratio for _, winner in won if (ratio := _ratio(winner))]) > 1:
        print_text(f"Geometric mean against the baselines: {statistics.geometric_mean(ratios):.3f}x.")
    for outcome in outcomes:
        print_text()
        print_text(outcome.case.name)
        for line in _details(outcome):
            print_text(line, indent=2, hang=2)
    if held := dict.fromkeys(name for outcome in outcomes for name in outcome.held):
        print_text()
        print_text(
            f"The model can't see {listed(held)}, so each kept its default or its first set value, and was not "
            "ranked. Only a Hopper GPU can tune them, or time the baselines."
        )


def _ratio(winner: Record) -> float | None:
    """Above 1 where the winner is faster than the baseline."""
    return winner.baseline_ms / winner.time_ms if winner.baseline_ms and winner.time_ms else None


def _keep(winner: Record) -> str | None:
    if not (ratio := _ratio(winner)):
        return None
    return "winner" if ratio > 1 + TIE else "baseline" if 1 / ratio > 1 + TIE else "tie"


def _figures(outcome: Outcome, winner: Record) -> list[str]:
    time_ms = winner.cost_ms
    figures = [duration(time_ms), rate_text(outcome.case.work, time_ms), f"{winner.floor_ms / time_ms:.0%}"]
    if winner.device == "gpu":
        figures.append(f"{ratio:.3f}x" if (ratio := _ratio(winner)) else "-")
    return figures


def _details(outcome: Outcome) -> list[str]:
    winner = outcome.winner
    lines = [f"winner: {outcome.config}" if winner else f"no result: {outcome.reason}"]
    if winner and winner.baseline_ms:
        baseline = f"{outcome.case.workload.baseline_name} ({duration(winner.baseline_ms)})"
        advice = {"winner": f"faster than {baseline}", "tie": f"ties with {baseline}"}
        lines.append(advice.get(str(_keep(winner)), f"keep {baseline}: it is faster"))
    if winner and winner.checked == "emulator":
        lines.append(f"checked in the emulator on {winner.checked_problem}")
    if winner and outcome.stopped:
        failed = [f"{count} {status}" for status, count in Counter(r.status for r in outcome.failures).items()]
        lines.append(
            f"best of {counted(outcome.trials, 'trial')}{f' ({listed(failed)})' if failed else ''}"
            + _STOPS[outcome.stopped]
        )
    return lines


_STOPS = {"trials": "", "time": "; the time ran out", "exhausted": ", which is every valid config"}


def _case_document(outcome: Outcome) -> dict[str, object]:
    winner = outcome.winner
    figures = ("time_ms", "estimate_ms", "baseline_ms", "floor_ms", "checked", "checked_problem")
    return {
        "case": outcome.case.name,
        "problem": outcome.case.values,
        "config": dict(outcome.config) if outcome.config else None,
        **{name: getattr(winner, name, None) for name in figures},
        "keep": _keep(winner) if winner else None,
        "trials": outcome.trials,
        "failed": len(outcome.failures),
        "stopped": outcome.stopped,
        "unranked": list(outcome.held),
        "reason": outcome.reason or None,
    }
