"""Byte counts as people write them."""

import re

_BINARY = ("B", "KiB", "MiB", "GiB", "TiB")
_DECIMAL = ("", "kB", "MB", "GB", "TB")
_UNITS = {
    **{unit.lower(): 1024**power for power, unit in enumerate(_BINARY)},
    **{unit.lower(): 1000**power for power, unit in enumerate(_DECIMAL)},
}


def parse_bytes(text: str) -> int | None:
    """The count in a size such as "512MiB" or "2 GB", or None if it is not one."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", text.lower())
    if match is None or match[2] not in _UNITS:
        return None
    return int(float(match[1]) * _UNITS[match[2]])


def format_bytes(count: float) -> str:
    """A count in the largest binary unit that it fills, as in "1.5 MiB"."""
    for unit in _BINARY:
        if count < 1024 or unit == _BINARY[-1]:
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
