import subprocess
import sys

import pytest

from tmabench.toolchain import ToolchainError, cached


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMABENCH_CACHE", str(tmp_path))
    return tmp_path


def test_an_entry_is_computed_once_for_each_key():
    assert cached("kind", ("a", "b"), lambda: b"first") == b"first"
    assert cached("kind", ("a", "b"), lambda: b"second") == b"first"
    assert cached("kind", ("ab",), lambda: b"third") == b"third"
    assert cached("other", ("a", "b"), lambda: b"fourth") == b"fourth"


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:-1] + b"!"])
def test_a_damaged_entry_is_computed_again(folder, damage):
    cached("kind", ("key",), lambda: b"content")
    (entry,) = (path for path in folder.rglob("*") if path.is_file())
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached("kind", ("key",), lambda: b"again") == b"again"


def test_processes_that_race_for_the_same_entries_each_read_them_whole():
    script = (
        "from tmabench.toolchain import cached\n"
        "for i in range(60):\n"
        "    assert cached('race', (str(i),), lambda: bytes([i]) * 300_000) == bytes([i]) * 300_000"
    )
    racers = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(4)]
    assert [racer.wait() for racer in racers] == [0] * 4
    assert cached("race", ("59",), bytes) == bytes([59]) * 300_000


def test_a_cache_that_cannot_be_written_names_the_variable_that_moves_it(folder, monkeypatch):
    (folder / "file").write_text("")
    monkeypatch.setenv("TMABENCH_CACHE", str(folder / "file"))
    with pytest.raises(ToolchainError, match="set TMABENCH_CACHE"):
        cached("kind", ("key",), bytes)
