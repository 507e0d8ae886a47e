"""Which GPUs this release has passed a whole self-test on.

The records are `results/selftest-*.json`. A wheel has no such folder, so the package carries an index of them, which
`python -m tmabench.jobs.qualified results` writes and a test keeps true.
"""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tmabench import __version__

INDEX = Path(__file__).parents[1] / "qualified.json"

_DOUBLE = "test double"


class Qualification(NamedTuple):
    release: str
    gpu: str
    driver: str
    date: str


def recorded(folder: Path) -> list[Qualification]:
    summaries = (json.loads(file.read_bytes()) for file in folder.glob("selftest-*.json"))
    return sorted(
        Qualification(summary["tmabench"], summary["gpu"], summary["driver"], summary["started"].partition("T")[0])
        for summary in summaries
        if summary["qualified"] and summary["gpu"] != _DOUBLE
    )


def indexed() -> list[Qualification]:
    return [Qualification(**row) for row in json.loads(INDEX.read_bytes())]


def qualified_gpus(qualifications: Iterable[Qualification]) -> str:
    """As `doctor` and the README give them. An earlier release's records don't count."""
    current = (f"{each.gpu} (driver {each.driver})" for each in qualifications if each.release == __version__)
    return ", ".join(dict.fromkeys(current)) or "None"


if __name__ == "__main__":
    INDEX.write_text(json.dumps([each._asdict() for each in recorded(Path(sys.argv[1]))], indent=1) + "\n")
    print(f"Qualified GPUs: {qualified_gpus(indexed())}")
