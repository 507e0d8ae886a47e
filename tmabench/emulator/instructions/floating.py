"""Floating-point arithmetic. An `.approx` instruction gives the correctly rounded result."""

import operator
from collections.abc import Callable

import numpy as np

from tmabench.emulator.decoder import Decoder, Step
from tmabench.emulator.instructions.lanewise import Function, comparison, compute, lanewise, sequence
from tmabench.emulator.instructions.poison import by_half
from tmabench.emulator.instructions.rounding import MODES, exactly, flush, narrow, saturate, sticky_sum
from tmabench.emulator.lanes import Array
from tmabench.emulator.layout import DTYPES

TYPES = ("f32", "f64", "f16", "bf16", "f16x2", "bf16x2")

_ORDERED: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
}
# Each unordered comparison is the complement of an ordered one.
_UNORDERED = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}
_RATIONAL: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
    **dict.fromkeys(("fma", "mad"), lambda a, b, c: a * b + c),
    "div": operator.truediv,
    "rcp": lambda a: 1 / a,
}


def _finish(d: Decoder, function: Function, type: str, sources: int) -> Step:
    """Applies `.ftz`, `.sat` and `.relu`, and treats a packed pair as two values."""
    element = DTYPES[type.removesuffix("x2")]
    ftz, sat, relu, packed = d.flag("ftz"), d.flag("sat"), d.flag("relu"), type.endswith("x2")

    def modified(*values: Array) -> Array:
        if packed:
            values = tuple(np.ascontiguousarray(value).view(element) for value in values)
        result = flush(function(*map(flush, values))) if ftz else function(*values)
        result = saturate(result) if sat else np.maximum(result, np.zeros_like(result)) if relu else result
        return result.view(np.uint32) if packed else result

    return lanewise(
        d,
        modified if ftz or sat or relu or packed else function,
        type,
        *[type] * sources,
        rule=by_half if packed else None,
    )


def _rounded(in_doubles: Function, sources: int, native: Function | None = None) -> Callable[[Decoder], Step]:
    """`native` is a NumPy operation that already rounds to nearest in each type."""

    def decode(d: Decoder) -> Step:
        type, mode = d.need(*TYPES), d.take(*MODES) or "rn"
        d.take("approx", "full")
        element = DTYPES[type.removesuffix("x2")]
        if native and mode == "rn":
            return _finish(d, native, type, sources)
        if type == "f64" and d.name in _RATIONAL:
            return _finish(d, exactly(_RATIONAL[d.name], mode), type, sources)
        if type == "f64":
            if mode != "rn":
                raise d.unsupported("this function of doubles is emulated only with rounding to nearest")
            return _finish(d, in_doubles, type, sources)
        return _finish(
            d, lambda *values: narrow(in_doubles(*[v.astype(np.float64) for v in values]), element, mode), type, sources
        )

    return decode


def _exact(function: Function, sources: int) -> Callable[[Decoder], Step]:
    return lambda d: _finish(d, function, d.need(*TYPES), sources)


def _extreme(d: Decoder) -> Step:
    keeps_nan = d.flag("NaN")
    choices = (np.minimum, np.fmin) if d.name == "min" else (np.maximum, np.fmax)
    choose: Function = choices[0] if keeps_nan else choices[1]

    def by_magnitude(a: Array, b: Array) -> Array:
        magnitude = choose(np.abs(a), np.abs(b))
        return np.where(np.signbit(a) ^ np.signbit(b), -magnitude, magnitude)

    return _finish(d, by_magnitude if d.flag("xorsign") and d.need("abs") else choose, d.need(*TYPES), 2)


def _setp(d: Decoder) -> Step:
    name, type, ftz = d.need(*_ORDERED, *_UNORDERED), d.need(*TYPES), d.flag("ftz")
    ordered = _ORDERED[_UNORDERED.get(name, name)]

    def compare(a: Array, b: Array) -> Array:
        result = ordered(flush(a), flush(b)) if ftz else ordered(a, b)
        return ~result if name in _UNORDERED else result

    if not type.endswith("x2"):
        return comparison(d, compare, type)
    targets, first, second = d.operands(3)
    names, element = d.vector(tuple(d.word(targets).split("|")), 2), DTYPES[type.removesuffix("x2")]
    sources = d.source(first, type), d.source(second, type)

    def half(index: int) -> Step:
        def function(a: Array, b: Array) -> Array:
            return compare(*(np.ascontiguousarray(value).view(element)[index::2] for value in (a, b)))

        def rule(values: list[Array], masks: list[Array]) -> Array:
            return by_half(values, masks).view(np.uint16)[index::2]

        return compute(function, d.target(names[index].strip(), "pred"), *sources, rule=rule)

    return sequence(half(0), half(1))


def _testp(d: Decoder) -> Step:
    tests: dict[str, Function] = {"finite": np.isfinite, "infinite": np.isinf, "notanumber": np.isnan}
    return lanewise(d, tests[d.need(*tests)], "pred", d.need("f32", "f64"))


DECODERS: dict[str, Callable[[Decoder], Step]] = {
    "add": _rounded(sticky_sum, 2, operator.add),
    "sub": _rounded(lambda a, b: sticky_sum(a, -b), 2, operator.sub),
    "mul": _rounded(operator.mul, 2, operator.mul),
    "div": _rounded(operator.truediv, 2, operator.truediv),
    "fma": _rounded(lambda a, b, c: sticky_sum(a * b, c), 3),
    "mad": _rounded(lambda a, b, c: sticky_sum(a * b, c), 3),
    "rcp": _rounded(np.reciprocal, 1),
    "sqrt": _rounded(np.sqrt, 1),
    "rsqrt": _rounded(lambda a: 1 / np.sqrt(a), 1),
    "ex2": _rounded(np.exp2, 1),
    "lg2": _rounded(np.log2, 1),
    "sin": _rounded(np.sin, 1),
    "cos": _rounded(np.cos, 1),
    "tanh": _rounded(np.tanh, 1),
    "neg": _exact(operator.neg, 1),
    "abs": _exact(np.abs, 1),
    "copysign": _exact(lambda sign, value: np.copysign(value, sign), 2),
    "min": _extreme,
    "max": _extreme,
    "setp": _setp,
    "testp": _testp,
}
