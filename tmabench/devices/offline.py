"""What can be found out about a variant with no GPU: whether it builds, its SASS, and its result in the emulator."""

import dataclasses
import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tmabench.devices.trial import Resources, Status, Trial
from tmabench.hopper import Kernel, RuleError
from tmabench.kernels import Case, Variant
from tmabench.toolchain import Build, BuildError, TritonProgram, build, cached, check_sass, content_hash, disassemble


@dataclass(frozen=True)
class Built:
    """The trial so far. `build` is None once it has failed, and for a user's variant, which has `kernels`."""

    trial: Trial
    build: Build | None = None
    by_triton: bool = False  # On a GPU, Triton launches it.
    kernels: tuple[Kernel, ...] = ()

    @property
    def ok(self) -> bool:
        return self.trial.status == "ok"


@dataclass(frozen=True)
class _Verdict:
    status: Status
    reason: str = ""
    bank_conflicts: int | None = None


def build_variant(variant: Variant) -> Built:
    if not variant.case.workload.built_in:
        from tmabench.devices.user.offline import build_users

        return build_users(variant)
    try:
        program = variant.program()
        made = build(program)
    except (BuildError, RuleError) as error:
        return Built(Trial(variant, "build-failed", str(error)))
    kernel, binary = made.kernel, made.binary
    hashes = content_hash(kernel.ptx)[:16], content_hash(binary.cubin)[:16]
    resources = Resources(binary.registers, kernel.shared_bytes, kernel.threads, *hashes)
    return Built(Trial(variant, "ok", resources=resources), made, isinstance(program, TritonProgram))


def inspect_variant(variant: Variant) -> Built:
    """The build, the SASS check and the emulator's."""
    built = build_variant(variant)
    if built.build:
        try:
            check_sass(built.build.kernel.ptx, built.build.binary.cubin)
        except BuildError as error:
            return Built(dataclasses.replace(built.trial, status="build-failed", reason=str(error)))
        built = dataclasses.replace(built, trial=with_sass_hash(built.trial, [built.build.binary.cubin]))
    return _emulate(built)


def with_sass_hash(trial: Trial, cubins: Sequence[bytes]) -> Trial:
    """The instructions alone are hashed: not names, nor the lines of the source."""
    assert trial.resources
    instructions = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", "".join(map(disassemble, cubins)))
    resources = dataclasses.replace(trial.resources, sass_hash=content_hash("\n".join(instructions))[:16])
    return dataclasses.replace(trial, resources=resources)


def outlasted_emulator(trial: Trial) -> bool:
    """Whether its fault is only that the emulator gave up: a loop is endless, or the problem is too large."""
    return "at the step limit" in trial.reason


def check_in_emulator(variant: Variant) -> Trial:
    """Builds the variant and, in this process, runs that very build on its small case with every hazard check."""
    return _emulate(build_variant(variant)).trial


def _emulate(built: Built) -> Built:
    if built.ok and not built.trial.variant.case.workload.built_in:
        from tmabench.devices.user.offline import inspect_users

        return inspect_users(built)
    if not built.build:
        return built
    kernel, small = built.build.kernel, built.trial.variant.small_case()
    key = (repr(kernel), small.name, small.workload.source_hash, _checker_hash())
    entry = cached("verdict", key, lambda: json.dumps(dataclasses.asdict(_judge(kernel, small))).encode())
    verdict = _Verdict(**json.loads(entry))
    trial = dataclasses.replace(
        built.trial,
        status=verdict.status,
        reason=verdict.reason,
        bank_conflicts=verdict.bank_conflicts,
        checked="emulator",
        checked_problem=small.name,
        hazard_checked=verdict.status == "ok",
    )
    return dataclasses.replace(built, trial=trial) if trial.status == "ok" else Built(trial)


def _judge(kernel: Kernel, case: Case) -> _Verdict:
    from tmabench import emulator
    from tmabench.devices.operands import Operands

    operands = Operands(case, "integers", "cpu")
    try:
        report = emulator.run(kernel, kernel.plan.bind(operands.sets[0], emulator.capacity(kernel)))
    except emulator.KernelFault as fault:
        return _Verdict("fault", f"in the emulator, on {case.name}: {fault}")
    except emulator.Unsupported as error:
        return _Verdict("fault", f"the emulator can't run it, so it is unchecked: {error}")
    except RuleError as error:
        return _Verdict("fault", f"it can't be launched on {case.name}: {error}")
    if flaw := operands.check():
        return _Verdict("wrong", f"in the emulator, on {case.name}: {flaw}")
    return _Verdict("ok", bank_conflicts=report.bank_conflicts)


@functools.cache
def _checker_hash() -> str:
    here = Path(__file__)
    files = [here, here.with_name("operands.py"), *sorted((here.parents[1] / "emulator").rglob("*.py"))]
    return content_hash(b"".join(file.read_bytes() for file in files))
