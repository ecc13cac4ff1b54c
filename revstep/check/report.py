"""Runs every case, and prints a report that a user can paste into a bug tracker."""

import getpass
import os
import re
import textwrap
import time
from collections import Counter
from collections.abc import Mapping

from revstep.check import environment
from revstep.check.cases import CASES
from revstep.check.target import Target
from revstep.check.worker import Job, Result, Worker
from revstep.core.backends import Backend

# The widths of the columns, in characters.
_LABEL_WIDTH = 12
_NAME_WIDTH = 32
_STATUS_WIDTH = 9


def run(device: str, backend: Backend, cases: Mapping[str, Job] = CASES) -> bool:
    """Print the report, each line as soon as it is known. Returns whether no case failed."""
    start = time.monotonic()
    target = Target.of(device, backend)
    for label, text in environment.host().items():
        _show_fact(label, text)
    tally: Counter[str] = Counter()
    with Worker(target) as worker:
        probe = worker.run(environment.device)
        _show_fact("device", probe.detail)
        _show_fact("back end", f"{target.backend}\n")
        if probe.status != "ok":
            _show(f"Cannot use {device!r}; try --device cpu")
            return False
        for name, case in cases.items():
            result = worker.run(case)
            tally[result.status] += 1
            _show_result(name, result)
    failed = tally.total() - tally["ok"] - tally["skipped"]
    counts = f"{tally['ok']} passed, {failed} failed, {tally['skipped']} skipped"
    _show(f"\n{counts} in {time.monotonic() - start:.0f} s")
    return not failed


def _show_fact(label: str, text: str) -> None:
    _show(f"{label:<{_LABEL_WIDTH}}{text}")


def _show_result(name: str, result: Result) -> None:
    first_line, _, other_lines = result.detail.partition("\n")
    _show(f"{name:<{_NAME_WIDTH}}{result.status:<{_STATUS_WIDTH}}{first_line}")
    if other_lines:
        _show(textwrap.indent(other_lines, "    "))


def _show(text: str) -> None:
    print(_without_user_name(_without_home(text)), flush=True)


def _without_home(text: str) -> str:
    """`text` with ~ for the user's home directory."""
    home = os.path.expanduser("~")
    for path in (home, os.path.realpath(home)):
        is_root = os.path.dirname(path) == path
        if not is_root:
            text = re.sub(re.escape(path) + r"(?![\w-])", "~", text)
    return text


def _without_user_name(text: str) -> str:
    """`text` with USER for the user's name, wherever it is part of a path."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return text
    name = re.compile(rf"(?<![A-Za-z]){re.escape(user)}(?![A-Za-z])")
    return re.sub(r"[/\\]\S+", lambda path: name.sub("USER", path[0]), text)
