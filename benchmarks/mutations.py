"""Drops or alters one wait, fence, arrival, count or parity at a time, and asks the emulator about each mutant.

    python benchmarks/mutations.py [--sample N] [--seed S] [--schedules N] [--verbose]

It exits 1 if a mutant passes and no rule here explains why, or if a verdict depends on the schedule.
"""

import argparse
import random
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tmabench import emulator
from tmabench.devices.operands import Operands
from tmabench.hopper import Kernel
from tmabench.kernels import Case, Space, Variant, make_case

_GEMM = "gemm m=4096 n=4096 k=4096"
_SMALL_TILE = "block_m=128 block_n=32 block_k=32 swizzle=64 stages=2"
SUBJECTS = (
    (_GEMM, f"{_SMALL_TILE} cluster=1x1 schedule=cooperative epilogue=direct"),
    (_GEMM, f"{_SMALL_TILE} cluster=2x1 schedule=cooperative epilogue=deferred"),
    (_GEMM, f"{_SMALL_TILE} cluster=1x1 schedule=pingpong early_start=4"),
    (_GEMM, f"{_SMALL_TILE} cluster=1x1 schedule=cooperative a_from=registers"),
    (_GEMM, f"{_SMALL_TILE} cluster=1x1 schedule=cooperative split_k=2"),
    ("conv input=32x56x56x64 filter=128x3x3 pad=1", _SMALL_TILE),
    ("copy shape=4096x4096", "backend=ptx stages=3"),
    ("stream shape=4096x4096", "stages=2"),
    ("transpose shape=4096x4096", "stages=2"),
    (_GEMM, "backend=triton block_m=128 block_n=32 block_k=32 consumers=2 stages=3"),
    (f"{_GEMM} dtype=fp8 bias=true", "backend=triton block_m=64 block_n=32 block_k=64 consumers=1 stages=2"),
    ("copy shape=4096x4096", "backend=triton"),
)

_STATEMENT = re.compile(r"(?m)^[ \t]*(?:@!?[\w%$]+\s+)?(?P<text>[a-z][\w.:]*[^;\n]*);")
_DROPPED = re.compile(
    r"bar\.|barrier\.|fence\.|griddepcontrol\.wait|mbarrier\.arrive|wgmma\.(fence|commit|wait)|cp\.async\S*(commit|wait)_"
)


@dataclass(frozen=True)
class Verdict:
    failure: str = ""  # A fault's kind, or "wrong".
    warnings: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Subject:
    name: str
    kernel: Kernel
    case: Case
    operands: Operands

    def judge(self, kernel: Kernel, schedule: int = 0) -> Verdict:
        self.operands.poison()
        launch = kernel.plan.bind(self.operands.sets[0], emulator.capacity(kernel))
        try:
            report = emulator.run(kernel, launch, schedule=schedule)
        except emulator.KernelFault as fault:
            return Verdict(fault.kind)
        topics = frozenset(warning.split(": ")[0] for warning in report.warnings)
        return Verdict("wrong" if self.operands.check() else "", topics)


@dataclass(frozen=True)
class Mutant:
    subject: Subject
    start: int
    old: str
    new: str

    def kernel(self, text: str | None = None) -> Kernel:
        ptx, end = self.subject.kernel.ptx, self.start + len(self.old)
        return replace(self.subject.kernel, ptx=ptx[: self.start] + (text or self.new) + ptx[end:])

    def __str__(self) -> str:
        line = self.subject.kernel.ptx.count("\n", 0, self.start) + 1
        change = "dropped" if self.new == _NOTHING else f"-> {self.new}"
        return " ".join(f"{self.subject.name}, line {line}: {self.old} {change}".split())


_NOTHING = "nanosleep.u32 0"  # It keeps the statement's guard valid.


def subject(case_text: str, knobs: str) -> Subject:
    name, *keys = case_text.split()
    case = make_case(name, dict(key.split("=") for key in keys))
    space = Space(case, {knob: [value] for knob, value in (each.split("=") for each in knobs.split())})
    variant = Variant(case, space.default)
    program, small = variant.program(), variant.small_case()
    kernel = program if isinstance(program, Kernel) else program.kernel()
    return Subject(f"{name} {knobs}", kernel, small, Operands(small, "integers", "cpu"))


def changes(text: str) -> Iterator[str]:
    """What a statement may become."""
    head, _, last = text.rpartition("," if "," in text else " " if " " in text else "\t")
    head, last = text[: len(head) + 1], last.strip()
    if _DROPPED.match(text):
        yield _NOTHING
    if text.startswith("mbarrier.try_wait"):
        yield f"mov.pred {text.split()[1]} 1"
        yield f"{{ .reg .b32 flipped; xor.b32 flipped, {last}, 1; {head} flipped; }} {_NOTHING}"
    elif last.isdigit():
        if "wait_group" in text:
            steps = [1]
        elif text.startswith("mbarrier.init"):
            steps = [1, -1]
        elif "expect_tx" in text:
            steps = [16, -(int(last) // 2)]
        else:
            steps = [32, -32] if text.startswith("bar.") and "," in text else []
        yield from (f"{head} {int(last) + step}" for step in steps if int(last) + step > 0)


def mutants(subject: Subject) -> Iterator[Mutant]:
    for match in _STATEMENT.finditer(subject.kernel.ptx):
        yield from (Mutant(subject, match.start("text"), match["text"], new) for new in changes(match["text"]))


def excuse(mutant: Mutant) -> str | None:
    if mutant.subject.judge(mutant.kernel("trap")).failure == "":
        return "never runs"
    return None


def classify(mutant: Mutant, sound: Verdict, schedules: int) -> tuple[str, str]:
    verdicts = [mutant.subject.judge(mutant.kernel(), schedule) for schedule in range(schedules)]
    if len({bool(verdict.failure) for verdict in verdicts}) > 1:
        return "FAILED", "the verdict depends on the schedule"
    if verdicts[0].failure:
        return "caught", verdicts[0].failure
    if added := verdicts[0].warnings - sound.warnings:
        return "warned", min(added)
    reason = excuse(mutant)
    return ("harmless", reason) if reason else ("FAILED", "it passes, and no rule says why")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sample", type=int, help="judge only this many mutants")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--schedules", type=int, default=3, help="warp schedules to judge each under")
    parser.add_argument("--verbose", action="store_true", help="list every mutant that is not caught")
    options = parser.parse_args(arguments)

    subjects = [subject(*each) for each in SUBJECTS]
    sound = {each.name: each.judge(each.kernel) for each in subjects}
    if unsound := {name: verdict.failure for name, verdict in sound.items() if verdict.failure}:
        sys.exit(f"these fail before any mutation: {unsound}")
    chosen = [mutant for each in subjects for mutant in mutants(each)]
    if options.sample:
        chosen = random.Random(options.seed).sample(chosen, min(options.sample, len(chosen)))
    counts: Counter[tuple[str, str]] = Counter()
    for mutant in chosen:
        outcome, reason = classify(mutant, sound[mutant.subject.name], options.schedules)
        counts[outcome, reason] += 1
        if outcome == "FAILED" or (options.verbose and outcome != "caught"):
            print(f"{outcome}: {mutant}: {reason}", flush=True)
    of_triton = sum("triton" in mutant.subject.name for mutant in chosen)
    print(f"{len(chosen)} mutants, {of_triton} of them of Triton's PTX, each under {options.schedules} schedules")
    for (outcome, reason), count in sorted(counts.items()):
        print(f"{count:5}  {outcome:9}{reason}")
    return int(any(outcome == "FAILED" for outcome, _ in counts))


if __name__ == "__main__":
    sys.exit(main())
