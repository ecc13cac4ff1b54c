"""Joins independent pieces of C into files of about equal size, to be compiled at once."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

# Generated code of this length takes about as long to compile as a compiler to start and link.
_LEAST_CHARACTERS = 6000


class Source(NamedTuple):
    """Code that can share a file with any other of its request.

    Attributes:
        declarations: The lines that must come before it, in order. A file has each line once.
    """

    declarations: tuple[str, ...]
    code: str


class Unit(NamedTuple):
    """One file, and the keys of the sources in it."""

    keys: tuple[str, ...]
    text: str


def divide(sources: Mapping[str, Source], most: int) -> list[Unit]:
    """At most `most` files. Each source, from the longest, goes to the shortest file so far."""
    total = sum(len(source.code) for source in sources.values())
    count = min(most, len(sources), max(1, total // _LEAST_CHARACTERS))
    groups: list[dict[str, Source]] = [{} for _ in range(count)]
    lengths = [0] * count
    for key in sorted(sources, key=lambda key: len(sources[key].code), reverse=True):
        shortest = lengths.index(min(lengths))
        groups[shortest][key] = sources[key]
        lengths[shortest] += len(sources[key].code)
    return [Unit(tuple(group), joined(list(group.values()))) for group in groups]


def joined(sources: Sequence[Source]) -> str:
    """The text of a file that has these sources."""
    declarations = dict.fromkeys(line for source in sources for line in source.declarations)
    return "\n\n".join(["\n".join(declarations), *(source.code for source in sources)]) + "\n"
