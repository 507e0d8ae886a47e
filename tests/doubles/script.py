"""What the test double is told to do. It is a file, so that it reaches every process and can change between trials."""

import dataclasses
import hashlib
import json
from pathlib import Path

FOLDER_VARIABLE = "TMABENCH_TEST_DOUBLE"


def ptx_key(ptx):
    return hashlib.sha256(ptx.encode()).hexdigest()[:16]


@dataclasses.dataclass
class Script:
    # By `ptx_key`, or "*" for all: hang, sticky, crash, refuse, skip (it writes nothing), or one with "-when-timed".
    faults: dict = dataclasses.field(default_factory=dict)
    times_ms: dict = dataclasses.field(default_factory=dict)  # By `ptx_key`, for one launch.
    baseline_ms: float = 1.25
    slowdown: float = 1.0  # Of the whole machine.
    drift: float = 0.0  # Each sample is slower than the one before by this share of the first.
    init_error: int = 0  # What cuInit returns.
    cuda_version: int = 13040
    gpus: int = 1
    capability: tuple = (9, 0)

    def fault(self, key):
        return self.faults.get(key, self.faults.get("*", ""))

    def time_ms(self, key):
        """A kernel with no scripted time takes from 1 to 1.5 ms, always the same."""
        return self.times_ms.get(key, 1 + int(key[:4], 16) / 0x20000)

    @staticmethod
    def read(folder):
        return Script(**json.loads(Path(folder, "script.json").read_text()))

    def write(self, folder):
        Path(folder, "script.new").write_text(json.dumps(dataclasses.asdict(self)))
        Path(folder, "script.new").replace(Path(folder, "script.json"))
