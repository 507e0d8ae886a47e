"""Guard bands around a user's inputs and around whatever their function allocates, so that a stray write shows."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tmabench.devices.operands import GUARD_BYTES, INPUT_POISON, OUTPUT_POISON
from tmabench.hopper.limits import round_up
from tmabench.kernels.custom.definition import Inputs

_UNSET = {torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided}
_FILLED = {torch.zeros, torch.zeros_like, Tensor.new_zeros, torch.full, torch.full_like, Tensor.new_full}


def address_of(tensor: Tensor) -> int:
    """Of its storage, which its views share."""
    return tensor.untyped_storage().data_ptr()


def bytes_of(tensor: Tensor) -> Tensor:
    """All of its storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class _Copies:
    """`count` places for one storage, each between guard bands, and poisoned."""

    def __init__(self, like: Tensor, count: int, poison: int) -> None:
        self._size, self._poison = like.untyped_storage().nbytes(), poison
        slot_bytes = round_up(self._size, GUARD_BYTES) + 2 * GUARD_BYTES
        self.bytes = torch.empty((count, slot_bytes), dtype=torch.uint8, device=like.device).fill_(poison)
        self.inside = self.bytes[:, GUARD_BYTES : GUARD_BYTES + self._size]

    def view(self, like: Tensor, index: int) -> Tensor:
        """With the same strides and offset, in a storage of the same size."""
        start = index * self.bytes.shape[1] + GUARD_BYTES
        storage = self.bytes.untyped_storage()[start : start + self._size]
        view = torch.empty(0, dtype=like.dtype, device=like.device)
        return view.set_(storage, like.storage_offset(), like.shape, like.stride()).requires_grad_(like.requires_grad)

    def guarded(self) -> Tensor:
        before, after = self.bytes[:, :GUARD_BYTES], self.bytes[:, GUARD_BYTES + self._size :]
        return (before == self._poison).all() & (after == self._poison).all()


class InputSets:
    """`count` copies of the inputs. Tensors that share a storage go by the place of the first among them."""

    def __init__(self, inputs: Inputs, count: int) -> None:
        tensors = inputs.tensors
        addresses = list(map(address_of, tensors))
        self.storage_of = [addresses.index(address) for address in addresses]  # For each tensor.
        self._copies = {place: _Copies(tensors[place], count, INPUT_POISON) for place in self.storage_of}
        for place, copies in self._copies.items():
            copies.inside.copy_(bytes_of(tensors[place]))
        self._pristine = {place: copies.bytes[0].clone() for place, copies in self._copies.items()}

        def copy(index: int) -> Inputs:
            return inputs.map(lambda tensor: self._copies[addresses.index(address_of(tensor))].view(tensor, index))

        self.sets = [copy(index) for index in range(count)]

    def sharing(self, tensors: Collection[Tensor]) -> set[int]:
        """The storages of the first set that any of these lies in."""
        addresses = set(map(address_of, tensors))
        pairs = zip(self.storage_of, self.sets[0].tensors, strict=True)
        return {place for place, tensor in pairs if address_of(tensor) in addresses}

    def changed(self) -> set[int]:
        same = [
            (copies.bytes.view(torch.int64) == self._pristine[place].view(torch.int64)).all()
            for place, copies in self._copies.items()
        ]
        return {place for place, flag in zip(self._copies, torch.stack(same).tolist(), strict=True) if not flag}

    def overrun(self, places: Collection[int]) -> list[int]:
        return [place for place in places if not self._copies[place].guarded()]

    def restore(self, places: Collection[int] | None = None) -> None:
        for place in self._copies if places is None else places:
            self._copies[place].bytes.copy_(self._pristine[place])


class GuardedAllocations(TorchFunctionMode):
    """Within it, a new tensor lies between guard bands, and starts as poison unless it was given a value."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self._tensors = tensors  # Each new one joins these.
        self._copies: list[tuple[str, _Copies]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **(kwargs or {}))
        if (func not in _UNSET and func not in _FILLED) or not made.numel() or (kwargs or {}).get("out") is not None:
            return made
        copies = _Copies(made, 1, OUTPUT_POISON)
        guarded = copies.view(made, 0)
        if func in _FILLED:
            guarded.detach().copy_(made)
        self._copies.append((f"{str(made.dtype).removeprefix('torch.')} tensor of shape {list(made.shape)}", copies))
        self._tensors.append(guarded)
        return guarded

    def flaws(self) -> list[str]:
        return [f"it wrote outside the {name} that it made" for name, copies in self._copies if not copies.guarded()]
