"""The shape of most instructions: each lane computes one result from its own operands, and poison follows."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

from tmabench.emulator.decoder import Decoder, Step
from tmabench.emulator.instructions.poison import Rule, follow
from tmabench.emulator.lanes import Array, Lanes, spread
from tmabench.emulator.layout import Register

if TYPE_CHECKING:
    from tmabench.emulator.warp import Warp

Function = Callable[..., Array]

LOGIC: dict[str, Function] = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


def lanewise(d: Decoder, function: Function, result: str, *types: str, rule: Rule | None = None) -> Step:
    """For an instruction whose operands are its result and then one source of each type."""
    target, *sources = d.operands(1 + len(types))
    registers = [d.source(source, type) for source, type in zip(sources, types, strict=True)]
    return compute(function, d.target(target, result), *registers, rule=rule)


def compute(function: Function, target: Register, *sources: Register, rule: Rule | None = None) -> Step:
    """With no `rule`, one undefined byte of a source spoils all of the result."""

    def spoilt(warp: "Warp", poison: int) -> int:
        return follow(warp, rule, target, sources) if rule else spread(poison, target.size_bytes)

    def general(warp: "Warp", lanes: Lanes) -> None:
        views, poison = warp.views, 0
        for _, row, _ in sources:
            poison |= warp.poison[row]
        values = function(*[views[view][row] for view, row, _ in sources])
        warp.write(target, lanes, values, poison and spoilt(warp, poison))

    if len(sources) != 2:
        return general
    (view, row, _), (view_a, a, _), (view_b, b, _) = target, *sources

    def binary(warp: "Warp", lanes: Lanes) -> None:
        views, poison = warp.views, warp.poison
        values, undefined = function(views[view_a][a], views[view_b][b]), poison[a] | poison[b]
        if lanes.whole and not undefined:  # Half of all steps end here, so it is worth saving the call.
            views[view][row], poison[row] = values, 0
        else:
            warp.write(target, lanes, values, undefined and spoilt(warp, undefined))

    return binary


def comparison(d: Decoder, compare: Function, type: str) -> Step:
    """`setp`, with its optional third operand and its optional second result, the complement."""
    logic = d.take(*LOGIC)
    targets, *operands = d.operands(4 if logic else 3)
    sources = [d.source(operand, type) for operand in operands[:2]]
    negated = False
    if logic:
        extra, negated = d.condition(operands[2])
        sources.append(extra)

    def result(complement: bool) -> Function:
        if logic:
            return lambda a, b, c: LOGIC[logic](compare(a, b) ^ complement, c ^ negated)
        return (lambda a, b: ~compare(a, b)) if complement else compare

    names = d.word(targets).split("|")
    if len(names) == 1:
        return compute(result(False), d.target(names[0], "pred"), *sources)
    if len(names) > 2:
        raise d.unsupported("it has at most two results")
    first, second = (d.target(name.strip(), "pred") for name in names)
    spare = d.target("_", "pred")  # The first result may be a source of the second.
    return sequence(
        compute(result(True), spare, *sources),
        compute(result(False), first, *sources),
        compute(lambda value: value, second, spare),
    )


def sequence(*steps: Step) -> Step:
    def step(warp: "Warp", lanes: Lanes) -> None:
        for each in steps:
            each(warp, lanes)

    return step
