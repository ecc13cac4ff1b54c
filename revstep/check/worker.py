"""Runs checks in a child process, so that one that crashes or hangs is a result like any other."""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import tempfile
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Literal, NamedTuple, Self, TypeAlias

import torch

from revstep.check.compare import CheckError
from revstep.check.target import SkippedError, Target
from revstep.core.errors import BackendUnavailableError, warn_once

# Returns a line for the report, or raises. It must be picklable.
Job: TypeAlias = Callable[[Target], str]

# A job takes seconds, even when all of its kernels must be compiled.
_TIMEOUT_SECONDS = 300.0

# How much of a traceback, or of what a dead process printed, goes in the report.
_FRAMES = 4
_LINES = 12
_LINE_LENGTH = 200


class Result(NamedTuple):
    """How a job ended.

    FAILED is a wrong value or a back end that cannot run, and ERROR is any other exception.
    CRASHED is a process that died or hung.
    """

    status: Literal["ok", "skipped", "FAILED", "ERROR", "CRASHED"]
    detail: str


class _Child(NamedTuple):
    process: BaseProcess
    pipe: Connection


class Worker:
    """A process that starts at the first job, and again after any that may have damaged it."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._folder = tempfile.TemporaryDirectory(prefix="revstep-")
        self._output = Path(self._folder.name, "output")
        self._child: _Child | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stop()
        self._folder.cleanup()

    def run(self, job: Job) -> Result:
        """Run `job` on the target, and wait for its result."""
        process, pipe = self._child or self._start()
        try:
            pipe.send(job)
            if pipe.poll(_TIMEOUT_SECONDS):
                result: Result = pipe.recv()
            else:
                result = Result("CRASHED", f"no answer in {_TIMEOUT_SECONDS:.0f} s")
        except (EOFError, OSError):
            process.join()
            result = Result("CRASHED", self._crash_report(process.exitcode or 0))
        if result.status in ("ERROR", "CRASHED"):  # a CUDA error fails every later call
            self._stop()
        return result

    def _start(self) -> _Child:
        context = multiprocessing.get_context("spawn")
        pipe, far_end = context.Pipe()
        self._output.write_bytes(b"")
        process = context.Process(target=_serve, args=(far_end, self._target, self._output))
        process.start()
        far_end.close()
        self._child = _Child(process, pipe)
        return self._child

    def _stop(self) -> None:
        if self._child is not None:
            process, pipe = self._child
            self._child = None
            process.kill()
            process.join()
            pipe.close()

    def _crash_report(self, status: int) -> str:
        """Why the process died, and the start of what it printed during its last job."""
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        printed = self._output.read_text("utf-8", "replace").splitlines()
        lines = [line[:_LINE_LENGTH] for line in printed if line.strip()]
        return "\n".join([str(cause), *lines[:_LINES]])


def _serve(pipe: Connection, target: Target, output: Path) -> None:
    """The child's main loop. Whatever it prints, from C as well, goes to the file `output`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    with output.open("ab") as file, contextlib.suppress(EOFError):
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
        faulthandler.enable(all_threads=False)
        while True:
            job = pipe.recv()
            file.truncate(0)
            pipe.send(_run_job(job, target))


def _run_job(job: Job, target: Target) -> Result:
    """Run `job` as if it were the process's first. Our own warnings go in its result."""
    torch.manual_seed(0)
    warn_once.cache_clear()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.filterwarnings("always", "revstep")
            detail = job(target)
    except SkippedError as reason:
        return Result("skipped", str(reason))
    except (CheckError, BackendUnavailableError) as error:
        return Result("FAILED", str(error))
    except Exception as error:
        return Result("ERROR", _short_traceback(error))
    return Result("ok", "\n".join([detail, *(str(warning.message) for warning in caught)]))


def _short_traceback(error: Exception) -> str:
    lines = f"{type(error).__name__}: {error}".splitlines()[:_LINES]
    for frame in reversed(traceback.extract_tb(error.__traceback__)[-_FRAMES:]):
        lines.append(f"at {Path(frame.filename).name}:{frame.lineno} in {frame.name}")
    return "\n".join(lines)
