"""Reads a shape list: a CSV file with a problem in each row, as other tuners and model dumps write them."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any

from tmabench.kernels import Case, DType, InputError, Value, Workload, spell
from tmabench.kernels.keys import Keys
from tmabench.results.sheet import Sheet, column_key, read_sheet, whole_number

MOST_CASES = 10_000  # In a study or a shape list.
MOST_BYTES = 4 << 20

_ALIASES = {
    **dict.fromkeys(("batchsize", "batchcount", "batches", "bs"), "batch"),
    **dict.fromkeys(("datatype", "indtype", "inputdtype", "precision"), "dtype"),
    **dict.fromkeys(("hasbias", "usebias"), "bias"),
}
_TRUE, _FALSE = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0", "none", "nan", "null", "")

# Columns that change a problem in ways that we lack: what their keys match, and the values that change nothing.
_LACKED = {
    r"alpha|(num|n)?(groups?|experts?)(count)?|g|e|topk|density": ("1", ""),
    r"beta|.*scal(e|ing).*|.*shuffle.*|.*quant.*|.*spars.*|.*epilog.*|act|.*activation.*|acttype|relu|gelu|silu": (
        *_FALSE,
        "identity",
        "dense",
    ),
    r".*fused?(op|act).*|.*residual.*|accumulate|.*mask.*|causal|.*conj.*|group(ed|size)|.*bias.+": _FALSE,
    r"[abc]?trans(pose)?d?[abc]?|t[ab]|op[ab]|ct|.*layout.*|.*major.*|order[abc]|ld[abcd]|.*stride.*|.*pad.*": ("",),
}
_OUTPUT_TYPE = r"(out|output|c|d)(d|data)?type|dtype(out|output|c|d)"
_INPUT_TYPE = r".*dtype.*|(a|b|w|ab|in|input|weight)(data)?type"
_SUM_TYPE = r"(acc|accum|accumulator|compute)d?type"


@dataclass(frozen=True)
class ShapeList:
    path: Path
    cases: tuple[Case, ...]  # Distinct, in the file's order.
    rows: int
    unaddressable_rows: int
    used: dict[str, str]  # Each column that was read, and as what.
    filled: dict[str, Value]  # Keys that the file lacks: given beside it, or at their defaults.
    ignored: tuple[str, ...]
    overruled: tuple[str, ...]  # Keys given beside a file that has its own column for them.


def read_shapes(path: Path, workload: Workload[Any], given: Mapping[str, Value]) -> ShapeList:
    """`given` fills in what the file lacks. Raises `InputError`, which names the line."""
    spelled = {key.lower(): key for key in workload.keys}
    Keys(workload.name, given, spelled)  # Refuses an unknown key.
    given = {spelled[key.strip().lower()]: value for key, value in given.items()}
    # A user's workload says itself which of its keys a row lacks.
    required = [f.name for f in fields(workload.problem_class) if f.default is MISSING] if workload.built_in else []

    def is_header(keys: Collection[str]) -> bool:
        return len({*keys} & {*map(column_key, workload.keys)}) >= max(1, min(2, len(keys), len(required)))

    sheet = read_sheet(path, MOST_BYTES, is_header, f"columns such as {', '.join(required or workload.keys)}")
    if not sheet.rows:
        raise InputError(f"{path} has a header and no rows")
    columns = _columns(sheet, workload.keys, path)
    if missing := [key for key in required if key not in columns.values() and key not in given]:
        raise InputError(
            f"{path} has no column {missing[0]}, only {', '.join(sheet.titles.values())}: "
            f"add one, or give every row the same value, as in {missing[0]}=4096"
        )
    others = [column for column in sheet.titles if column not in columns]
    cases: Counter[Case] = Counter()
    for line, cells in sheet.rows:
        try:
            case = _read_row(workload, {key: cells[column] for column, key in columns.items()}, given)
            checked = [other for other in others if _check_lacked(sheet.titles[other], cells[other], case)]
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
        cases[case] += 1
        if len(cases) > MOST_CASES:
            raise InputError(f"{path} has more than the limit of {MOST_CASES:,} distinct cases: split it")
    read = {*columns.values(), *(("a", "b") if "a_t" in columns.values() else ())}
    return ShapeList(
        path,
        tuple(cases),
        len(sheet.rows),
        sum(rows for case, rows in cases.items() if case.unaddressable),
        {sheet.titles[column]: key for column, key in (columns | dict.fromkeys(checked, "checked")).items()},
        {key: value for key, value in case.values.items() if key not in read},
        tuple(sheet.titles[other] for other in others if other not in checked),
        tuple(key for key in given if key in read),
    )


def _columns(sheet: Sheet, keys: Collection[str], path: Path) -> dict[str, str]:
    """What each column that we read is read as."""
    names = {column_key(key): key for key in keys} | {alias: key for alias, key in _ALIASES.items() if key in keys}
    if "batch" in keys and not any(re.search("[a-z]", cells.get("b", "").lower()) for _, cells in sheet.rows):
        names["b"] = "batch"  # Numbers under B are a batch; words are the storage order.
    if {"m", "n", "a", "b"} <= {*keys}:
        names |= {"at": "a_t", "bt": "b_t"}
    columns = {column: names[column] for column in sheet.titles if column in names}
    read = list(columns.values())
    if twice := [sheet.titles[column] for column, key in columns.items() if read.count(key) > 1]:
        raise InputError(f"{path}: the columns {' and '.join(twice)} give the same thing: keep one")
    if {"a_t", "b_t"} & {*read} and {"a_t", "b_t", "a", "b"} & {*read} != {"a_t", "b_t"}:
        raise InputError(f"{path}: a column-major BLAS list needs both a_t and b_t, and neither a nor b")
    return columns


def _read_row(workload: Workload[Any], cells: Mapping[str, str], given: Mapping[str, Value]) -> Case:
    values = {key: spell(value) for key, value in given.items()}
    values |= {key: whole_number(cell) for key, cell in cells.items() if cell}
    if "a_t" in cells:
        # Column-major C = A·B is row-major Cᵀ = Bᵀ·Aᵀ, on the same memory.
        a_t, b_t = (_flag(key, values.pop(key, "").lower()) for key in ("a_t", "b_t"))
        values = {{"m": "n", "n": "m"}.get(key, key): value for key, value in values.items()}
        values |= {"a": "km" if b_t else "mk", "b": "nk" if a_t else "kn"}
    if workload.built_in and (bias := values.get("bias", "").lower()):
        if bias.isdecimal() and bias not in ("0", "1", values.get("n")):
            raise InputError(f"bias={bias}: a bias has a value for each of the n={values.get('n')} output columns")
        values["bias"] = spell(bias == values.get("n") or _flag("bias", bias))
    if empty := [key for key, cell in cells.items() if not cell and key not in given and key in ("dtype", "batch")]:
        raise InputError(f"its {empty[0]} is empty: fill it in, or give one for such rows, as {empty[0]}=...")
    return Case(workload, workload.read_problem(values))


def _flag(key: str, text: str) -> bool:
    if text not in _TRUE + _FALSE:
        raise InputError(f"{key}={text}: give true or false")
    return text in _TRUE


def _check_lacked(title: str, cell: str, case: Case) -> bool:
    """Whether this column bears on the problem. Raises `InputError` if its value asks for what we lack."""
    key, text = column_key(title), whole_number(cell).lower()
    types = {_SUM_TYPE: DType.FP32, _OUTPUT_TYPE: case.tensors[-1].dtype, _INPUT_TYPE: case.tensors[0].dtype}
    for pattern, dtype in types.items():
        if re.fullmatch(pattern, key):
            if text and DType.named(text) is not dtype:
                raise InputError(f"{title}={cell}: for {case.name} it is {dtype}, and tmabench has no other")
            return True
    for pattern, harmless in _LACKED.items():
        if re.fullmatch(pattern, key):
            if text not in harmless:
                raise InputError(
                    f"{title}={cell} changes the problem in a way that tmabench lacks: "
                    f"remove such rows, or the column if the plain {case.workload.name} will do"
                )
            return True
    return False
