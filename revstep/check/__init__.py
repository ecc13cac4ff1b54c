"""`python -m revstep --check`: each kind of kernel against eager autograd, on the user's device."""

import getpass
import os
import re
import textwrap
import time
from collections import Counter
from collections.abc import Mapping

from revstep.check import environment
from revstep.check.cases import CASES
from revstep.check.compare import Target
from revstep.check.worker import Job, Worker
from revstep.core.backends import Backend

_LABEL_WIDTH, _STATUS_WIDTH = 32, 9


def run(device: str, backend: Backend, cases: Mapping[str, Job] = CASES) -> bool:
    """Print a report, each line as soon as it is known. Returns whether no case failed."""
    target, start = Target.of(device, backend), time.monotonic()
    tally: Counter[str] = Counter()
    for label, text in environment.host().items():
        _show(f"{label:<12}{text}")
    with Worker(target) as worker:
        usable = worker.run(environment.device)
        _show(f"{'device':<12}{usable.detail}")
        _show(f"{'back end':<12}{target.backend}\n")
        if usable.status != "ok":
            _show(f"Cannot use {device!r}; try --device cpu")
            return False
        for name, case in cases.items():
            status, detail = worker.run(case)
            tally[status] += 1
            first, _, rest = detail.partition("\n")
            _show(f"{name:<{_LABEL_WIDTH}}{status:<{_STATUS_WIDTH}}{first}")
            if rest:
                _show(textwrap.indent(rest, "    "))
    failed = tally.total() - tally["ok"] - tally["skipped"]
    counts = f"{tally['ok']} passed, {failed} failed, {tally['skipped']} skipped"
    _show(f"\n{counts} in {time.monotonic() - start:.0f} s")
    return not failed


def _show(text: str) -> None:
    print(_anonymous(text), flush=True)


def _anonymous(text: str) -> str:
    """`text` without the user's home directory, and without their name in any other path."""
    home = os.path.expanduser("~")
    for path in (home, os.path.realpath(home)):
        if os.path.dirname(path) != path:
            text = re.sub(re.escape(path) + r"(?![\w-])", "~", text)
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return text
    name = re.compile(rf"(?<![A-Za-z]){re.escape(user)}(?![A-Za-z])")
    return re.sub(r"[/\\]\S+", lambda path: name.sub("USER", path[0]), text)
