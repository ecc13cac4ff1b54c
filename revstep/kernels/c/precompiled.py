"""A precompiled prelude.h, as parsing immintrin.h takes longer than compiling most kernels.

It holds system headers alone, so one serves every source and set of defines. It only saves time:
whatever goes wrong with it, the build goes on without.
"""

import contextlib
import platform
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from revstep.kernels.c import disk_cache, toolchain

_PRELUDE = Path(__file__).parents[1] / "include" / "prelude.h"

# By key, this process's builds that found no header. The second one makes it: a lone build would
# not repay it, and if that fails no later one tries again.
_misses: Counter[str] = Counter()


def header(command: Sequence[str], machine: object) -> Path | None:
    """The prelude as `command` compiles it on `machine`, if it has been or is worth making."""
    text = _PRELUDE.read_bytes()
    key = disk_cache.key_of(text, command, machine, platform.libc_ver())
    if found := disk_cache.find(key, ".gch"):
        return found
    _misses[key] += 1
    if _misses[key] != 2:
        return None
    try:
        # clang checks that a header's source is still there, so that goes in the cache too.
        source = disk_cache.find(key, ".h") or disk_cache.store(key, ".h", text)
        if source is None:
            return None
        data = toolchain.run([*command, "-x", "c-header", str(source)], {})
        # Another process may have been quicker, and no two of these files are alike.
        return disk_cache.find(key, ".gch") or disk_cache.store(key, ".gch", data)
    except (toolchain.BuildError, MemoryError, OSError):
        return None


def run(command: Sequence[str], files: Mapping[str, str], header: Path | None) -> bytes:
    """`toolchain.run` with `header` included first, or without it if that fails."""
    if header is not None:
        # gcc and clang both look beside an included file for its precompiled form.
        include = ["-include", f"{toolchain.SCRATCH}/prelude.h"]
        links = {"prelude.h": _PRELUDE, "prelude.h.gch": header}
        try:
            return toolchain.run([*command, *include], {**files, **links})
        except toolchain.BuildError:
            # It may be older than the system's headers, or be what filled the disk.
            with contextlib.suppress(OSError):
                header.unlink()
    return toolchain.run(command, files)
