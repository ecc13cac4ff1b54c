"""Peak memory and first-call time, each from a process that has done nothing else."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def resident_bytes(field: str = "VmRSS") -> int:
    words = Path("/proc/self/status").read_text().split()
    return int(words[words.index(f"{field}:") + 1]) * 1024


def reset_peak() -> int:
    """Restart the VmHWM field from the present resident size, and return that."""
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes()


def in_turns(runs: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each one's least time. They take turns, so that a busy spell slows them all alike."""
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def cold(prepare: Callable[..., Callable[[], object]], *args: object) -> dict[str, float]:
    """Measure the first two calls of `prepare(*args)` in a new process with empty caches."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_cold, prepare, args).result()


def _cold(
    prepare: Callable[..., Callable[[], object]], args: tuple[object, ...]
) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as caches:
        for name in ("REVSTEP_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[name] = os.path.join(caches, name)
        run = prepare(*args)
        before, start = reset_peak(), time.perf_counter()
        run()
        first = time.perf_counter() - start
        run()
        return {"first s": first, "added MiB": (resident_bytes("VmHWM") - before) / 2**20}
