"""The system's C compiler: finding it, the flags to try, running it, and why it failed."""

import contextlib
import errno
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from revstep.core import processes, progress
from revstep.kernels.c import disk_cache

# The cure that most messages end with.
INSTALL = "install gcc or clang, or set CC to one"

# Stands in a command for the file to compile.
SOURCE = "<source>"

# How often a wait for the compiler looks whether it has been long enough to mention.
_WAIT_SECONDS = 0.25

# No -ffast-math: it reorders sums, drops NaNs, and changes the whole process's floating-point mode.
_FLAGS = ("-O2", "-std=gnu11", "-ffp-contract=off", "-fPIC")

# What gcc, clang, their linkers and the C library print, in the C locale.
_NO_SPACE = re.compile(
    "no space left|quota exceeded|file size limit|file too large|no usable temporary", re.I
)
_NO_MEMORY = re.compile(
    "out of memory|memory exhausted|cannot allocate|failed to map segment|bad_alloc", re.I
)
_KILLED = re.compile(r"\b(killed|terminated)( signal terminated|$)", re.I | re.M)
_CRASHED = re.compile(
    "internal compiler error|signal terminated|due to signal|segmentation fault", re.I
)


class BuildError(Exception):
    """There is no library. The message gives the cause and the cure."""


class CrashError(BuildError):
    """The compiler crashed, was killed or ran out of memory. It may survive an easier job."""


class ResourceError(BuildError):
    """The system refused a file or a process. It may not the next time."""


class Toolchain(NamedTuple):
    """One way to call the compiler."""

    compiler: tuple[str, ...]
    flags: tuple[str, ...]
    openmp_flags: tuple[str, ...]
    link_flags: tuple[str, ...]


def find_compiler(cc: str) -> tuple[str, ...]:
    """The command in `cc`, which is $CC, or else the first of the usual ones."""
    if sys.platform == "win32":
        raise BuildError("revstep has no C kernels for Windows; run it under WSL to get them")
    try:
        candidates = [shlex.split(cc)] if cc.strip() else [["cc"], ["gcc"], ["clang"]]
    except ValueError:
        candidates = []
    for name, *arguments in candidates:
        if path := shutil.which(name):
            return (path, *arguments)
    setting = f" (CC is {cc!r})" if cc else ""
    raise BuildError(f"no C compiler was found{setting}; {INSTALL}")


def candidates(compiler: tuple[str, ...]) -> Iterator[Toolchain]:
    """The ways to call `compiler`, from the one that gives the fastest code."""
    x86 = platform.machine() in ("x86_64", "amd64")
    native = "-march=native" if x86 else "-mcpu=native"
    openmp: tuple[str, ...] = ("-fopenmp",)
    link_flags: tuple[str, ...] = ("-shared", "-lm")
    if sys.platform == "darwin":
        # -fopenmp would link a second libomp beside PyTorch's, and that aborts the process. So the
        # pragmas are compiled, no runtime is linked, and the loader binds the calls to PyTorch's.
        openmp = ("-Xpreprocessor", "-fopenmp")
        link_flags += ("-Wl,-undefined,dynamic_lookup",)
    for threading in (openmp, ()):
        for tuning in ((native,), ()):
            yield Toolchain(compiler, (*_FLAGS, *tuning), threading, link_flags)


class Compilation:
    """A compiler at work on `source`, in a new directory under `parent` or the temporary one.

    Raises BuildError if it cannot be started.
    """

    def __init__(self, command: Sequence[str], source: str, parent: Path | None = None) -> None:
        self._compiler = command[0]
        with _system_errors(self._compiler):
            self._folder = Path(tempfile.mkdtemp(prefix="revstep-", dir=parent))
            try:
                self._process = self._start(command, source)
            except BaseException:
                shutil.rmtree(self._folder, ignore_errors=True)
                raise

    def has_ended(self) -> bool:
        """Whether `output` would return at once."""
        return self._process.poll() is not None

    def output(self) -> bytes:
        """Wait for the file that it makes, and close. Raises BuildError if there is none."""
        with contextlib.closing(self), _system_errors(self._compiler):
            messages = self._wait().replace(f"{self._folder}/", "")
            if self._process.returncode:
                raise _diagnose(self._compiler, self._process.returncode, messages)
            if not (self._folder / "output").exists():
                raise BuildError(f"{self._compiler} wrote no output; {INSTALL}")
            return (self._folder / "output").read_bytes()

    def close(self) -> None:
        """Stop the compiler if it still runs, and remove its directory."""
        with self._process:
            if not self.has_ended():
                processes.kill_tree(self._process.pid)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self, command: Sequence[str], source: str) -> "subprocess.Popen[str]":
        file = self._folder / "kernels.c"
        file.write_text(source, "utf-8")
        words = [str(file) if word == SOURCE else word for word in command]
        return subprocess.Popen(
            [*words, "-o", str(self._folder / "output")],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env={**os.environ, "TMPDIR": str(self._folder), "LC_ALL": "C"},
            encoding="utf-8",
            errors="replace",
        )

    def _wait(self) -> str:
        """The compiler's messages, once it has ended."""
        activity = f"building C kernels with {os.path.basename(self._compiler)}"
        while True:
            with progress.compiling(activity), contextlib.suppress(subprocess.TimeoutExpired):
                return self._process.communicate(timeout=_WAIT_SECONDS)[1]


def run(command: Sequence[str], source: str) -> bytes:
    """The file that `command` makes of `source`.

    It works under the temporary directory or, if that is full, under the cache.
    """
    try:
        return Compilation(command, source).output()
    except ResourceError:
        if (folder := next(disk_cache.folders(), None)) is None:
            raise
    return Compilation(command, source, folder).output()


@contextlib.contextmanager
def _system_errors(compiler: str) -> Iterator[None]:
    """A context in which an OSError becomes the BuildError that names its cause."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOMEM, errno.EAGAIN):
            raise ResourceError(
                f"{compiler} could not be started ({error.strerror}); free some memory, or raise "
                "ulimit -v and -u"
            ) from None
        if error.filename == compiler:
            raise BuildError(f"{compiler} cannot be run ({error.strerror}); {INSTALL}") from None
        raise no_space(error.strerror or str(error)) from None


def no_space(reason: str) -> ResourceError:
    """The error for a kernel that could not be written, for the system's `reason`."""
    return ResourceError(
        f"a C kernel could not be written to the cache or the temporary directory ({reason}); free "
        "some space, or set REVSTEP_CACHE_DIR to a directory that has some"
    )


def _diagnose(compiler: str, status: int, stderr: str) -> BuildError:
    """Turn a compiler's exit status and messages into the error that names the true cause."""
    if status < 0:
        stderr += f"\n{signal.strsignal(-status)}"
    if found := _NO_SPACE.search(stderr):
        return no_space(_line_with(found).rpartition(": ")[2])
    if _NO_MEMORY.search(stderr):
        return CrashError(
            f"{compiler} ran out of memory while building a kernel; free some, raise ulimit -v, or "
            "pass backend='torch'"
        )
    if _KILLED.search(stderr):
        return CrashError(
            f"{compiler} was killed while building a kernel, as happens when memory runs out; free "
            "some, or pass backend='torch'"
        )
    found = _CRASHED.search(stderr)
    if found or status < 0:
        detail = _line_with(found) if found else signal.strsignal(-status)
        return CrashError(
            f"{compiler} crashed while building a kernel ({detail}); set CC to another gcc or "
            "clang, or pass backend='torch'"
        )
    found = re.search("error", stderr)
    detail = _line_with(found) if found else stderr.strip()[-200:]
    detail = detail or f"exit status {status}"
    return BuildError(f"{compiler} could not build the C kernels ({detail}); {INSTALL}")


def _line_with(found: re.Match[str]) -> str:
    start = found.string.rfind("\n", 0, found.start()) + 1
    return found.string[start:].partition("\n")[0].strip()[:200]
