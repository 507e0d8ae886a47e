"""Narrowing doubles to PTX's floating types, in each rounding mode."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np

from tmabench.emulator.lanes import Array

MODES = ("rn", "rz", "rm", "rp")

limits: Callable[[np.dtype[Any]], Any] = ml_dtypes.finfo


def _to_odd(rounded: Array, error: Array) -> Array:
    """Moves an inexact, even result toward the truth, so that rounding it again equals rounding once."""
    inexact = np.isfinite(rounded) & (error != 0) & ~np.isnan(error)
    even = rounded.view(f"u{rounded.itemsize}") & 1 == 0
    toward = np.copysign(np.inf, error).astype(rounded.dtype)
    return np.where(inexact & even, np.nextafter(rounded, toward), rounded)


def sticky_sum(a: Array, b: Array) -> Array:
    """The sum of two doubles, fit to be narrowed."""
    total = a + b
    part = total - a
    error = (a - (total - part)) + (b - part)
    return _to_odd(total, error) if np.count_nonzero(error) else total


def narrow(values: Array, dtype: np.dtype[Any], mode: str = "rn") -> Array:
    if values.dtype == np.float64 and dtype.itemsize < 4:  # ml_dtypes would round twice, through float32.
        single = values.astype(np.float32)
        values = _to_odd(single, values - single)
    nearest = values.astype(dtype)
    if mode == "rn":
        return nearest
    back = nearest.astype(values.dtype)
    wrong = np.abs(back) > np.abs(values) if mode == "rz" else back > values if mode == "rm" else back < values
    bits = nearest.view(f"u{dtype.itemsize}")
    stepped = np.where(np.abs(back) > np.abs(values), bits - 1, bits + 1)
    return np.where(wrong, stepped, bits).view(dtype)


def exactly(function: Callable[..., Any], mode: str) -> Callable[..., Array]:
    """An operation on doubles, done in fractions and rounded once. Nothing wider than a double could hold it."""

    def apply(*sources: Array) -> Array:
        result: Array = function(*sources)
        for lane in np.flatnonzero((np.abs(result) < 1e308) & np.isfinite(sources).all(axis=0)).tolist():
            if exact := function(*(Fraction(source.item(lane)) for source in sources)):
                nearest, up = float(exact), mode == "rp" or (mode == "rz" and exact < 0)
                wrong = mode != "rn" and (nearest < exact if up else nearest > exact)
                result[lane] = math.nextafter(nearest, math.inf if up else -math.inf) if wrong else nearest
        return result

    return apply


def flush(values: Array) -> Array:
    """`.ftz`: a subnormal becomes a zero of its sign."""
    tiny = np.abs(values) < limits(values.dtype).smallest_normal
    return np.where(tiny, values * np.zeros_like(values), values)


def saturate(values: Array) -> Array:
    """`.sat`: into [0, 1], and NaN to 0."""
    clamped: Array = np.fmin(np.fmax(values, np.zeros_like(values)), np.ones_like(values))
    return clamped
