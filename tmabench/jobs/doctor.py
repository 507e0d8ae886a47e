"""What this machine has of what tmabench needs."""

import importlib.metadata
import platform
import tempfile
from dataclasses import dataclass

from tmabench import __version__
from tmabench.devices import probe_gpu
from tmabench.jobs.qualified import indexed, qualified_gpus
from tmabench.toolchain import ToolchainError, cache_folder, versions
from tmabench.toolchain.tools import tool_path

_PACKAGES = ("torch", "triton", "cuda-bindings", "nvidia-ml-py", "optuna", "pandas", "pyarrow")


@dataclass(frozen=True)
class Finding:
    name: str
    text: str
    broken: bool = False  # It stops `tune`. Having no GPU doesn't.


def examine() -> list[Finding]:
    own = [Finding("tmabench", __version__), Finding("python", f"{platform.python_version()}, {platform.system()}")]
    return [*own, *map(_package, _PACKAGES), *_tools(), _cache(), *_gpu(), _qualified()]


def _package(name: str) -> Finding:
    try:
        return Finding(name, importlib.metadata.version(name))
    except importlib.metadata.PackageNotFoundError:
        return Finding(name, f"missing: pip install {name}", broken=True)


def _tools() -> list[Finding]:
    try:
        return [
            Finding("ptxas", f"{versions().ptxas}, {tool_path('ptxas')}"),
            Finding("nvdisasm", tool_path("nvdisasm")),
        ]
    except ToolchainError as error:
        return [Finding("ptxas", str(error), broken=True)]


def _cache() -> Finding:
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return Finding("cache", f"{folder} can't be written ({error.strerror}): set TMABENCH_CACHE", broken=True)
    return Finding("cache", str(folder))


def _qualified() -> Finding:
    return Finding(
        "qualified on", f"{qualified_gpus(indexed())}. To test this release on your GPU, run tmabench selftest"
    )


def _gpu() -> list[Finding]:
    probe = probe_gpu()
    if not probe.gpu:
        consequence = "" if probe.broken else "; tune builds and checks kernels here, but only estimates their times"
        return [Finding("gpu", f"none: {probe.reason}{consequence}", probe.broken)]
    import torch

    chip = probe.gpu.chip
    cuda = torch.version.cuda
    return [
        Finding("gpu", f"{chip.name}, {chip.sms} SMs, {chip.l2_bytes >> 20} MiB of L2"),
        Finding("driver", str(probe.driver)),
        Finding("torch cuda", cuda or "none: this Torch is a CPU build, and measuring needs a CUDA one", not cuda),
    ]
