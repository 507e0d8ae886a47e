"""Typed registers. Arithmetic on them writes the instruction, and folds what is known while building."""

from __future__ import annotations

import math
from typing import ClassVar, Self

from tmabench.hopper import sizes
from tmabench.hopper.limits import require
from tmabench.ptx.code import Code


class Register:
    type: ClassVar[str]

    def __init__(self, code: Code, name: str = "t") -> None:
        self.code = code
        self._name = code.declare(self.type, name)

    @classmethod
    def result(cls, code: Code, instruction: str, *operands: object, name: str = "t") -> Self:
        register = cls(code, name)
        code.emit(instruction, register, *operands)
        return register

    def named(self, name: str) -> Self:
        """Gives the result of an expression a name in the PTX."""
        self.code.rename(self._name, name)
        return self

    def assign(self, value: Self | int, when: Predicate | None = None) -> None:
        self.code.emit(f"mov.{self.type}", self, value, when=when)

    def __str__(self) -> str:
        return self._name

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no value until the kernel runs: branch on it with Builder.when")


class Predicate(Register):
    type = "pred"

    def __and__(self, other: Predicate) -> Predicate:
        return Predicate.result(self.code, "and.pred", self, other)

    def select(self, if_true: IntLike, if_false: IntLike) -> Int:
        return Int.result(self.code, "selp.b32", if_true, if_false, self)


class Int(Register):
    """32 bits. Comparisons are signed; division and remainder take values that are not negative.

    Folding may hand back the same register, as in `x + 0`: copy one with `Builder.variable` before assigning to it.
    """

    type = "b32"

    def _apply(self, instruction: str, *operands: IntLike) -> Int:
        require(
            all(isinstance(operand, Int | int) for operand in operands),
            f"{instruction} takes 32-bit integers, not {', '.join(type(operand).__name__ for operand in operands)}",
        )
        return Int.result(self.code, instruction, *operands)

    def __add__(self, other: IntLike) -> Int:
        return self if _is(other, 0) else self._apply("add.s32", self, other)

    def __sub__(self, other: IntLike) -> Int:
        return self if _is(other, 0) else self._apply("sub.s32", self, other)

    def __rsub__(self, other: int) -> Int:
        return self._apply("sub.s32", other, self)

    def __mul__(self, other: IntLike) -> Int:
        return self if _is(other, 1) else self._apply("mul.lo.s32", self, other)

    def __floordiv__(self, other: IntLike) -> Int:
        """ptxas makes any `div`, even by a constant, some 25 dependent instructions. A reciprocal takes three."""
        if isinstance(other, Divisor):
            return self._times_reciprocal(other.multiplier, other.shift)
        if not isinstance(other, int):
            return self._apply("div.u32", self, other)
        require(other > 0, f"a divisor is positive, not {other}")
        if other.bit_count() == 1:
            return self if other == 1 else self._apply("shr.u32", self, other.bit_length() - 1)
        return self._times_reciprocal(*sizes.reciprocal(other))

    def _times_reciprocal(self, multiplier: IntLike, shift: IntLike) -> Int:
        return self._apply("shr.u32", self._apply("mul.hi.u32", self, multiplier) + self, shift)

    def __mod__(self, other: IntLike) -> Int:
        if isinstance(other, int) and other.bit_count() == 1:
            return self & (other - 1)
        return divmod(self, other)[1]

    def __divmod__(self, other: IntLike) -> tuple[Int, Int]:
        quotient = self // other
        return quotient, self - quotient * other

    def __and__(self, other: IntLike) -> Int:
        return self._apply("and.b32", self, other)

    def __xor__(self, other: IntLike) -> Int:
        return self if _is(other, 0) else self._apply("xor.b32", self, other)

    def __rlshift__(self, other: int) -> Int:
        return self._apply("shl.b32", other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def minimum(self, other: IntLike) -> Int:
        return self._apply("min.s32", self, other)

    def _compare(self, relation: str, other: IntLike) -> Predicate:
        return Predicate.result(self.code, f"setp.{relation}.s32", self, other)

    def __lt__(self, other: IntLike) -> Predicate:
        return self._compare("lt", other)

    def __gt__(self, other: IntLike) -> Predicate:
        return self._compare("gt", other)

    def equals(self, other: IntLike) -> Predicate:
        return self._compare("eq", other)

    def differs(self, other: IntLike) -> Predicate:
        return self._compare("ne", other)

    def increment(self, step: IntLike) -> None:
        self.code.emit("add.s32", self, self, step)


IntLike = Int | int


class Divisor(Int):
    """A kernel argument that comes with its reciprocal, which makes dividing by it cheap."""

    multiplier: Int
    shift: Int


class Float(Register):
    type = "f32"

    def __add__(self, other: Float) -> Float:
        return Float.result(self.code, "add.rn.f32", self, other)

    def __mul__(self, other: Float) -> Float:
        return Float.result(self.code, "mul.rn.f32", self, other)

    def increment(self, other: Float) -> None:
        self.code.emit("add.rn.f32", self, self, other)

    def clear(self) -> None:
        self.code.emit("mov.f32", self, "0f00000000")


class Half(Register):
    type = "b16"


class Wide(Register):
    type = "b64"


class GlobalPointer(Wide):
    def at(self, index: Int, element_bytes: int) -> GlobalPointer:
        return GlobalPointer.result(self.code, "mad.wide.u32", index, element_bytes, self)


class SharedPointer:
    """An address in this block's shared memory: a register, a constant, and what their sum is a multiple of."""

    def __init__(self, base: Int, offset_bytes: int, base_alignment: int) -> None:
        self.base, self.offset_bytes, self._base_alignment = base, offset_bytes, base_alignment

    @property
    def alignment(self) -> int:
        return math.gcd(self._base_alignment, self.offset_bytes)

    def at(self, index: IntLike, stride_bytes: int = 1) -> SharedPointer:
        if isinstance(index, int):
            return SharedPointer(self.base, self.offset_bytes + index * stride_bytes, self._base_alignment)
        base = Int.result(self.base.code, "mad.lo.s32", index, stride_bytes, self.base)
        return SharedPointer(base, self.offset_bytes, math.gcd(self._base_alignment, stride_bytes))

    def __str__(self) -> str:
        return f"[{self.base}+{self.offset_bytes}]" if self.offset_bytes else f"[{self.base}]"


class PeerPointer:
    """An address in the shared memory of a block of this cluster."""

    def __init__(self, pointer: SharedPointer) -> None:
        self._pointer = pointer

    @property
    def alignment(self) -> int:
        return self._pointer.alignment

    def at(self, index: IntLike, stride_bytes: int = 1) -> PeerPointer:
        return PeerPointer(self._pointer.at(index, stride_bytes))

    def __str__(self) -> str:
        return str(self._pointer)


def require_shared(pointer: object, alignment: int, what: str, kind: type = SharedPointer) -> None:
    where = "this block's" if kind is SharedPointer else "a peer's"
    require(isinstance(pointer, kind), f"{what} must be in {where} shared memory, not a {type(pointer).__name__}")
    assert isinstance(pointer, SharedPointer | PeerPointer)
    require(
        pointer.alignment % alignment == 0,
        f"{what} is aligned to {pointer.alignment} bytes, and needs {alignment}: pad its buffer, and each stage of it",
    )


def _is(value: IntLike, constant: int) -> bool:
    return isinstance(value, int) and value == constant
