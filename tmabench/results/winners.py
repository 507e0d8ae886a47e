"""Which trial wins a final round, and which winners a store holds."""

import math
from collections.abc import Iterable, Sequence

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


def newest_winners(records: Iterable[Record], gpu: str | None = None) -> dict[str, Record]:
    """Each case's newest winner. One from this `gpu` comes before any other, and a measured before an estimated."""
    winners = [record for record in records if record.winner]
    winners.sort(key=lambda record: (record.device == "gpu", record.gpu == gpu, record.timestamp))
    return {record.case: record for record in winners}
