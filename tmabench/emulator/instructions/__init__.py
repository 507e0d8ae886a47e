"""The instruction set. Each module maps names to decoders; a decoder checks a statement and returns its step."""

from collections.abc import Callable

from tmabench.emulator.decoder import Decoder, Instruction, Step
from tmabench.emulator.instructions import (
    atomics,
    bulk,
    calls,
    collective,
    control,
    convert,
    floating,
    integer,
    matrix,
    memory,
    moves,
    sync,
    tensormaps,
)

_MODULES = (atomics, bulk, calls, collective, control, convert, integer, matrix, memory, moves, sync, tensormaps)
_DECODERS: dict[str, Callable[[Decoder], Step]] = {
    name: decoder for module in _MODULES for name, decoder in module.DECODERS.items()
}
_PURE = {*convert.DECODERS, *integer.DECODERS, *moves.DECODERS}


def decode(d: Decoder) -> Instruction:
    floats = d.name in floating.DECODERS and any(modifier in floating.TYPES for modifier in d.modifiers)
    decoder = (floating.DECODERS if floats else _DECODERS).get(d.name)
    if not decoder:
        raise d.unsupported("this instruction is not emulated")
    instruction = d.finish(decoder(d))
    instruction.pure = floats or d.name in _PURE
    return instruction
