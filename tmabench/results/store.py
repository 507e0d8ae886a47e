"""The store: a folder with a file for each run.

A run appends a synced JSON line for each trial to `RUN.jsonl`, and ends by compacting that to `RUN.parquet`, which
supersedes it. No two writers share a file, so nothing is ever locked, and folders merge by copying files.
"""

import json
import os
import threading
import time
import uuid
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tmabench.kernels import InputError
from tmabench.results.record import FORMAT, SCHEMA, Record

_REQUIRED = frozenset({"format", "id", "run", "timestamp", "phase", "case", "config", "status"})
# Most texts recur from row to row, and are read as codes into a list of the distinct ones.
_CODED = [f.name for f in SCHEMA if f.type == pa.string() and f.name not in ("id", "ptx_hash", "cubin_hash")]
_READ = pa.schema([f.with_type(pa.dictionary(pa.int32(), f.type)) if f.name in _CODED else f for f in SCHEMA])


class StoreError(InputError):
    """A results folder can't be read or written."""


class StoreWarning(UserWarning):
    """Part of a results folder is damaged, and was left out."""


class Writer:
    """One run's file. Raises `StoreError` at once if the folder can't be written. Threads may share it."""

    def __init__(self, folder: Path) -> None:
        self.run = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:8]}"
        self._path = folder / f"{self.run}.jsonl"
        self._lock = threading.Lock()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._path.touch(exist_ok=False)
            _sync(folder)
        except OSError as error:
            raise self._unwritable(error) from None

    def append(self, records: Sequence[Record]) -> None:
        """Returns once they are on the disk."""
        rows = ({name: getattr(record, name) for name in SCHEMA.names} for record in records)
        text = "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
        try:
            with self._lock, self._path.open("ab") as file:
                file.write(text.encode())
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise self._unwritable(error) from None

    def close(self) -> None:
        partial = self._path.with_suffix(".partial")
        try:
            with self._lock:
                if len(table := _read_lines(self._path)):
                    pq.write_table(table, partial, compression="zstd", write_page_checksum=True)
                    _sync(partial)
                    partial.replace(self._path.with_suffix(".parquet"))
                    _sync(self._path.parent)
                self._path.unlink()
        except OSError as error:
            warnings.warn(f"{self._path} was not compacted: {error}", StoreWarning, stacklevel=2)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _unwritable(self, error: OSError) -> StoreError:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        return StoreError(f"the results folder {self._path.parent} can't be written ({cause}): give --results another")


def read_table(folder: Path, columns: Sequence[str] = SCHEMA.names) -> pa.Table:
    """Every trial in the files directly in `folder`, oldest first. A damaged file draws a `StoreWarning`."""
    tables: dict[Path, pa.Table] = {}
    names = list(dict.fromkeys([*columns, "id", "timestamp"]))
    # A listing misses a run, or names a file that is gone, if the run is compacted meanwhile. The next one has it.
    with ThreadPoolExecutor(min(pa.cpu_count(), 8)) as pool:
        while unread := [path for path in _list(folder) if path not in tables]:
            tables.update(zip(unread, pool.map(lambda path: _read_file(path).select(names), unread), strict=True))
    table = pa.concat_tables([_READ.empty_table().select(names), *tables.values()])
    # Codes are given in order of appearance, so an id's first row is one whose code is above all before it.
    codes = pc.dictionary_encode(table["id"].combine_chunks()).indices.to_numpy()
    first = np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))
    order = first[np.argsort(table["timestamp"].to_numpy()[first], kind="stable")]
    # Runs seldom overlap, so long stretches are in order already, and slices of them cost no memory.
    starts = np.flatnonzero(np.diff(order, prepend=-2) != 1)
    if not 0 < len(starts) <= len(tables):
        return table.take(order)
    return pa.concat_tables(map(table.slice, order[starts], np.diff(starts, append=len(order))))


def read_records(folder: Path, cases: Sequence[str] = ()) -> list[Record]:
    """Every trial of these cases, and the winners of all others, oldest first."""
    table = read_table(folder)
    wanted = pc.or_kleene(pc.is_in(table["case"], pa.array(cases, pa.string())), table["winner"])
    return [Record.from_row(row) for row in table.filter(wanted).to_pylist()]


def _list(folder: Path) -> list[Path]:
    try:
        # A copy made on a Mac may put a hidden `._NAME` beside each file.
        paths = {path for path in folder.iterdir() if path.suffix in (".jsonl", ".parquet") and path.name[0] != "."}
    except OSError as error:
        raise StoreError(f"the results folder {folder} can't be read: {error.strerror}") from None
    return sorted(path for path in paths if path.suffix == ".parquet" or path.with_suffix(".parquet") not in paths)


def _read_file(path: Path) -> pa.Table:
    try:
        return _read_lines(path).cast(_READ) if path.suffix == ".jsonl" else _read_parquet(path)
    except FileNotFoundError:
        pass
    except StoreError:
        raise
    except (OSError, ValueError, TypeError, pa.ArrowException) as error:
        warnings.warn(f"{path} is damaged or isn't tmabench's, and was left out: {error}", StoreWarning, stacklevel=2)
    return _READ.empty_table()


def _read_lines(path: Path) -> pa.Table:
    *lines, _torn = path.read_bytes().split(b"\n")
    rows = [row for line in lines if (row := _parse(path, line))]
    if (table := _typed(rows)) is None:
        rows = [row for row in rows if _typed([row]) is not None]
        table = _typed(rows)
    if damaged := sum(bool(line.strip()) for line in lines) - len(rows):
        warnings.warn(f"{path} has {damaged} damaged line(s), which were left out", StoreWarning, stacklevel=2)
    return table


def _typed(rows: list[dict[str, Any]]) -> pa.Table | None:
    try:
        return pa.Table.from_pylist(rows, SCHEMA)
    except (pa.ArrowException, OverflowError):
        return None


def _parse(path: Path, line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    if not isinstance(row, dict):
        return None
    check_format(path, row.get("format"))
    return row if all(row.get(name) is not None for name in _REQUIRED) else None


def _read_parquet(path: Path) -> pa.Table:
    metadata = pq.read_metadata(path)
    coded = set(_CODED) & set(metadata.schema.names)
    with pq.ParquetFile(path, metadata=metadata, read_dictionary=coded, page_checksum_verification=True) as file:
        table = file.read(use_threads=False)
    present = set(table.column_names)
    if "format" in present:
        check_format(path, pc.max(table["format"]).as_py())
    if missing := [name for name in sorted(_REQUIRED) if name not in present or table[name].null_count]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    columns = [table[f.name].cast(f.type) if f.name in present else pa.nulls(len(table), f.type) for f in _READ]
    return pa.table(columns, schema=_READ)


def check_format(path: Path, found: object) -> None:
    """A newer file is an error, not a warning: leaving it out would hide the newest results."""
    if isinstance(found, int) and found > FORMAT:
        raise StoreError(f"{path} has format {found}, and this tmabench reads up to {FORMAT}: upgrade tmabench")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
