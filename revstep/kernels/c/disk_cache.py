"""The disk cache of compiled libraries.

A library is `revstep-<digest of its bytes>.so`, and each source in it has a symbolic link to that,
`revstep-<key>.link`. A library appears by an atomic rename, so concurrent processes need no lock.
It is used only if its bytes match its name, as the dynamic loader crashes on a truncated file.
Any file may vanish at any time, and eviction.py removes those that have gone unused for longest.
"""

import contextlib
import ctypes
import hashlib
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from revstep.core.errors import warn_once
from revstep.kernels.c import eviction

_DIGITS = 32


def key_of(*inputs: object) -> str:
    """The key of an entry that is made from these values, whose `repr` must tell them apart."""
    return _digest(repr(inputs).encode())


def missing(keys: Iterable[str]) -> list[str]:
    """Those of `keys` that have no library, intact or not."""
    absent = list(keys)
    for folder in _searched_folders():
        absent = [key for key in absent if not os.path.exists(_link(folder, key))]
    return absent


def find(keys: Iterable[str]) -> dict[str, ctypes.CDLL]:
    """The loaded library of each of `keys` that has one."""
    wanted = list(keys)
    found: dict[str, ctypes.CDLL] = {}
    for folder in _searched_folders():
        keys_by_library: dict[str, list[str]] = {}
        for key in wanted:
            with contextlib.suppress(OSError):
                keys_by_library.setdefault(os.readlink(_link(folder, key)), []).append(key)
        for name, its_keys in keys_by_library.items():
            with contextlib.suppress(OSError):
                if (library := _load_if_intact(folder / name)) is not None:
                    found |= dict.fromkeys(its_keys, library)
    return found


def add(keys: Sequence[str], library: bytes) -> ctypes.CDLL:
    """Store a library under `keys`, and load it. Raises OSError if no directory allows both."""
    for folder in folders():
        # If a directory is read-only, full or noexec, the next is tried.
        with contextlib.suppress(OSError):
            loaded = ctypes.CDLL(str(_write(folder, keys, library)))
            eviction.count(folder, len(library), links=len(keys))
            return loaded
    with tempfile.TemporaryDirectory(prefix="revstep-") as temporary:
        return ctypes.CDLL(str(_write(Path(temporary), (), library)))


def store(keys: Sequence[str], library: bytes) -> None:
    """Store a library under `keys`, if a directory can take it. Raises OSError if that is full."""
    if (folder := next(filter(_can_add_to, folders()), None)) is not None:
        _write(folder, keys, library)
        eviction.count(folder, len(library), links=len(keys))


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


def _searched_folders() -> Iterator[Path]:
    """`folders`, as far as the one that new libraries go to."""
    for folder in folders():
        yield folder
        if _can_add_to(folder):
            return


def _can_add_to(folder: Path) -> bool:
    try:
        is_noexec = os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0)
    except OSError:  # it has just been deleted
        return False
    return os.access(folder, os.W_OK) and not is_noexec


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


def _link(folder: Path, key: str) -> str:
    return f"{folder}/revstep-{key}.link"


def _name(library: bytes) -> str:
    return f"revstep-{_digest(library)}.so"


def _load_if_intact(file: Path) -> ctypes.CDLL | None:
    if file.name != _name(file.read_bytes()):
        return None
    eviction.mark_used(file)
    return ctypes.CDLL(str(file))


def _write(folder: Path, keys: Sequence[str], library: bytes) -> Path:
    name = _name(library)
    draft = folder / f"revstep-{os.urandom(_DIGITS // 2).hex()}.draft"
    try:
        draft.touch(mode=0o700)
        draft.write_bytes(library)
        file = draft.replace(folder / name)
    finally:
        draft.unlink(missing_ok=True)
    for key in keys:
        link = Path(_link(folder, key))
        link.unlink(missing_ok=True)
        with contextlib.suppress(FileExistsError):  # another process has built the same source
            link.symlink_to(name)
    return file
