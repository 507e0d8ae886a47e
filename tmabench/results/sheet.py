"""Reads users' text files, and CSV tables as people and spreadsheets save them."""

import csv
import gzip
import io
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tmabench.kernels import InputError

_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 50
_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-")
# A spreadsheet's errors start with # too, and their rows must not vanish: #DIV/0!, #NAME?, #N/A.
_COMMENT = re.compile(r"```|#(?![A-Z/0]+[!?]$|N/A$|#{2,}$)")
_END = "\ue000"


@dataclass(frozen=True)
class Sheet:
    """Columns go by their keys: `Time (ms)` and `time_ms` are both `timems`. Unnamed columns are left out."""

    titles: dict[str, str]  # Each key's column as the file spells it.
    rows: list[tuple[int, dict[str, str]]]  # A line number, and the stripped cell under each key.


def column_key(title: str) -> str:
    return re.sub(r"[\W_]+", "", title.lower())


def read_text(path: Path, most_bytes: int) -> str:
    """Raises `InputError`."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            content = file.read(most_bytes + 1)
        if len(content) > most_bytes:
            raise InputError(f"{path} is larger than the limit of {most_bytes >> 20} MiB: split it")
        return content.decode("utf-8-sig")
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} can't be read: {getattr(error, 'strerror', None) or error}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (at byte {error.start}): save it as UTF-8") from None


def read_sheet(path: Path, most_bytes: int, is_header: Callable[[Collection[str]], bool], wanted: str) -> Sheet:
    """The header is the first line whose keys satisfy `is_header`, and `wanted` says what those are.

    Titles above it, blank rows, `#` comments, Markdown's code fences and repeats of the header are passed over.
    """
    lines = io.StringIO(read_text(path, most_bytes), newline="").readlines()
    try:
        for start, line in enumerate(lines[:_MOST_TITLE_LINES]):
            for separator in _SEPARATORS:
                titles = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
                if is_header(list(map(column_key, titles))):
                    return _sheet(titles, _rows(lines[start + 1 :], separator, start + 1))
    except (csv.Error, InputError) as error:
        raise InputError(f"{path}: {error}") from None
    first = next((f"its first line is {line.strip()[:80]!r}" for line in lines if line.strip()), "it is empty")
    raise InputError(f"{path} has no header line with {wanted}: {first}")


def _rows(lines: list[str], separator: str, before: int) -> Iterator[tuple[int, list[str]]]:
    # A quotation mark that is never closed would swallow the rows after it. This last row shows whether one did.
    reader = csv.reader([*lines, "\n", _END], delimiter=separator, skipinitialspace=True)
    number = before + 1
    for cells in reader:
        if cells == [_END]:
            return
        if cells and cells[-1].endswith(_END):
            raise InputError(f"line {number} opens a quotation mark that is never closed")
        yield number, [cell.strip() for cell in cells]
        number = before + reader.line_num + 1


def _sheet(titles: list[str], rows: Iterator[tuple[int, list[str]]]) -> Sheet:
    keys = list(map(column_key, titles))
    if twice := [title for title, key in zip(titles, keys, strict=True) if key and keys.count(key) > 1]:
        raise InputError(f"the columns {' and '.join(twice)} have the same name: keep one")
    kept = []
    for number, cells in rows:
        if not any(cells) or _COMMENT.match(cells[0]) or list(map(column_key, cells)) == keys:
            continue
        if any(cells[len(keys) :]):
            raise InputError(f"line {number} has {len(cells)} cells, and the header has {len(keys)}")
        kept.append((number, {key: cell for key, cell in zip(keys, cells + [""] * len(keys), strict=False) if key}))
    return Sheet({key: title for key, title in zip(keys, titles, strict=True) if key}, kept)


def whole_number(cell: str) -> str:
    """Undoes what a spreadsheet does to a whole number. `4.096` is ambiguous and `4.10E+03` is rounded: both stay."""
    if re.fullmatch(r"[1-9]\d{0,2}([,' \xa0\u202f]\d{3})+(\.0+)?", cell):
        cell = re.sub(r"[,' \xa0\u202f]", "", cell)
    if (power := re.fullmatch(r"([1-9])[.,]?(\d*)[eE]\+?(\d\d?)", cell)) and len(power[2]) >= (places := int(power[3])):
        return cell if power[2][places:].strip("0") else power[1] + power[2][:places]
    whole = re.fullmatch(r"(\d+)[.,](0|00|0000+)", cell) or re.fullmatch(r"(\d{4,})[.,]000", cell)
    return whole[1] if whole else cell


def read_numbers(path: Path, title: str, cells: Sequence[tuple[int, str]]) -> dict[int, float]:
    """A column's numbers by line, less its empty cells. The column as a whole shows what its commas mean."""
    cells = [(line, re.sub(r"(?<=\d)[' \xa0\u202f](?=\d{3})", "", text)) for line, text in cells]
    texts = [text for _, text in cells]
    grouped = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
    decimal_comma = any("," in text and not grouped.fullmatch(text) for text in texts)
    decimal_point = any("." in text and not re.search(r"\.\d{3},", text) for text in texts)
    numbers = {}
    for line, text in cells:
        if text.lower() in _MISSING:
            continue
        place = f"{path}, line {line}: {title}={text}"
        if "," in text and not decimal_comma and not decimal_point:
            raise InputError(
                f"{place}: the comma may mark decimals or thousands; write it with a point or with neither"
            )
        plain = text.replace(",", "") if grouped.fullmatch(text) and not decimal_comma else text
        if decimal_comma and not decimal_point:
            plain = text.replace(".", "").replace(",", ".")
        try:
            numbers[line] = float(plain)
        except ValueError:
            raise InputError(f"{place} is not a number") from None
    return numbers
