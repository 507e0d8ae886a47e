"""What a user's function must give, from its reference, and the check of a call against that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tmabench.devices.operands import first_false
from tmabench.devices.user.buffers import InputSets
from tmabench.kernels.custom.definition import Definition, Inputs
from tmabench.kernels.custom.sketch import is_narrow, widened

# Some roundings in that type: far less than a lost tile or a lost step of a sum.
_RESULT_TOLERANCES = {torch.float64: 2**-30, torch.float32: 2**-13, torch.float16: 2**-8, torch.bfloat16: 2**-6}
_FP8_RESULT_TOLERANCE = 2**-2
_FP8_INPUT_TOLERANCE = 2**-5  # The tensor cores sum fp8 products in a short accumulator.
_TF32_TOLERANCE = 2**-7
_SAMPLE = 1 << 16


@dataclass(frozen=True)
class _Target:
    """One tensor to compare."""

    name: str
    values: tuple[Tensor, ...]  # An element may match either: the reference on widened inputs, or on those given.
    scale: Tensor  # The size of an element's neighbours, which bounds its rounding where it is near zero itself.


class Expected:
    """Raises what the reference does, if it runs neither on the inputs nor on them widened to fp32."""

    def __init__(self, definition: Definition, inputs: Inputs, sets: InputSets) -> None:
        self._definition, self._sets = definition, sets
        self._input_tolerance = max((_input_tolerance(tensor) for tensor in inputs.tensors), default=0.0)
        first = sets.sets[0]
        runs: list[tuple[list[Tensor], list[Tensor]]] = []
        errors = []
        self.written: set[int] = set()  # The storages that the reference changes.
        for given in [widened(inputs)] * any(map(is_narrow, inputs.tensors)) + [first]:
            try:
                before = [tensor.detach().clone() for tensor in given.tensors]
                results = [_comparable(tensor).clone() for tensor in given.pass_to(definition.reference)]
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                errors.append(error)
                continue
            same = [_equal(_comparable(a), _comparable(b)).all() for a, b in zip(before, given.tensors, strict=True)]
            self.written |= {place for place, flag in zip(sets.storage_of, same, strict=True) if not flag}
            runs.append((results, [tensor.detach().clone() for tensor in given.tensors] if self.written else []))
        sets.restore()
        if not runs:
            raise errors[-1]
        count = len(runs[0][0])
        self._results = [
            _target(f"result {index}" if count > 1 else "result", [results[index] for results, _ in runs])
            for index in range(count)
        ]
        self._inputs = {
            index: _target(f"input {index}", [_comparable(after[index]) for _, after in runs if after])
            for index, place in enumerate(sets.storage_of)
            if place in self.written
        }
        if not (self._results or self._inputs):
            raise ValueError("the reference returns no tensor and changes no input, so there is nothing to compare")

    def flaws(self, results: Sequence[Sequence[Tensor]], writable: set[int], tf32: bool) -> list[str]:
        """`results` has what the function returned for each of the first sets. It may write the `writable` storages."""
        if (count := len(results[0])) != len(self._results):
            return [f"it returns {count} tensors, and its reference {len(self._results)}"]
        pairs = [(target, [each[index] for each in results]) for index, target in enumerate(self._results)]
        used = self._sets.sets[: len(results)]
        pairs += [(target, [inputs.tensors[index] for inputs in used]) for index, target in self._inputs.items()]
        flaws = [flaw for target, found in pairs if (flaw := self._compare(target, found, tf32))]
        changed = self._sets.changed()
        flaws += [f"it wrote outside its input {place}" for place in self._sets.overrun(changed)]
        return flaws + [
            f"it wrote to its input {place}, which it doesn't return and its reference doesn't change"
            for place in changed - writable - self.written
            if not self._sets.overrun([place])
        ]

    def _compare(self, target: _Target, tensors: Sequence[Tensor], tf32: bool) -> str | None:
        like, best = tensors[0], target.values[0]
        if like.shape != best.shape:
            return f"its {target.name} has shape {list(like.shape)}, and the reference's {list(best.shape)}"
        found = torch.stack([_comparable(tensor) for tensor in tensors])
        rtol, atol = self._tolerance(like.dtype, tf32), self._definition.atol
        right = torch.zeros_like(found, dtype=torch.bool)
        for values in target.values:
            right |= _equal(found, values)
            if rtol or atol:
                allowed = rtol * values.abs() + (rtol * target.scale if atol is None else atol)
                right |= ((found.to(allowed.dtype) - values).abs_() <= allowed) & values.isfinite()
        if right.all():
            return None
        copy = first_false(right)[0]
        return _describe(target, found[copy], right[copy])

    def _tolerance(self, dtype: torch.dtype, tf32: bool) -> float:
        if self._definition.rtol is not None or not dtype.is_floating_point:
            return self._definition.rtol or 0.0
        return max(_RESULT_TOLERANCES.get(dtype, _FP8_RESULT_TOLERANCE), self._input_tolerance, tf32 * _TF32_TOLERANCE)


def _describe(target: _Target, found: Tensor, right: Tensor) -> str:
    best = target.values[0]
    errors = (found.float() - best.float()).abs() / (best.float().abs() + target.scale)
    errors = errors.nan_to_num(torch.inf).masked_fill(right, -1.0)
    index = first_false(errors != errors.max())
    flaw = (
        f"{right.numel() - int(right.count_nonzero())} of {right.numel()} values are wrong: "
        f"{target.name}{index} is {found[tuple(index)].item():.6g}, not {best[tuple(index)].item():.6g}"
    )
    return flaw + " (if that is only rounding, give the workload an rtol and an atol)" * bool(errors.max() < 0.1)


def _input_tolerance(tensor: Tensor) -> float:
    """A kernel may well round what it works on to the type of its inputs."""
    return _RESULT_TOLERANCES.get(tensor.dtype, _FP8_INPUT_TOLERANCE) if tensor.is_floating_point() else 0.0


def _target(name: str, values: Sequence[Tensor]) -> _Target:
    """The scale is each row's root mean square, kept near what is typical, so that a few huge values excuse nothing."""
    sizes = torch.atleast_1d(values[0]).float().abs().nan_to_num_(0.0, 0.0)
    sample = sizes.reshape(-1)[:: (sizes.numel() // _SAMPLE) | 1]
    typical = sample[sample > 0].quantile(0.25).item() if sample.any() else 0.0
    rows = torch.linalg.vector_norm(sizes, dim=-1, keepdim=True) / math.sqrt(max(sizes.shape[-1], 1))
    scale = rows.clamp_(typical, min(100 * typical, torch.finfo(torch.float32).max))
    return _Target(name, tuple(values), scale if values[0].ndim else scale[0])


def _comparable(tensor: Tensor) -> Tensor:
    return tensor.detach().float() if is_narrow(tensor) else tensor.detach()


def _equal(found: Tensor, values: Tensor) -> Tensor:
    return (found == values) | (found.isnan() & values.isnan())
