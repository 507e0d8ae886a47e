"""`atom` and `red`. The lanes of a warp take effect in order."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from tmabench.emulator.decoder import Decoder, Step
from tmabench.emulator.global_memory import check_started
from tmabench.emulator.instructions import spaces
from tmabench.emulator.instructions.lanewise import LOGIC, Function
from tmabench.emulator.instructions.memory import SCOPES, gather, scatter, take_cache_advice
from tmabench.emulator.lanes import Array, Lanes
from tmabench.emulator.layout import DTYPES

if TYPE_CHECKING:
    from tmabench.emulator.warp import Warp

# The new value, from the old and the operands.
UPDATES: dict[str, Function] = {
    **LOGIC,
    "add": operator.add,
    "min": np.fmin,
    "max": np.fmax,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: old ^ (old ^ new) * (old == expected),
}


def _atomic(d: Decoder) -> Step:
    declared, name = spaces.take_space(d), d.need(*UPDATES)
    for options in (("relaxed", "acquire", "release", "acq_rel"), SCOPES, ("noftz",)):
        d.take(*options)
    count, type = int((d.take("v2", "v4", "v8") or "v1")[1:]), d.need(*(type for type in DTYPES if type != "pred"))
    returns, inputs = d.name == "atom", 2 if name == "cas" else 1
    operands = d.operands(returns + 1 + inputs + take_cache_advice(d))
    element, bits = DTYPES[type.removesuffix("x2")], f"b{8 * DTYPES[type].itemsize}"
    size = count * DTYPES[type].itemsize
    if size > 16 or (element.kind not in "iu" and name not in ("add", "min", "max", "exch")):
        raise d.unsupported("there is no such atomic")
    targets = [d.target(each, bits) for each in d.vector(operands[0], count)] if returns else []
    pointer = d.pointer(operands[returns])
    sources = [
        [d.source(each, bits) for each in d.vector(vector, count)] for vector in operands[returns + 1 :][:inputs]
    ]

    def update(table: Array, rows: Array, values: list[Array]) -> Array:
        """Returns the old bytes. Lanes with different addresses go at once."""
        old = np.empty((len(rows), size), np.uint8)
        distinct = len(set(rows.tolist())) == len(rows)
        for part in [slice(None)] if distinct else [slice(lane, lane + 1) for lane in range(len(rows))]:
            old[part] = table[rows[part]]
            new = UPDATES[name](old[part].view(element), *(value[part].view(element) for value in values))
            table[rows[part]] = new.view(np.uint8)
        return old

    def step(warp: "Warp", lanes: Lanes) -> None:
        space, addresses = spaces.resolve(warp, declared, warp.addresses(pointer, lanes))
        gathered = [gather(warp, registers, lanes) for registers in sources]
        if warp.machine.hazards and any(undefined is not None for _, undefined in gathered):
            raise warp.undefined("its operand")
        old, undefined = np.empty((len(addresses), size), np.uint8), np.zeros((len(addresses), size), bool)
        if space == "global":
            check_started(warp, lanes.bits)
            for chosen, table, rows in warp.machine.memory.pieces(warp, addresses, size):
                old[chosen] = update(table, rows, [values[chosen] for values, _ in gathered])
        elif space in spaces.SHARED:
            for memory, footprint in spaces.shared_parts(warp, space, addresses, size, lanes):
                access, chosen, units = warp.access(lanes.bits, writes=True), footprint.chosen, footprint.units
                access.atomic = True
                memory.record(access, warp.order.view(lanes.bits), units, size)
                if (flags := memory.load(units, size, access)[1]) is not None:
                    undefined[chosen] = flags
                old[chosen] = update(memory.data.reshape(-1, size), units, [values[chosen] for values, _ in gathered])
                if name == "exch":
                    memory.undefined.reshape(-1, size)[units] = False
        else:
            raise warp.fault("out-of-bounds", "addresses neither global nor shared memory")
        if targets:
            scatter(warp, targets, lanes, old.view(DTYPES[bits]), undefined if undefined.any() else None)

    return step


DECODERS: dict[str, Callable[[Decoder], Step]] = {"atom": _atomic, "red": _atomic}
