"""When a search has done enough. The rule is pure, so a resumed run decides alike."""

import math
from collections.abc import Sequence
from typing import Literal

Stop = Literal["trials", "time", "exhausted", "stalled", "roofline"]

_GAIN = 0.005  # A smaller step is no improvement.
_NEAR_ROOFLINE = 1.02
_STARTS = 10  # The first trials are guesses, so patience counts from their end.
_LEAST_PATIENCE = 30


def reason_to_stop(costs_ms: Sequence[float], trials: int, patience: int | None, floor_ms: float) -> Stop | None:
    """Why no more trials should follow these, which are in the order tried. A failure's cost is infinite."""
    if len(costs_ms) >= trials:
        return "trials"
    patience = max(_LEAST_PATIENCE, trials // 3) if patience is None else patience
    best_ms, improved = math.inf, 0
    for count, cost_ms in enumerate(costs_ms, 1):
        if cost_ms < best_ms * (1 - _GAIN):
            best_ms, improved = cost_ms, count
    if not patience or not improved or len(costs_ms) < _STARTS:
        return None
    if min(costs_ms) <= _NEAR_ROOFLINE * floor_ms:
        return "roofline"
    return "stalled" if len(costs_ms) - max(improved, _STARTS) >= patience else None
