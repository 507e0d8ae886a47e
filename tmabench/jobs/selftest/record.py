"""What a self-test leaves behind: a summary, written again after every check, and one archive of the failures."""

import dataclasses
import datetime
import importlib.metadata
import json
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tmabench import __version__
from tmabench.devices import Identity
from tmabench.jobs.selftest.checks import Outcome
from tmabench.kernels import InputError
from tmabench.toolchain import versions

FORMAT = 1
SUMMARY, ARCHIVE = "summary.json", "failures.zip"

Status = Literal["passed", "failed", "not-run"]


@dataclass(frozen=True)
class Finding:
    stage: str
    name: str
    status: Status
    detail: str
    seconds: float
    figures: Mapping[str, object]
    evidence: str | None = None  # Its folder in the archive.


def claim_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{SUMMARY}.new").touch()
        (folder / f"{SUMMARY}.new").unlink()
    except OSError as error:
        raise InputError(f"--out {folder} can't be written ({error.strerror}): choose another folder") from None


class Record:
    """`finished` stays false in the summary of a run that was cut short."""

    def __init__(self, folder: Path, identity: Identity, stages: Sequence[str], every_stage: bool) -> None:
        self.folder = folder
        self.findings: list[Finding] = []
        self._finished = False
        self._every_stage = every_stage
        self._heading = {
            "format": FORMAT,
            "tmabench": __version__,
            "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "gpu": identity.gpu,
            "driver": identity.driver,
            "protocol": identity.protocol,
            "versions": dataclasses.asdict(versions()) | {"torch": importlib.metadata.version("torch")},
            "stages": list(stages),
        }
        (folder / ARCHIVE).unlink(missing_ok=True)
        self._write()

    @property
    def passed(self) -> bool:
        return self._finished and all(finding.status == "passed" for finding in self.findings)

    @property
    def summary(self) -> dict[str, object]:
        verdict = {"finished": self._finished, "passed": self.passed, "qualified": self.passed and self._every_stage}
        return {**self._heading, **verdict, "checks": [dataclasses.asdict(finding) for finding in self.findings]}

    def add(self, stage: str, name: str, outcome: Outcome, seconds: float) -> Finding:
        status: Status = "not-run" if outcome.passed is None else "passed" if outcome.passed else "failed"
        finding = Finding(stage, name, status, _without_paths(outcome.detail), round(seconds, 3), outcome.figures)
        if status == "failed":
            finding = dataclasses.replace(finding, evidence=f"{len(self.findings):03}-{stage}")
            with zipfile.ZipFile(self.folder / ARCHIVE, "a", zipfile.ZIP_DEFLATED) as archive:
                for file, content in {"failure.txt": f"{name}\n{outcome.detail}\n", **outcome.evidence}.items():
                    archive.writestr(f"{finding.evidence}/{file}", content)
        self.findings.append(finding)
        self._write()
        return finding

    def finish(self) -> None:
        self._finished = True
        self._write()

    def _write(self) -> None:
        draft = self.folder / f"{SUMMARY}.new"
        draft.write_text(json.dumps(self.summary, indent=1) + "\n")
        draft.replace(self.folder / SUMMARY)


def _without_paths(text: str) -> str:
    """A summary is for publishing, so it keeps only a file's name. The archive has the whole text."""
    return re.sub(r"(?<![\w.])/(?:[^\s/]+/)+", "", text)
