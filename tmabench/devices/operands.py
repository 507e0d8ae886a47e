"""A case's tensors, laid out so that any wrong or stray write shows, and the check of what a kernel did to them."""

from typing import Literal

import torch
from torch import Tensor

from tmabench.hopper.limits import round_up
from tmabench.kernels import OUTPUT, Case, TensorSpec, Tolerance

Data = Literal["integers", "uniform"]

GUARD_BYTES = 4096
# The two differ, or a kernel that copied one guard band onto another would pass.
INPUT_POISON = 0xFF  # NaN in every floating-point type, so a stray read spoils the result.
OUTPUT_POISON = 0x7F  # NaN, or nearly the type's largest value.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Arena:
    """`count` copies of one tensor, each between guard bands, in one allocation."""

    def __init__(self, spec: TensorSpec, count: int, poison: int, device: str) -> None:
        self.spec = spec
        size = spec.dtype.size_bytes
        slot_bytes = round_up(spec.span * size, GUARD_BYTES) + 2 * GUARD_BYTES
        self.bytes = torch.full((count, slot_bytes), poison, dtype=torch.uint8, device=device)
        self.words = self.bytes.view(torch.int64)
        layout = (count, *spec.shape), (slot_bytes // size, *spec.strides), GUARD_BYTES // size
        self.values = self.bytes.view(spec.dtype.torch).as_strided(*layout)
        self.bits = self.bytes.view(_INTEGERS[size]).as_strided(*layout)


class Operands:
    """`count` sets of a case's tensors. Each has its own memory, and all hold the same seeded inputs.

    On integers from -2 to 2 every sum is exact, so the result must be too. Uniform values fill the mantissas, and are
    compared within the workload's tolerance.
    """

    def __init__(self, case: Case, data: Data, device: str, count: int = 1) -> None:
        self._data, self._result = data, case.workload.result
        generator = torch.Generator(device).manual_seed(0)
        arenas = {
            spec.name: _Arena(spec, count, OUTPUT_POISON if spec.name == OUTPUT else INPUT_POISON, device)
            for spec in case.tensors
        }
        self.sets = [{name: arena.values[index] for name, arena in arenas.items()} for index in range(count)]
        self._output = arenas.pop(OUTPUT)
        self._inputs = arenas
        for place, arena in enumerate(arenas.values()):
            values = _draw(arena.values[0], data, generator)
            if arena.spec.nonzero:  # Never 1, and unlike its neighbour: a factor dropped or used twice must show.
                values = (-1) ** place * (torch.full_like(values, 2) if data == "integers" else 0.75 + values / 8)
            arena.values.copy_(values)
        self._pristine = {name: arena.words[0].clone() for name, arena in arenas.items()}

        reference = case.workload.reference(case.problem, {name: self.sets[0][name] for name in arenas})
        tolerance = case.workload.tolerance(case.problem) if data == "uniform" else Tolerance()
        self._allowed: Tensor | None = None
        if tolerance == Tolerance():
            self._expected = _comparable(reference.to(self._output.values.dtype))
        else:
            self._expected = reference.to(torch.float32, copy=True)
            self._allowed = self._expected.abs().mul_(tolerance.relative).add_(tolerance.absolute)

    def poison(self) -> None:
        self._output.bytes.fill_(OUTPUT_POISON)

    def check(self) -> str | None:
        """What is wrong, if anything, after a launch on every set. It leaves them all as new, the outputs poisoned."""
        found = _comparable(self._result(self._output.values))
        right = self._is_right(found)
        # With the output itself poisoned again, any other byte that differs is in a guard band or a gap.
        self._output.bits.fill_(_repeated(OUTPUT_POISON, self._output.bits.element_size()))
        flags = [right.all(), (self._output.words == _repeated(OUTPUT_POISON, 8)).all()]
        flags += [(arena.words == self._pristine[name]).all() for name, arena in self._inputs.items()]
        all_right, guarded, *unchanged = torch.stack(flags).tolist()  # The one wait for the GPU.

        flaws = [] if all_right else [self._describe_wrong(found, right)]
        if not guarded:
            flaws.append(self._describe_stray())
            self.poison()
        for (name, arena), same in zip(self._inputs.items(), unchanged, strict=True):
            if not same:
                flaws.append(f"it wrote to its input {name}")
                arena.words.copy_(self._pristine[name])
        return "; ".join(flaws) or None

    def _is_right(self, found: Tensor) -> Tensor:
        if self._allowed is None:
            return found == self._expected
        return (found - self._expected).abs_() <= self._allowed  # False for NaN.

    def _describe_wrong(self, found: Tensor, right: Tensor) -> str:
        copy, *index = first_false(right)
        wrong = right[copy].numel() - int(right[copy].count_nonzero())
        return (
            f"{wrong} of {right[copy].numel()} outputs are wrong on {self._data} data: {OUTPUT}{index} is "
            f"{found[copy][tuple(index)].item():.6g}, not {self._expected[tuple(index)].item():.6g}"
        )

    def _describe_stray(self) -> str:
        _, offset = first_false(self._output.bytes == OUTPUT_POISON)
        return f"it wrote outside {OUTPUT}, first at byte {offset - GUARD_BYTES} from its start"


def _draw(like: Tensor, data: Data, generator: torch.Generator) -> Tensor:
    if data == "integers":
        values = torch.empty(like.shape, dtype=torch.int8, device=like.device).random_(-2, 3, generator=generator)
    elif like.is_floating_point():
        values = torch.empty(like.shape, dtype=torch.float32, device=like.device).uniform_(-1, 1, generator=generator)
    else:
        limits = torch.iinfo(like.dtype)
        values = torch.empty(like.shape, dtype=like.dtype, device=like.device)
        values.random_(limits.min, limits.max, generator=generator)
    return values.to(like.dtype)


def _comparable(values: Tensor) -> Tensor:
    """A copy that Torch can do arithmetic on, which it can't on fp8."""
    is_fp8 = values.is_floating_point() and values.element_size() == 1
    return values.to(torch.float16) if is_fp8 else values.clone()


def _repeated(byte: int, times: int) -> int:
    return int.from_bytes(bytes([byte]) * times, signed=True)


def first_false(mask: Tensor) -> list[int]:
    position = int(mask.reshape(-1).view(torch.uint8).argmin())
    index: list[int] = []
    for size in reversed(mask.shape):
        position, coordinate = divmod(position, size)
        index.insert(0, coordinate)
    return index
