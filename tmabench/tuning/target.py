"""What a command runs on, from the words typed: a case, a study file or a shape list."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from tmabench.kernels import Case, InputError, make_case
from tmabench.tuning.study import Settings, Study, make_study, read_study


def read_target(words: Sequence[str], sets: Iterable[str] = (), shapes: Path | None = None) -> Study:
    """`sets` are the values of `--set`. Raises `InputError`."""
    first = words[0]
    if first.lower().endswith((".csv", ".tsv")):
        raise InputError(f"{first}: a shape list comes after its workload, as in gemm --shapes {first}")
    if first.lower().endswith(".toml"):
        if extra := [*words[1:], *(["--shapes"] if shapes else [])]:
            raise InputError(f"{extra[0]}: a study file gives its own cases, so put this in {first}")
        return read_study(Path(first)).narrowed(read_settings(sets))
    return make_study(*_read_words(words), shapes, read_settings(sets))


def read_case(words: Sequence[str]) -> Case:
    return make_case(*_read_words(words))


def read_settings(sets: Iterable[str]) -> Settings:
    """From texts like `stages=3,4`. One may hold several knobs, as a printed config does."""
    pairs = " ".join(sets).replace(", ", ",").split()
    return {name: tuple(filter(None, text.split(","))) for name, text in _read_pairs(pairs, "stages=3,4").items()}


def _read_words(words: Sequence[str]) -> tuple[str, dict[str, str]]:
    """A workload's name and its `key=value` pairs, from separate words or from one."""
    if words and re.fullmatch(r"[^=]*\.py:\w+", words[0]):  # A path may hold spaces.
        return words[0], _read_pairs(" ".join(words[1:]).split(), "rows=4096")
    workload, *pairs = " ".join(words).split() or [""]
    return workload, _read_pairs(pairs, "m=4096")


def _read_pairs(pairs: Iterable[str], example: str) -> dict[str, str]:
    values: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise InputError(f"{pair}: write key=value with no spaces, as in {example}")
        if values.setdefault(key.lower(), value) != value:
            raise InputError(f"{pair}: {key} is already {values[key.lower()]}; give each key once, as in {example}")
    return values
