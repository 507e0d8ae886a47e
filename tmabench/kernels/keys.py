"""Reads the `key=value` pairs of a case, as typed on a command line or in a study."""

import difflib
from collections.abc import Collection, Iterable, Mapping

from tmabench.kernels.config import spell
from tmabench.kernels.dtypes import DType

LARGEST_SIZE = 2**31 - 1  # TMA coordinates are signed 32-bit integers.


class InputError(ValueError):
    """Something that a user typed or saved is wrong. The message quotes it, and says what would work."""


def nearest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word."""
    spelled = {each.lower(): each for each in known}
    close = difflib.get_close_matches(word.lower(), spelled, n=1, cutoff=0.62)
    return (f"did you mean {spelled[close[0]]}? Choose" if close else "choose") + f" from {', '.join(spelled.values())}"


class Keys:
    """Values may be text or already typed. Keys and words are read in any letter case."""

    def __init__(self, workload: str, values: Mapping[str, object], known: Collection[str]) -> None:
        self._workload = workload
        self._texts = {key.strip().lower(): _text(value) for key, value in values.items()}
        for key, text in self._texts.items():
            if key not in known:
                raise InputError(f"{key}={text}: {workload} has no key {key}; {nearest(key, known)}")

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        (value,) = self.sizes(key, default, least, most_axes=1)
        return value

    def sizes(self, key: str, default: int | None = None, least: int = 1, most_axes: int = 5) -> tuple[int, ...]:
        """Sizes joined by `x`, as in `shape=8x512x512`."""
        if key not in self._texts and default is None:
            example = "4096" if most_axes == 1 else "4096x4096"
            raise InputError(f"{self._workload} needs {key}, as in {key}={example}")
        text = self._texts.get(key, str(default))
        try:
            values = tuple(int(part) for part in text.split("x"))
        except ValueError:
            values = ()
        if not 1 <= len(values) <= most_axes:
            form = "one whole number" if most_axes == 1 else f"1 to {most_axes} whole numbers joined by x"
            raise InputError(f"{key}={text}: give {form}")
        if not all(least <= value <= LARGEST_SIZE for value in values):
            raise InputError(f"{key}={text}: a size must be from {least} to {LARGEST_SIZE}")
        return values

    def word(self, key: str, choices: tuple[str, ...]) -> str:
        """The first choice is the default."""
        text = self._texts.get(key, choices[0])
        if text not in choices:
            raise InputError(f"{key}={text} is not something that {self._workload} has; {nearest(text, choices)}")
        return text

    def flag(self, key: str) -> bool:
        return self.word(key, ("false", "true")) == "true"

    def dtype(self, choices: tuple[DType, ...]) -> DType:
        dtype = DType.named(self._texts.get("dtype", choices[0]))
        return dtype if dtype and dtype in choices else DType(self.word("dtype", choices))


def _text(value: object) -> str:
    if isinstance(value, tuple | list):
        return "x".join(map(str, value))
    return (spell(value) if isinstance(value, bool) else str(value)).strip().lower()
