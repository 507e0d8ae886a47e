"""When a search has done enough. The rule is pure, so a resumed run decides alike."""

import math
from collections.abc import Sequence
from typing import Literal

from tmabench.results import TIE

Stop = Literal["trials", "time", "exhausted", "stalled", "roofline"]

_NEAR_ROOFLINE = 1.02
_STARTS = 10  # The first trials are guesses, so patience counts from their end.
_LEAST_PATIENCE = 30


def default_patience(trials: int, warm: bool) -> int:
    """A search that starts from a similar case's winner has less left to find."""
    return max(_LEAST_PATIENCE, trials // 3) // (2 if warm else 1)


def reason_to_stop(costs_ms: Sequence[float], trials: int, patience: int, floor_ms: float) -> Stop | None:
    """Why no more trials should follow these, which are in the order tried. A failure's cost is infinite."""
    if len(costs_ms) >= trials:
        return "trials"
    best_ms, improved = math.inf, 0
    for count, cost_ms in enumerate(costs_ms, 1):
        if cost_ms < best_ms * (1 - TIE):
            best_ms, improved = cost_ms, count
    if not patience or not improved or len(costs_ms) < _STARTS:
        return None
    if min(costs_ms) <= _NEAR_ROOFLINE * floor_ms:
        return "roofline"
    return "stalled" if len(costs_ms) - max(improved, _STARTS) >= patience else None
