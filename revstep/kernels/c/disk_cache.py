"""The disk cache of compiled libraries.

An entry is `<key>-<digest of its bytes><suffix>`. It appears by an atomic rename, so concurrent
processes need no lock, and it is used only if its bytes match its name, because the dynamic loader
crashes on a truncated file. Entries are disposable.
"""

import contextlib
import ctypes
import hashlib
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from revstep.core import cache
from revstep.core.errors import warn_once

_LIBRARY = ".so"
_DIGITS = 32


def key_of(*inputs: object) -> str:
    """The key of an entry that is made from these values, whose `repr` must tell them apart."""
    return _digest(repr(inputs).encode())


def load(key: str, build: Callable[[], bytes]) -> ctypes.CDLL:
    """Load the library stored under `key`, calling `build` for its bytes if there is none.

    Raises OSError if no directory lets it be written and loaded.
    """
    library: bytes | None = None
    for folder in folders():
        # If a directory is read-only, full or noexec, the next is tried.
        with contextlib.suppress(OSError):
            entry = _find(folder, key, _LIBRARY)
            if entry is None:
                library = library or build()
                entry = _store(folder, key, _LIBRARY, library)
            return ctypes.CDLL(str(entry))
    with tempfile.TemporaryDirectory(prefix="revstep-") as temporary:
        return ctypes.CDLL(str(_store(Path(temporary), key, _LIBRARY, library or build())))


def folders() -> Iterator[Path]:
    """The cache's directories that exist or can be made, and that only this user can write to."""
    for folder in _candidates():
        try:
            private = _is_private(folder)
        except OSError:
            continue
        if private:
            yield folder
        else:
            warn_once(
                f"not caching kernels in {folder}, which another user could write to; run chmod "
                "700 on it, or set REVSTEP_CACHE_DIR to a directory of your own"
            )


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGITS]


def _candidates() -> Iterator[Path]:
    if not hasattr(os, "geteuid"):  # then there is no telling who owns a directory
        return
    if chosen := os.environ.get("REVSTEP_CACHE_DIR"):
        yield Path(chosen).expanduser().absolute()
    else:
        base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        if base.is_absolute():
            yield base / "revstep"
    try:
        temporary = tempfile.gettempdir()
    except OSError:  # every candidate is full
        return
    yield Path(temporary, f"revstep-{os.geteuid()}")


def _is_private(folder: Path) -> bool:
    """Whether only this user can write to `folder`. Whoever can may run code in this process."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    owners = {status.st_uid, folder.lstat().st_uid}
    return owners == {os.geteuid()} and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _find(folder: Path, key: str, suffix: str) -> Path | None:
    for entry in folder.glob(f"{key}-*{suffix}"):
        with contextlib.suppress(OSError):
            status = entry.stat()
            if _is_intact(entry, status.st_ino, status.st_size, status.st_ctime_ns):
                return entry
            entry.unlink()
    return None


@cache.memoized(16)
def _is_intact(entry: Path, *version: int) -> bool:
    """Whether an entry's bytes match its name.

    It is cached for each `version` of the file: hashing a header would add a sixth to a build.
    """
    with entry.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()[:_DIGITS]
    return entry.stem.endswith(f"-{found}")


def _store(folder: Path, key: str, suffix: str, data: bytes) -> Path:
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        draft = Path(temporary, "draft")
        draft.touch(mode=0o700)
        draft.write_bytes(data)
        return draft.replace(folder / f"{key}-{_digest(data)}{suffix}")
