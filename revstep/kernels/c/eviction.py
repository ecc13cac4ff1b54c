"""Holds the disk cache to a size, by removing the libraries that have gone unused for longest.

To list a large cache would take longer than to build a light step. So the length of one more file
counts the blocks in use: each new library appends to it, which needs no lock, and the directory is
listed only when that count passes the limit. Only files with the cache's own names are touched.
"""

import contextlib
import math
import os
import re
from pathlib import Path

from revstep.core.errors import warn_once
from revstep.tape.sizes import format_bytes, parse_bytes

_SIZE_VARIABLE = "REVSTEP_CACHE_SIZE"
_DEFAULT_BYTES = 512 * 2**20

# The share of the limit that an eviction leaves in use.
_KEPT_SHARE = 0.8

_TALLY = "revstep-blocks.tally"
_BLOCK_BYTES = 4096
_LINK_BYTES = 512  # an inode and an entry of the directory

_LINK = re.compile(r"revstep-[0-9a-f]{32}\.link")

# The second form is that of earlier releases, whose files would otherwise stay for ever.
_FILE = re.compile(r"revstep-[0-9a-f]{32}\.(so|draft)|[0-9a-f]{32}-[0-9a-f]{32}\.(so|gch|h)")


def mark_used(file: Path) -> None:
    """Make a library the last to be evicted, unless the cache is read-only."""
    with contextlib.suppress(OSError):
        os.utime(file)


def count(folder: Path, size: int, *, links: int) -> None:
    """Count a new library of `size` bytes, and evict others if the cache is now too large."""
    limit = _limit()
    with contextlib.suppress(OSError), open(folder / _TALLY, "ab", buffering=0) as tally:
        is_counted = tally.tell() > 0
        tally.write(bytes(_blocks(size, links)))
        if not is_counted or tally.tell() * _BLOCK_BYTES > limit:
            tally.truncate(_evict(folder, int(_KEPT_SHARE * limit) // _BLOCK_BYTES))


def _limit() -> int:
    setting = os.environ.get(_SIZE_VARIABLE)
    limit = parse_bytes(setting) if setting else _DEFAULT_BYTES
    if limit is None:
        warn_once(
            f"{_SIZE_VARIABLE} is {setting!r}, and should be a size such as '2GiB'; keeping up to "
            f"{format_bytes(_DEFAULT_BYTES)} of kernels"
        )
        return _DEFAULT_BYTES
    return limit


def _blocks(size: int, links: int) -> int:
    return math.ceil((size + links * _LINK_BYTES) / _BLOCK_BYTES)


def _evict(folder: Path, most_blocks: int) -> int:
    """Keep the most recently used libraries that fit, with their links. Returns their blocks."""
    files: dict[str, os.stat_result] = {}
    links: dict[str, list[str]] = {}  # by the library
    for entry in list(os.scandir(folder)):
        with contextlib.suppress(OSError):  # another process may be evicting too
            if _LINK.fullmatch(entry.name):
                links.setdefault(os.readlink(entry), []).append(entry.name)
            elif _FILE.fullmatch(entry.name):
                files[entry.name] = entry.stat()

    kept = 0
    newest_first = sorted(files, key=lambda name: files[name].st_mtime_ns, reverse=True)
    for name in newest_first:
        blocks = _blocks(files[name].st_size, len(links.get(name, ())))
        if kept + blocks > most_blocks:
            break
        kept += blocks
        del files[name]
        links.pop(name, None)

    for name in [*files, *(link for names in links.values() for link in names)]:
        with contextlib.suppress(OSError):
            os.unlink(folder / name)
    return kept
