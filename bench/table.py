"""The figures of a run, and the table that shows them side by side."""

import json
import os
from collections import defaultdict

FILE_VARIABLE = "REVSTEP_FIGURES"


def save(figure):
    """Append it to $REVSTEP_FIGURES at once, so that a run that is cut short keeps what it has."""
    if file := os.environ.get(FILE_VARIABLE):
        with open(file, "a") as figures:
            print(json.dumps(figure), file=figures)


def show(figures, terminal):
    """A section for each group, with ratios to its first system."""
    groups = defaultdict(list)
    for figure in figures:
        groups[figure["group"]].append(figure)
    for group, members in groups.items():
        terminal.section(group)
        first = _seconds(members[0])
        for figure in members:
            seconds = _seconds(figure)
            times = f"{seconds * 1e3:11.3f} ms {seconds / first:8.2f}x"
            terminal.line(f"{figure['system']:<46}{times}{_details(figure)}")


def _seconds(figure):
    return figure["seconds"] / figure.get("per", 1)


def _details(figure):
    shown = ("group", "system", "seconds", "per")
    details = {name: value for name, value in figure.items() if name not in shown}
    if "bytes" in details:
        details["GB/s"] = details.pop("bytes") / _seconds(figure) / 1e9
    return "".join(f"  {value:8.4g} {name}" for name, value in details.items())
