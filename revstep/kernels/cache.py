"""The disk cache of compiled libraries.

An entry is `<key>-<digest of its bytes>.so`. It appears by an atomic rename, so concurrent
processes need no lock, and it is loaded only if its bytes match its name, because the dynamic
loader crashes on a truncated file. Entries are disposable.
"""

import contextlib
import ctypes
import hashlib
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from revstep._backends import warn_once


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def load(key: str, build: Callable[[], bytes]) -> ctypes.CDLL:
    """Load the library stored under `key`, calling `build` for its bytes if there is none.

    Raises OSError if no directory lets it be written and loaded.
    """
    library: bytes | None = None
    for folder in _folders():
        # A read-only, full or noexec directory gives way to the next.
        with contextlib.suppress(OSError):
            _require_private(folder)
            entry = _find(folder, key)
            if entry is None:
                library = library or build()
                entry = _store(folder, key, library)
            return ctypes.CDLL(str(entry))
    with tempfile.TemporaryDirectory(prefix="revstep-") as temporary:
        return ctypes.CDLL(str(_store(Path(temporary), key, library or build())))


def _folders() -> Iterator[Path]:
    if chosen := os.environ.get("REVSTEP_CACHE_DIR"):
        yield Path(chosen).expanduser().absolute()
    else:
        base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        if base.is_absolute():
            yield base / "revstep"
    yield Path(tempfile.gettempdir(), f"revstep-{os.geteuid()}")


def _require_private(folder: Path) -> None:
    """Whoever can write here can run code in this process."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    owners = {status.st_uid, folder.lstat().st_uid}
    if owners != {os.geteuid()} or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        warn_once(
            f"not caching kernels in {folder}, which another user could write to; run chmod 700 "
            "on it, or set REVSTEP_CACHE_DIR to a directory of your own"
        )
        raise PermissionError(folder)


def _find(folder: Path, key: str) -> Path | None:
    for entry in folder.glob(f"{key}-*.so"):
        with contextlib.suppress(OSError):
            if entry.name == _name(key, entry.read_bytes()):
                return entry
    return None


def _store(folder: Path, key: str, library: bytes) -> Path:
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        draft = Path(temporary, "draft")
        draft.touch(mode=0o700)
        draft.write_bytes(library)
        return draft.replace(folder / _name(key, library))


def _name(key: str, library: bytes) -> str:
    return f"{key}-{digest(library)}.so"
