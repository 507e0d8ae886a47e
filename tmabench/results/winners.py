"""Which trial wins a final round, and which winners a store holds."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tmabench.kernels import Config
from tmabench.results.record import Record

TIE = 0.01  # Times within this share of each other are equal.


def pick_winner(final_round: Sequence[Record], previous: Config | None) -> Record | None:
    """The fastest that passed. The previous winner keeps a tie, so that noise alone never changes a deployment."""
    passed = [record for record in final_round if math.isfinite(record.cost_ms)]
    best = min(passed, key=lambda record: record.cost_ms, default=None)
    if best is None:
        return None
    return next((r for r in passed if r.knobs == previous and r.cost_ms <= best.cost_ms * (1 + TIE)), best)


def with_winner(final_round: Sequence[Record], previous: Config | None) -> list[Record]:
    """The round with its winner marked, if any passed.

    The least of several close medians is biased low. So half the turns choose the winner, and the others time it.
    """
    contested = sum(len(record.samples_ms) >= 4 for record in final_round) > 1
    chosen = pick_winner([_half(record, 0) if contested else record for record in final_round], previous)
    return [
        replace(_half(record, 1) if contested else record, winner=True) if chosen and record.id == chosen.id else record
        for record in final_round
    ]


def _half(record: Record, which: int) -> Record:
    """Turns go in pairs, since a round reverses its order within each."""
    samples_ms = tuple(sample for turn, sample in enumerate(record.samples_ms) if turn // 2 % 2 == which)
    return replace(record, samples_ms=samples_ms, time_ms=statistics.median(samples_ms)) if samples_ms else record


def newest_winners(records: Iterable[Record], gpu: str | None = None) -> dict[str, Record]:
    """Each case's newest winner. One from this `gpu` comes before any other, and a measured before an estimated."""
    winners = [record for record in records if record.winner]
    winners.sort(key=lambda record: (record.device == "gpu", record.gpu == gpu, record.timestamp))
    return {record.case: record for record in winners}
