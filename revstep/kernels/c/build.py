"""Compiles C kernels on first use with the system's compiler."""

import ctypes
import functools
import itertools
import os
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from revstep.core import cache
from revstep.core.errors import BackendUnavailableError, warn_once
from revstep.kernels.c import disk_cache, toolchain
from revstep.kernels.c.toolchain import BuildError, CrashError, ResourceError, Toolchain

_HEADERS = Path(__file__).parents[1] / "include"

# Builds and loads only if the compiler takes the flags, and the OpenMP runtime is there.
_PROBE = """#include "threads.h"
void probe(int team, Work work) { on_threads(team, work, 0); }
"""


class Library(NamedTuple):
    """A loaded shared library. It is never unloaded, so its functions' addresses stay good."""

    functions: ctypes.CDLL
    openmp: bool


def load(source: Path | str, defines: Mapping[str, int], *options: str) -> Library:
    """Return `source`, a file or its text, built with `defines` and `options`.

    It may include the headers in kernels/include. Raises BackendUnavailableError if it cannot be
    built.
    """
    try:
        outcome = _load(source, tuple(defines.items()), options, os.environ.get("CC", ""))
    except ResourceError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        raise BackendUnavailableError(outcome)
    return outcome


@cache.memoized(1024)
def _load(
    source: Path | str, defines: tuple[tuple[str, int], ...], options: tuple[str, ...], cc: str
) -> Library | str:
    """The library, or why there is none: a failure is remembered too, as it is slow to repeat.

    A ResourceError is raised instead, so that the next call tries again.
    """
    text = source if isinstance(source, str) else source.read_text("utf-8")
    macros = tuple(f"-D{name}={int(value)}" for name, value in defines)
    try:
        tools = _working_toolchain(cc)
        try:
            functions = _build(tools, text, macros, options)
        except CrashError as crash:
            functions = _build(tools, text, macros, (*options, "-O1"))
            warn_once(f"a kernel was built with -O1 and may be slow, because at -O2 {crash}")
    except ResourceError:
        raise
    except BuildError as error:
        return str(error)
    return Library(functions, tools.openmp)


@cache.memoized(8)
def _working_toolchain(cc: str) -> Toolchain:
    """The best flags that the compiler takes.

    They are chosen once, on a trivial source, so that a kernel's own failure never passes for a
    lack of OpenMP or of vector instructions.
    """
    for tools in toolchain.candidates(toolchain.find_compiler(cc)):
        try:
            _build(tools, _PROBE, (), ())
        except (CrashError, ResourceError):
            raise
        except BuildError as error:
            failure = error
        else:
            return tools
    raise failure


def _build(
    tools: Toolchain, text: str, macros: tuple[str, ...], options: tuple[str, ...]
) -> ctypes.CDLL:
    """Load the library from the disk cache, compiling it if it is not there."""
    headers = [file.read_bytes() for file in sorted(_HEADERS.glob("*.h"))]
    key = disk_cache.key_of(text, headers, tools, macros, options, _machine(tools))
    try:
        return disk_cache.load(key, functools.partial(_compile, tools, text, macros, options))
    except OSError as error:
        if error.errno is not None:
            raise toolchain.no_space(error.strerror or str(error)) from None
        # The dynamic loader's errors have no number, and start with the file's name.
        detail = str(error).rpartition(".so: ")[2]
        if "failed to map" in detail or "annot allocate" in detail:
            raise ResourceError(
                f"a C kernel could not be loaded ({detail}); raise ulimit -v, or set "
                "REVSTEP_CACHE_DIR to a directory that is not mounted noexec"
            ) from None
        raise BuildError(
            f"what {tools.compiler[0]} built cannot be loaded ({detail}); {toolchain.INSTALL}"
        ) from None


def _compile(
    tools: Toolchain, text: str, macros: tuple[str, ...], options: tuple[str, ...]
) -> bytes:
    """The bytes of the shared library."""
    compiler = [*tools.compiler, *tools.flags, *options]
    source = f"{toolchain.SCRATCH}/kernels.c"
    command = [*compiler, *macros, f"-I{_HEADERS}", source, *tools.link_flags]
    return toolchain.run(command, {"kernels.c": text})


def _machine(tools: Toolchain) -> tuple[int, list[str]]:
    """What a build depends on besides its command and its sources."""
    return os.stat(tools.compiler[0]).st_mtime_ns, _cpu()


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
