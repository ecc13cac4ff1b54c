"""What a bug report needs to say about the machine."""

import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import torch

from revstep.check.target import Target
from revstep.kernels.c import toolchain

# The prefixes of those features of a CPU that kernels depend on.
_FEATURES = ("sse4", "avx", "fma", "bmi2", "asimd", "sve")

# The environment variables that change how kernels are built or run.
_VARIABLES = ("CC", "OMP_NUM_THREADS", "TRITON_INTERPRET", "PYTORCH_CUDA_ALLOC_CONF")


def host() -> dict[str, str]:
    """The versions, the CPU, the C compiler and the settings, each after its label."""
    libc = " ".join(platform.libc_ver()).strip()
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    cpu = _cpuinfo()
    features = cpu.get("flags", cpu.get("Features", "")).split()
    variables = [name for name in _VARIABLES if name in os.environ]
    lines = {
        "revstep": _version("revstep"),
        "python": f"{platform.python_version()} ({platform.python_implementation()})",
        "torch": torch.__version__,
        "triton": _version("triton"),
        "numpy": _version("numpy"),
        "system": f"{system}, {libc}" if libc else system,
        "cpu": f"{cpu.get('model name', platform.machine())}, {torch.get_num_threads()} threads",
        "cpu flags": " ".join(name for name in features if name.startswith(_FEATURES)),
        "compiler": _compiler(),
        "variables": " ".join(f"{name}={os.environ[name]}" for name in variables),
    }
    return {label: text for label, text in lines.items() if text}


def device(target: Target) -> str:
    """A description of the target's device. It raises if that cannot be used."""
    probe = torch.zeros(1, device=target.device)
    probe.item()
    if not probe.is_cuda:
        return str(probe.device)
    card = torch.cuda.get_device_properties(probe.device)
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return (
        f"{probe.device}, {card.name}, capability {card.major}.{card.minor}, "
        f"{card.total_memory / 2**30:.0f} GiB, {runtime}"
    )


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _cpuinfo() -> dict[str, str]:
    try:
        first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return {}
    pairs = (line.partition(":") for line in first_core.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def _compiler() -> str:
    try:
        command = [*toolchain.find_compiler(os.environ.get("CC", "")), "--version"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30)
    except (toolchain.BuildError, OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return done.stdout.partition("\n")[0] or f"{command[0]} gives no version"
