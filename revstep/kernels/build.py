"""Compiles C kernels on first use with the system's compiler."""

import ctypes
import functools
import itertools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from revstep._backends import BackendUnavailableError
from revstep.kernels import cache

_HEADERS = Path(__file__).parent

# No -ffast-math: it reorders sums, drops NaNs, and changes the whole process's floating-point mode.
_FLAGS = ("-O2", "-std=gnu11", "-ffp-contract=off", "-fPIC", "-shared")

_CURE = "install gcc or clang, or set CC to one"


@dataclass(frozen=True)
class Library:
    functions: ctypes.CDLL
    openmp: bool


class _CompileError(Exception):
    pass


def load(source: Path | str, defines: Mapping[str, int], *options: str) -> Library:
    """Return `source`, a file or its text, built with `defines` and `options`.

    Raises BackendUnavailableError if it cannot be.
    """
    flags = tuple(f"-D{name}={int(value)}" for name, value in defines.items())
    outcome = _load(source, flags + options, os.environ.get("CC", ""))
    if isinstance(outcome, str):
        raise BackendUnavailableError(outcome)
    return outcome


@functools.cache
def _load(source: Path | str, defines: tuple[str, ...], cc: str) -> Library | str:
    """The library, or why there is none: a failure is remembered too, as it is slow to repeat."""
    compiler = _find_compiler(cc)
    if compiler is None:
        return f"no C compiler was found{f' (CC is {cc!r})' if cc else ''}; {_CURE}"
    text = source if isinstance(source, str) else source.read_text("utf-8")
    sources = [text, *(file.read_bytes() for file in sorted(_HEADERS.glob("*.h")))]
    identity = (sources, compiler, os.stat(compiler[0]).st_mtime_ns, _cpu())
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    for openmp, tuning in itertools.product((["-fopenmp"], []), ([native], [])):
        flags = [*_FLAGS, *openmp, *tuning, *defines]
        key = cache.digest(repr((identity, flags)).encode())
        command = [*compiler, *flags, f"-I{_HEADERS}"]
        try:
            return Library(
                cache.load(key, functools.partial(_compile, command, text)), bool(openmp)
            )
        except (_CompileError, OSError) as error:
            failure = error
    return f"{compiler[0]} could not build the C kernels ({failure}); {_CURE}"


def _find_compiler(cc: str) -> list[str] | None:
    try:
        candidates = [shlex.split(cc)] if cc.strip() else [["cc"], ["gcc"], ["clang"]]
    except ValueError:
        return None
    for name, *arguments in candidates:
        if os.name == "posix" and (path := shutil.which(name)):
            return [path, *arguments]
    return None


def _compile(command: list[str], text: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="revstep-") as folder:
        source, output = Path(folder, "kernels.c"), Path(folder, "kernels.so")
        source.write_text(text, "utf-8")
        done = subprocess.run(
            [*command, str(source), "-lm", "-o", str(output)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            raise _CompileError(done.stderr.strip()[-400:] or f"exit status {done.returncode}")
        return output.read_bytes()


@functools.cache
def _cpu() -> list[str]:
    """What -march=native depends on, so that unlike machines can share a home directory."""
    keys = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU part", "cpu\t", "isa")
    try:
        with open("/proc/cpuinfo") as info:
            first_core = itertools.takewhile(str.strip, info)
            described = [line for line in first_core if line.startswith(keys)]
    except OSError:
        described = []
    return [platform.machine(), *(described or [platform.node()])]
