"""Compiles what launch code launches, for real GPUs, and inspects the binaries.

A worker process, where the interpreter is off, gives Triton a driver that claims to be each target
in turn and whose launcher runs nothing. So dispatch, specialisation and options are Triton's own,
on the very arguments that the launch code passes.
"""

import functools
import os
import re
import subprocess
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch

from revstep.core import backends
from tests.harness import KernelFaultError, processes

TARGETS = {
    "sm_80": ("cuda", 80, 32),
    "sm_90": ("cuda", 90, 32),
    "sm_120": ("cuda", 120, 32),
    "gfx942": ("hip", "gfx942", 64),
}


@dataclass
class Binary:
    kernel: str
    target: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    instructions: int  # in all its code
    loads: Counter  # global load instructions, by width in bits
    float32_in_float64: bool
    launches: int
    assembly: str
    cubin: bytes | None

    def path_lengths(self):
        """The fewest and the most instructions on a thread's way through an NVIDIA binary.

        A loop counts once, and a call as one instruction.
        """
        from triton import knobs

        lines = _dump(self.cubin, knobs.nvidia.nvdisasm.path, "-c")
        labels, instructions = {}, []
        for label, text in re.findall(r"^(\.L\w+):|/\*\w{4,}\*/\s+(.*);", lines, re.M):
            if label:
                labels[label] = len(instructions)
            else:
                instructions.append(text)
        to_exit = {len(instructions): (0, 0)}
        for number, text in reversed(list(enumerate(instructions))):
            branch = re.search(r"\bBRA\b\S*(.*)`\((\.L\w+)\)", text)
            is_conditional = text.startswith("@") or (branch and branch[1].strip())
            ways = []
            if "EXIT" in text:
                ways.append((0, 0))
            elif branch and labels[branch[2]] > number:
                ways.append(to_exit[labels[branch[2]]])
            if is_conditional or not ways:
                ways.append(to_exit[number + 1])
            to_exit[number] = 1 + min(way[0] for way in ways), 1 + max(way[1] for way in ways)
        return to_exit[0]


def compile_launches(scenario, *args, targets=tuple(TARGETS), lean=True):
    """Run `scenario(*args)`, a module-level function on CPU tensors, and return its binaries.

    Results inside the scenario are garbage. Raises KernelFaultError on a spill, on float32 in a
    kernel whose real arrays are all float64, or on a launch that its binary was not built for. The
    first two are allowed unless `lean`: the device library's own functions do both.
    """
    jobs = [_workers().submit(_compile, target, scenario, args) for target in targets]
    binaries = [binary for job in jobs for binary in job.result()]
    if not binaries:
        raise KernelFaultError(f"{scenario.__name__} launched no kernel")
    for binary in binaries if lean else ():
        if binary.spilled_bytes:
            raise KernelFaultError(f"{binary.kernel} spills registers on {binary.target}")
        if binary.float32_in_float64:
            raise KernelFaultError(f"{binary.kernel} is a float64 kernel with float32 inside")
    return binaries


@functools.cache
def _workers():
    count = min(len(TARGETS), os.cpu_count())
    return ProcessPoolExecutor(count, processes.CONTEXT, _leave_interpreter)


def _leave_interpreter():
    os.environ.pop("TRITON_INTERPRET", None)


class _Driver:
    """The part of a GPU driver that Triton's launch path calls."""

    def __init__(self, target):
        self.target = target
        self.utils = self

    def get_current_device(self):
        return list(TARGETS).index(self.target)  # Triton caches binaries per device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget(*TARGETS[self.target])

    def get_device_properties(self, device):
        return {"max_shared_mem": 64 * 1024}

    def load_binary(self, name, binary, *_):
        spilled = _resources(binary)["spilled_bytes"] if self.target.startswith("sm") else 0
        return object(), None, 0, spilled // 4, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        def launch(*call):
            # Triton passes the grid, the stream, two handles and three hooks before the arguments.
            _check_arguments(source, metadata.name, call[9:])
            _launched[metadata.hash] += 1

        return launch


# By a binary's hash. Both last as long as the worker, since binaries are kept between scenarios.
_loaded, _launched = {}, Counter()


def _compile(target, scenario, args):
    from triton.compiler import CompiledKernel
    from triton.runtime import driver

    load = CompiledKernel._init_handles

    def noting_load(kernel):
        _loaded[kernel.metadata.hash] = kernel
        load(kernel)

    _launched.clear()
    driver.set_active(_Driver(target))
    with (
        mock.patch.object(CompiledKernel, "_init_handles", noting_load),
        mock.patch.object(backends, "_check_device"),
    ):
        scenario(*args)
    return [_inspect(_loaded[key], target, count) for key, count in _launched.items()]


def _check_arguments(source, kernel, arguments):
    """A binary launched without dispatch must still get arguments that it was specialised for."""
    for index, ((name, kind), value) in enumerate(
        zip(source.signature.items(), arguments, strict=True)
    ):
        number = value.data_ptr() if isinstance(value, torch.Tensor) else value
        divisors = [n for key, n in source.attrs.get((index,), []) if key == "tt.divisibility"]
        if (
            (kind == "constexpr" and value != source.constants[index,])
            or (kind == "i32" and not -(2**31) <= value < 2**31)
            or any(number % divisor for divisor in divisors)
        ):
            raise KernelFaultError(f"{kernel} was specialised for another value of {name}")


def _inspect(kernel, target, launches):
    # Locations quote file and variable names, which may contain anything.
    operations = re.sub(r'"[^"]*"', "", kernel.asm["ttir"])
    reals = set(re.findall(r"!tt\.ptr<(b?f\d+)>", operations))
    read = _read_amd if "amdgcn" in kernel.asm else _read_nvidia
    return Binary(
        kernel=kernel.name,
        target=target,
        shared_bytes=kernel.metadata.shared,
        float32_in_float64=reals == {"f64"} and "f32" in operations,
        launches=launches,
        assembly=kernel.asm["amdgcn" if "amdgcn" in kernel.asm else "ptx"],
        cubin=kernel.asm.get("cubin"),
        **read(kernel.asm),
    )


@functools.cache
def _resources(binary):
    from triton import knobs

    dump = _dump(binary, knobs.nvidia.cuobjdump.path, "-res-usage", "-elf")
    usage = {key: int(n) for key, n in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", dump)}
    text_bytes = re.search(r"^\s*\w+\s+\w+\s+(\w+)\s.*PROGBITS.* \.text\.", dump, re.M)[1]
    return {
        "registers": usage["REG"],
        "spilled_bytes": usage["STACK"] + usage["LOCAL"],
        "instructions": int(text_bytes, 16) // 16,
    }


def _dump(binary, *command):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(binary)
        return subprocess.run([*command, cubin], capture_output=True, text=True, check=True).stdout


def _read_nvidia(asm):
    loads = re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", asm["ptx"])
    widths = Counter(int(lanes or 1) * int(bits) for lanes, bits in loads)
    return {**_resources(asm["cubin"]), "loads": widths}


def _read_amd(asm):
    text = asm["amdgcn"]
    usage = {key: int(n) for key, n in re.findall(r"^\s+\.(\w+):\s+(\d+)$", text, re.M)}
    loads = re.findall(r"(?:global|buffer)_load_dword(?:x(\d))?", text)
    spilled = usage["vgpr_spill_count"] + usage["sgpr_spill_count"]
    return {
        "registers": usage["vgpr_count"],
        "spilled_bytes": max(4 * spilled, usage["private_segment_fixed_size"]),
        "instructions": len(re.findall(r"^\s+(?:[sv]|global|buffer|ds)_\w+", text, re.M)),
        "loads": Counter(32 * int(words or 1) for words in loads),
    }
