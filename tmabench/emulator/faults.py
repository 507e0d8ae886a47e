"""The ways in which a run can end without a result."""

from typing import Literal

FaultKind = Literal[
    "deadlock", "race", "missing-fence", "barrier-misuse", "misaligned", "out-of-bounds", "uninitialised", "assertion"
]


class KernelFault(Exception):
    """The kernel is wrong: on a GPU it would hang, crash or, at least sometimes, give a wrong result."""

    def __init__(self, kind: FaultKind, line: int, message: str) -> None:
        super().__init__(kind, line, message)
        self.kind = kind
        self.line = line  # In the PTX, from 1.
        self.message = message

    def __str__(self) -> str:
        return f"{self.kind} at PTX line {self.line}: {self.message}"


class Unsupported(Exception):
    """The emulator can't run this, and so says nothing about whether it is right."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(line, message)
        self.line = line  # In the PTX, from 1.
        self.message = message

    def __str__(self) -> str:
        return f"PTX line {self.line}: {self.message}"


class LaunchTooLarge(Unsupported, ValueError):
    """The launch would take too long to emulate. The message gives a size that would do."""

    def __str__(self) -> str:
        return self.message
