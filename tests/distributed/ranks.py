"""Processes that form a process group on the loopback interface, and run functions together."""

import contextlib
import datetime
import os
import tempfile
import traceback
from multiprocessing import connection
from pathlib import Path

import torch
from torch import distributed

from tests.harness import processes, quick_builds

MESHES = {"2": [0, 1], "3": [0, 1, 2], "4": [0, 1, 2, 3], "2x2": [[0, 1], [2, 3]]}

_ANSWER_SECONDS = 300


class Ranks:
    """`count` ranks, which last until `close`. Each call runs on those of one mesh.

    Each has one thread. With `quick`, its C is built with little optimisation. A call that fails
    may leave ranks inside a collective, so the next call has new ones.
    """

    def __init__(self, count=4, *, device="cpu", timeout=120, quick=True):
        self._count = count
        self._settings = (device, timeout, quick)
        self._start()

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        self._are_idle = True
        settings = (self._count, Path(self._folder.name, "store"), *self._settings)
        for rank in range(self._count):
            ours, theirs = processes.CONTEXT.Pipe()
            process = processes.CONTEXT.Process(target=_serve, args=(theirs, rank, *settings))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def outcomes(self, mesh, function, *args, **kwargs):
        """For each rank, whether `function(mesh, ...)` returned, and its result or traceback."""
        outcomes = list(map(_answer, self._send(mesh, function, args, kwargs)))
        self._are_idle = True
        return outcomes

    def run(self, mesh, function, *args, **kwargs):
        """Each rank's result. It fails as soon as any rank raises."""
        pipes = self._send(mesh, function, args, kwargs)
        results = {}
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = connection.wait(waiting, _ANSWER_SECONDS)
            assert ready, "a rank is hanging"
            for pipe in ready:
                has_returned, result = _answer(pipe)
                assert has_returned, result
                results[pipe] = result
        self._are_idle = True
        return [results[pipe] for pipe in pipes]

    def _send(self, mesh, function, args, kwargs):
        """Start a call on the ranks of `mesh`, and return their pipes."""
        if not self._are_idle:
            self.close()
            self._start()
        self._are_idle = False
        pipes = self._pipes[: torch.tensor(MESHES[mesh]).numel()]
        for pipe in pipes:
            pipe.send((mesh, function, args, kwargs))
        return pipes

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def _answer(pipe):
    if not pipe.poll(_ANSWER_SECONDS):
        raise TimeoutError("a rank is hanging")
    try:
        return pipe.recv()
    except EOFError:
        return False, "died"


def _serve(pipe, rank, count, store, device, timeout, quick):
    from torch.distributed.device_mesh import DeviceMesh

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    distributed.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        store=distributed.FileStore(str(store), count),
        rank=rank,
        world_size=count,
        timeout=datetime.timedelta(seconds=timeout),
    )
    fitting = {name: grid for name, grid in MESHES.items() if torch.tensor(grid).numel() <= count}
    meshes = {name: DeviceMesh(device, grid) for name, grid in fitting.items()}
    with quick_builds.enabled() if quick else contextlib.nullcontext():
        while True:
            mesh, function, args, kwargs = pipe.recv()
            torch.manual_seed(0)
            try:
                pipe.send((True, function(meshes[mesh], *args, **kwargs)))
            except BaseException:
                pipe.send((False, traceback.format_exc(limit=-5)))
