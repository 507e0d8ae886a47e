"""Knobs that every pipeline has."""

from typing import Any

from tmabench.kernels.config import Value, knob
from tmabench.ptx import HINTS

STAGES = (2, 3, 4, 5, 6, 7, 8, 10, 12, 16)


def swizzle_knob(default: Value) -> Any:
    return knob("none", 32, 64, 128, default=default)


def prefetch_knob() -> Any:
    return knob(0, 1, 2, 4, 8, 16, default=0)


def hint_knob() -> Any:
    return knob(*HINTS, default="none")


def promotion_knob() -> Any:
    return knob("none", 64, 128, 256, default=128)


def or_zero(value: Value) -> int:
    """A knob's number, with `none` as 0."""
    return value if isinstance(value, int) else 0
