"""How a job tells its caller what is going on."""

from tmabench.devices import Identity, Trial
from tmabench.kernels import Case


class Progress:
    """This one is silent; the command line's prints. With several devices, calls come from several threads."""

    def note(self, text: str) -> None:
        """Something that the user should know."""

    def opened(self, name: str, identity: Identity) -> None:
        """A device is ready."""

    def begin(self, case: Case, stage: str, trials: int) -> None:
        """Up to this many trials of the case follow."""

    def advance(self, trial: Trial) -> None:
        """A trial is done."""

    def end(self, case: Case) -> None:
        """The case is done."""
