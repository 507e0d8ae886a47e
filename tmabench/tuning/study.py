"""A study is the cases to run, with each one's knob settings. This reads one from a TOML file."""

import itertools
import math
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tmabench.kernels import Case, InputError, Value, Workload, nearest, workload_named
from tmabench.kernels.config import knobs_of
from tmabench.results.sheet import read_text
from tmabench.tuning.shapes import MOST_BYTES, MOST_CASES, ShapeList, read_shapes

Settings = Mapping[str, tuple[Value, ...]]

_SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


@dataclass(frozen=True)
class Entry:
    case: Case
    settings: Settings = field(default_factory=dict)


@dataclass(frozen=True)
class Study:
    name: str
    entries: tuple[Entry, ...]
    trials: int | None = None  # For each case.
    time_s: float | None = None  # For the whole study.
    shape_lists: tuple[ShapeList, ...] = ()

    @property
    def addressable(self) -> list[Entry]:
        return [entry for entry in self.entries if not entry.case.unaddressable]

    def narrowed(self, settings: Settings) -> "Study":
        """These settings replace the study's own for the knobs that they name."""
        return replace(self, entries=distinct(Entry(e.case, {**e.settings, **settings}) for e in self.entries))


class _CaseTable(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)

    workload: str
    knobs: dict[str, Any] = {}
    shapes: str | None = None


class _StudyFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str | None = None
    trials: int | None = Field(None, ge=1, strict=True)
    time: str | float | None = None
    case: list[_CaseTable] = Field(min_length=1)


def distinct(entries: Iterable[Entry]) -> tuple[Entry, ...]:
    return tuple({(entry.case, frozenset(entry.settings.items())): entry for entry in entries}.values())


def read_duration(value: str | float) -> float:
    """Seconds, from `90s`, `10m`, `1h30m` or a number of seconds."""
    text = str(value).lower().replace(" ", "")
    parts = re.findall(r"(\d+(?:\.\d+)?)([a-z]*)", text)
    readable = "".join(map("".join, parts)) == text and all(unit in _SECONDS or n == text for n, unit in parts)
    seconds = sum(float(number) * _SECONDS.get(unit, 1) for number, unit in parts) if readable else 0
    if not seconds:
        raise InputError(f"time={value}: give a time above zero, such as 90s, 10m or 1h30m")
    return seconds


def read_study(path: Path) -> Study:
    """Raises `InputError`, which names the file and the place."""
    text = read_text(path, MOST_BYTES)
    try:
        file = _StudyFile.model_validate(tomllib.loads(text))
        entries: list[Entry] = []
        shape_lists: list[ShapeList] = []
        for number, table in enumerate(file.case, 1):
            try:
                for found in _read_case(table, path.parent, room=MOST_CASES - len(entries)):
                    entries += found.entries
                    shape_lists += found.shape_lists
            except InputError as error:
                raise InputError(f"case {number}: {error}") from None
        time_s = None if file.time is None else read_duration(file.time)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    except ValidationError as error:
        raise InputError(f"{path}: {_explain(error)}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return Study(file.name or path.stem, distinct(entries), file.trials, time_s, tuple(shape_lists))


def make_study(
    workload: str, keys: Mapping[str, Value], shapes: Path | None, settings: Settings, folder: Path | None = None
) -> Study:
    """Of one case or, with `shapes`, of that list's cases. A user's workload is looked for from `folder`."""
    named = workload_named(workload, folder)
    _refuse_misplaced(named, keys, in_file=folder is not None)
    if shapes is None:
        case = Case(named, named.read_problem(keys))
        return Study(case.name, (Entry(case, settings),))
    found = read_shapes(shapes, named, keys)
    return Study(shapes.stem, tuple(Entry(case, settings) for case in found.cases), shape_lists=(found,))


def _refuse_misplaced(workload: Workload[Any], keys: Mapping[str, Value], in_file: bool) -> None:
    """A knob or an option that was given as a key of the problem."""
    knobs = (
        {name for backend in workload.backends for name in knobs_of(backend.config_class)} if workload.built_in else ()
    )
    for key, value in keys.items():
        if (word := key.lower()) in map(str.lower, workload.keys):
            continue
        if word in knobs or word == "backend":
            fix = f"put it in knobs = {{ {key} = ... }}" if in_file else f"write --set {key}={value}"
            raise InputError(f"{key}={value}: {key} is a knob, not part of the problem: {fix}")
        if word in ("trials", "time"):
            fix = "put it above the first [[case]]" if in_file else f"write --{word} {value}"
            raise InputError(f"{key}={value}: {key} is for the whole run, not part of the problem: {fix}")


def _read_case(table: _CaseTable, folder: Path, room: int) -> Iterator[Study]:
    lists = {key: _listed(key, value) for key, value in (table.model_extra or {}).items()}
    settings = {name.lower(): _listed(name, value) for name, value in table.knobs.items()}
    shapes = None if table.shapes is None else folder / Path(table.shapes).expanduser()
    product = math.prod(map(len, lists.values()))
    for values in itertools.product(*lists.values()):
        study = make_study(table.workload, dict(zip(lists, values, strict=True)), shapes, settings, folder)
        if (count := product * len(study.entries)) > room:
            raise InputError(f"it multiplies to {count:,} cases, and a study may have {MOST_CASES:,} in all: split it")
        yield study


def _listed(key: str, value: Any) -> tuple[Value, ...]:
    if isinstance(value, dict):
        raise InputError(f"{key} is a table: a case has only one, as in knobs = {{ stages = [3, 4] }}")
    values: list[Any] = value if isinstance(value, list) else [value]
    if not values or not all(isinstance(item, int | float | str) for item in values):
        raise InputError(f"{key}={value}: give a number, a word in quotes, or a list of one or more of them")
    return tuple(str(item) if isinstance(item, float) else item for item in values)


def _explain(errors: ValidationError) -> str:
    error = min(errors.errors(), key=lambda error: error["type"] != "extra_forbidden")
    place = " ".join(str(part + 1) if isinstance(part, int) else part for part in error["loc"])
    if error["type"] == "extra_forbidden":
        return f"a study has no key {place}; {nearest(place, _StudyFile.model_fields)}"
    if place == "case":
        return "a study needs one or more cases, each under a line [[case]]"
    if error["type"] == "missing":
        return f'{place} is missing: add a line such as workload = "gemm"'
    return f"{place}={error['input']}: {error['msg'].lower()}"
