"""How many launches make a sample, and how many samples a figure: pure rules."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from tmabench.hopper import Chip
from tmabench.kernels import Case

PROTOCOL = "cold-graph-1"  # Change it with anything that changes what a time means.

_LAUNCH_FLOOR_MS = 0.003  # About the least that a kernel in a graph takes.
_BUFFER_CAP_BYTES = 8 << 30
_ABOVE_PEAK = 1.25  # Boost clocks beat the quoted peak by 8%, and a sample's last writes stay in L2.


@dataclass(frozen=True)
class Effort:
    """What measuring may cost."""

    sample_ms: float = 0.3  # The least that a sample should last. Events resolve about 0.0005 ms.
    most_launches: int = 64  # In a sample.
    search_ms: float = 40.0  # Of samples, for a contender in a search.
    warm_s: float = 3.0  # Under load, clocks swing for about this long.
    round_s: float = 0.8  # Of alternating samples, in a final round.
    deadline_s: float = 20.0  # For one step of a trial. Triton's first launch compiles C within it.


def launches_per_sample(case: Case, chip: Chip, effort: Effort) -> int:
    """Enough to outlast the timer's resolution and to pass twice the L2 through the chip, if memory allows."""
    set_bytes = sum(spec.span * spec.dtype.size_bytes for spec in case.tensors)
    for_time = effort.sample_ms / max(chip.floor_ms(case.work), _LAUNCH_FLOOR_MS)
    for_cache = 2 * chip.l2_bytes / set_bytes
    return max(2, min(math.ceil(max(for_time, for_cache)), effort.most_launches, _BUFFER_CAP_BYTES // set_bytes))


def search_is_done(samples_ms: Sequence[float], best_ms: float | None, launches: int, effort: Effort) -> bool:
    """Whether a search knows enough of a variant. Samples are for one launch; `best_ms` is the case's best so far."""
    count = len(samples_ms)
    if count < 2:
        return False
    # Noise only adds time, so even a variant's fastest sample can show that it has lost.
    behind = min(samples_ms) / best_ms if best_ms else 1.0
    if behind > 1.25:
        return True
    if count < 3:
        return False
    if behind > 1.05 or count >= 15 or launches * sum(samples_ms) >= effort.search_ms:
        return True
    return count >= 7 and spread(samples_ms) < 0.005


def round_is_done(turns: int, elapsed_s: float, effort: Effort) -> bool:
    """A turn is one sample of each entrant."""
    return turns >= 200 or (turns >= 7 and elapsed_s >= effort.round_s)


def turn_order(entrants: int, turn: int) -> list[int]:
    """Rotated every two turns and reversed every other, so that none keeps a place or always follows the same one."""
    order = [(turn // 2 + place) % entrants for place in range(entrants)]
    return order[::-1] if turn % 2 else order


def spread(samples_ms: Sequence[float]) -> float:
    """The interquartile range, as a share of the median."""
    low, middle, high = statistics.quantiles(samples_ms, n=4, method="inclusive")
    return (high - low) / middle


def above_peak(time_ms: float, case: Case, chip: Chip) -> str | None:
    """Why this time can't be true, if it can't."""
    floor_ms = chip.floor_ms(case.work)
    if time_ms * _ABOVE_PEAK >= floor_ms:
        return None
    return f"its time is suspect: {time_ms:.4g} ms, where this chip at its peak needs {floor_ms:.4g} ms"
