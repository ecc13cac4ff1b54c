"""The format number in the pickles of public classes. docs/calls.md describes each format."""

from typing import Any

FORMAT = 2

# The entry of a pickled state that holds the number. Format 1 has none.
_KEY = "_revstep_format"


def with_format(state: dict[str, Any]) -> dict[str, Any]:
    """A copy of an object's state, marked with the current format."""
    return {**state, _KEY: FORMAT}


def split_format(state: dict[str, Any], class_name: str) -> tuple[int, dict[str, Any]]:
    """A pickled state's format, and the rest of it. Raises ValueError for an unknown format."""
    rest = dict(state)
    number = rest.pop(_KEY, 1)
    if number not in range(1, FORMAT + 1):
        raise ValueError(
            f"this {class_name} was saved in format {number!r}, and this release of revstep reads "
            f"formats 1 to {FORMAT}; upgrade revstep to load it"
        )
    return number, rest
