"""Compiles C kernels on first use with the system's compiler.

A request has any number of sources, each of which is cached by itself. Those that the disk cache
lacks are joined into a file for each core. `start` has the compiler begin on them, and `load_all`
waits for it. What then is still missing is built in the foreground, where a failure is diagnosed.
"""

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
from revstep.kernels.c import background, disk_cache, toolchain, units
from revstep.kernels.c.toolchain import BuildError, CrashError, ResourceError, Toolchain
from revstep.kernels.c.units import Source

_HEADERS = Path(__file__).parents[1] / "include"

# Builds and loads only if the compiler takes the flags, and the OpenMP runtime is there.
_PROBE = """#include "threads.h"
void probe(int team, Work work) { on_threads(team, work, 0); }
"""


class Library(NamedTuple):
    """A loaded shared library. It is never unloaded, so its functions' addresses stay good."""

    functions: ctypes.CDLL
    openmp: bool


class Request(NamedTuple):
    """Sources to build. They may include the headers in kernels/include.

    Attributes:
        options: For the compiler, after the toolchain's own.
        threaded: Whether they use OpenMP.
    """

    sources: tuple[Source, ...]
    options: tuple[str, ...]
    threaded: bool

    @classmethod
    def of(cls, source: Path | str, defines: Mapping[str, int], *options: str) -> "Request":
        """The request for one whole source, a file or its text."""
        text = source if isinstance(source, str) else _read(source)
        macros = (f"-D{name}={int(value)}" for name, value in defines.items())
        return cls((Source((), text),), (*macros, *options), threaded=True)


# By request and $CC: the libraries, or why there are none, as a failure is slow to repeat.
_outcomes: cache.Table[tuple[Library, ...] | str] = cache.Table(1024)

# By $CC, the flags that a probe has found, after a build with the best ones failed.
_probed: cache.Table[Toolchain] = cache.Table(8)


def load(source: Path | str, defines: Mapping[str, int], *options: str) -> Library:
    """Return `source`, a file or its text, built with `defines` and `options`.

    Raises BackendUnavailableError if it cannot be built.
    """
    (library,) = load_all(Request.of(source, defines, *options))
    return library


def load_all(request: Request) -> tuple[Library, ...]:
    """For each source, a library that has it. Raises BackendUnavailableError if one has none."""
    cc = os.environ.get("CC", "")
    outcome = _outcomes.get((request, cc))
    if outcome is None:
        try:
            outcome = _outcomes.put((request, cc), _load_with_working_flags(request, cc))
        except ResourceError as error:  # the next call tries again
            outcome = str(error)
        except BuildError as error:
            outcome = _outcomes.put((request, cc), str(error))
    if isinstance(outcome, str):
        raise BackendUnavailableError(outcome)
    return outcome


def start(request: Request) -> bool:
    """Begin to build what `load_all` would have to. Returns whether there is any such thing.

    No failure shows until the request is loaded.
    """
    cc = os.environ.get("CC", "")
    if _outcomes.get((request, cc)) is not None:
        return False
    try:
        tools = _toolchain(cc)
        sources = dict(zip(_keys(tools, request), request.sources, strict=True))
        missing = {key: sources[key] for key in disk_cache.missing(sources)}
        unstarted = {key: missing[key] for key in background.not_started(missing)}
        for unit in units.divide(unstarted, background.cores()):
            background.start(unit.keys, _command(tools, request), unit.text)
    except BuildError:
        return False
    return bool(missing)


def is_cached(request: Request) -> bool:
    """Whether the disk cache has all of a request's sources."""
    try:
        return not disk_cache.missing(_keys(_toolchain(os.environ.get("CC", "")), request))
    except BuildError:
        return False


def _toolchain(cc: str) -> Toolchain:
    """The best flags that the compiler is not known to refuse."""
    return _probed.get(cc) or next(toolchain.candidates(toolchain.find_compiler(cc)))


def _load_with_working_flags(request: Request, cc: str) -> tuple[Library, ...]:
    """Flags are given up only if a trivial source fails with them too.

    So a kernel's own failure never passes for a lack of OpenMP or of vector instructions.
    """
    tools = _toolchain(cc)
    try:
        return _load_despite_crash(tools, request)
    except (CrashError, ResourceError):
        raise
    except BuildError:
        working = _probed.get(cc) or _probed.put(cc, _probe(tools.compiler))
        if working == tools:
            raise
    return _load_despite_crash(working, request)


def _probe(compiler: tuple[str, ...]) -> Toolchain:
    """The best flags that the compiler takes."""
    for tools in toolchain.candidates(compiler):
        try:
            _load(tools, Request.of(_PROBE, {}))
        except (CrashError, ResourceError):
            raise
        except BuildError as error:
            failure = error
        else:
            return tools
    raise failure


def _load_despite_crash(tools: Toolchain, request: Request) -> tuple[Library, ...]:
    try:
        return _load(tools, request)
    except CrashError as crash:
        libraries = _load(tools, request._replace(options=(*request.options, "-O1")))
        warn_once(f"a kernel was built with -O1 and may be slow, because at -O2 {crash}")
        return libraries


def _load(tools: Toolchain, request: Request) -> tuple[Library, ...]:
    """Load each source from the disk cache, after compiling those that are not there."""
    keys = _keys(tools, request)
    try:
        found = background.finish(keys)
        found |= disk_cache.find(key for key in keys if key not in found)
        sources = zip(keys, request.sources, strict=True)
        missing = {key: source for key, source in sources if key not in found}
        for unit in units.divide(missing, background.cores()):
            library = toolchain.run(_command(tools, request), unit.text)
            found |= dict.fromkeys(unit.keys, disk_cache.add(unit.keys, library))
    except OSError as error:
        raise _load_error(tools, error) from None
    openmp = request.threaded and bool(tools.openmp_flags)
    return tuple(Library(found[key], openmp) for key in keys)


def _load_error(tools: Toolchain, error: OSError) -> BuildError:
    if error.errno is not None:
        return toolchain.no_space(error.strerror or str(error))
    # The dynamic loader's errors have no number, and start with the file's name.
    detail = str(error).rpartition(".so: ")[2]
    if "failed to map" in detail or "annot allocate" in detail:
        return ResourceError(
            f"a C kernel could not be loaded ({detail}); raise ulimit -v, or set "
            "REVSTEP_CACHE_DIR to a directory that is not mounted noexec"
        )
    return BuildError(
        f"what {tools.compiler[0]} built cannot be loaded ({detail}); {toolchain.INSTALL}"
    )


def _command(tools: Toolchain, request: Request) -> list[str]:
    return [
        *tools.compiler,
        *_flags(tools, request),
        f"-I{_HEADERS}",
        toolchain.SOURCE,
        *tools.link_flags,
    ]


def _flags(tools: Toolchain, request: Request) -> list[str]:
    threading = tools.openmp_flags if request.threaded else ()
    return [*tools.flags, *threading, *request.options]


def _keys(tools: Toolchain, request: Request) -> list[str]:
    """The sources' keys in the disk cache, which stand for all that their code depends on."""
    built = os.stat(tools.compiler[0]).st_mtime_ns
    flags = (*_flags(tools, request), *tools.link_flags)
    setting = disk_cache.key_of(tools.compiler, built, flags, _headers_key(), _cpu())
    return [disk_cache.key_of(setting, source) for source in request.sources]


@cache.memoized(8)
def _read(file: Path) -> str:
    return file.read_text("utf-8")


@cache.memoized(1)
def _headers_key() -> str:
    return disk_cache.key_of([file.read_bytes() for file in sorted(_HEADERS.glob("*.h"))])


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
