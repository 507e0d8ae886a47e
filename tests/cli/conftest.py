import json
from dataclasses import dataclass

import pytest

from tmabench.cli import main


@dataclass(frozen=True)
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Runs a command line in this process, from an empty folder. Further arguments are not split at spaces."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more):
        with pytest.raises(SystemExit) as ended:
            main([*line.split(), *map(str, more)])
        return Ran(int(ended.value.code or 0), *capfd.readouterr())

    return run
