"""How much of a space is valid, and which rules reject the rest."""

import random
import re
from collections import defaultdict
from dataclasses import dataclass

from tmabench.kernels import Space

DRAWS = 4000


@dataclass(frozen=True)
class Rejection:
    share: float  # Of random configs.
    example: str


def survey(space: Space) -> list[Rejection]:
    """The commonest first. Reasons that differ only in their numbers are one rule."""
    rng = random.Random(0)
    reasons: dict[str, list[str]] = defaultdict(list)
    for _ in range(DRAWS):
        if reason := space.rejection(space.draw(rng)):
            reasons[re.sub(r"\d+(x\d+)*|none", "", reason)].append(reason)
    return [Rejection(len(same) / DRAWS, same[0]) for same in sorted(reasons.values(), key=len, reverse=True)]
