"""Child processes that start with PyTorch imported, which takes seconds in a new interpreter.

They are forked from a server that has imported it and has run nothing, so no thread or kernel of
the tests' own process is inherited.
"""

import gc
import multiprocessing.context
import os
import subprocess
import sys
import tempfile
from pathlib import Path


class _Process(multiprocessing.context.ForkServerProcess):
    """Takes its parent's present variables, since the server's are those of its own start."""

    def start(self):
        self._environment = dict(os.environ)
        super().start()

    def run(self):
        os.environ.clear()
        os.environ.update(self._environment)
        tempfile.tempdir = None
        gc.freeze()  # collecting would walk, and so copy, all that the server imported
        super().run()


class _Context(multiprocessing.context.ForkServerContext):
    Process = _Process


CONTEXT = _Context()
# Autograd imports the shapes' module at the first cotangent, and revstep imports the tracer's.
CONTEXT.set_forkserver_preload(
    ["torch", "torch.fx.experimental.symbolic_shapes", "torch.fx.experimental.proxy_tensor"]
)


def run_forked(code, timeout):
    """As `subprocess.run` would run `python -c code`, but for the interpreter's start and end."""
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, "stdout"), Path(folder, "stderr")]
        process = CONTEXT.Process(target=_run_as_main, args=(code, streams))
        process.start()
        process.join(timeout)
        if process.is_alive():
            process.kill()
            process.join()
            raise subprocess.TimeoutExpired(code, timeout)
        stdout, stderr = (stream.read_text() for stream in streams)
    return subprocess.CompletedProcess(code, process.exitcode, stdout, stderr)


def _run_as_main(code, streams):
    for descriptor, stream in enumerate(streams, 1):
        with stream.open("w") as file:
            os.dup2(file.fileno(), descriptor)
    sys.argv = ["-c"]
    exec(compile(code, "<string>", "exec"), {"__name__": "__main__"})
