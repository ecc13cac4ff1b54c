"""Follows the names in a function's code: to its globals, its closure's cells and its imports."""

import builtins
import contextlib
import functools
import importlib.util
import sys
from collections import defaultdict
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from revstep.eager.python_state import bytecode, readers
from revstep.eager.python_state.attributes import Attributes
from revstep.eager.python_state.bytecode import Uses
from revstep.eager.python_state.findings import Findings
from revstep.eager.python_state.readers import UNSET

# Past this many functions, following the call costs less than a static snapshot does.
_MOST_STATIC_FUNCTIONS = 200


class Line(NamedTuple):
    """One run of a line of code: its number, and the values that its variable subscripts had."""

    number: int
    subscripts: tuple[tuple[str, int | str], ...]


class Variables:
    """Follows all of a function's names at once, or if `lazy`, those of each line that runs.

    Attributes:
        functions: If lazy: by the id of some code, the functions reached that it is part of.
    """

    def __init__(self, findings: Findings, attributes: Attributes, *, lazy: bool) -> None:
        self._findings = findings
        self._attributes = attributes
        self._lazy = lazy
        self._function_budget = _MOST_STATIC_FUNCTIONS
        self.functions: dict[int, list[FunctionType]] = defaultdict(list)
        # Both are by the id of the code, which is slow to hash.
        self._uses: dict[int, dict[int, Uses]] = {}
        self._lines: dict[int, dict[Line, CodeType]] = defaultdict(dict)

    def add_function(self, function: FunctionType) -> None:
        """Note a function that the step could call."""
        if self._lazy:
            for code in bytecode.nested(function.__code__):
                self.functions[id(code)].append(function)
                self._uses[id(code)] = bytecode.uses_by_line(code)
                for line in self._lines.get(id(code), ()):
                    self._follow_line(function, code, line)
        elif self._function_budget:
            self._function_budget -= 1
            self._follow(function, bytecode.uses(function.__code__))
        else:
            self._findings.complete = False

    def new_line(self, frame: FrameType) -> Line | None:
        """The line that `frame` is about to run, unless it has been added or names nothing."""
        code = id(frame.f_code)
        uses = self._uses[code].get(frame.f_lineno)
        if uses is None:
            return None
        subscripts = _subscripts(frame, uses.subscripts) if uses.subscripts else ()
        if (frame.f_lineno, subscripts) in self._lines[code]:
            return None
        return Line(frame.f_lineno, subscripts)

    def add_line(self, code: CodeType, line: Line) -> None:
        """Note a line that runs, in every function that has this code, now or later."""
        self._lines[id(code)][line] = code
        for function in self.functions.get(id(code), ()):
            self._follow_line(function, code, line)

    def lines(self) -> list[tuple[CodeType, Line]]:
        """All that have been added."""
        return [(code, line) for lines in self._lines.values() for line, code in lines.items()]

    def _follow_line(self, function: FunctionType, code: CodeType, line: Line) -> None:
        uses = self._uses[id(code)][line.number]
        self._follow(function, bytecode.resolved(uses, dict(line.subscripts)))

    def _follow(self, function: FunctionType, uses: Uses) -> None:
        findings = self._findings
        for name, paths in uses.attributes.items():
            known = self._attributes.names.get(name)
            if known is None or not paths <= known:
                self._attributes.add_names([name], paths)
        scope = function.__globals__
        for name, paths in uses.globals.items():
            value = findings.read_item(name, scope, name)
            if value is UNSET:
                value = vars(builtins).get(name, UNSET)
            if value is globals:
                findings.pending.append(("globals()", [scope]))
            findings.follow(name, [value], paths)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            if name in uses.cells:
                contents = findings.read(name, functools.partial(_contents, cell))
                findings.follow(name, contents, uses.cells[name])
        for name in sorted(uses.imports):
            self._follow_import(name, scope.get("__package__"))

    def _follow_import(self, name: str, package: str | None) -> None:
        with contextlib.suppress(ImportError):  # the step's own import will raise it
            name = importlib.util.resolve_name(name, package)
        for module in (name, name.partition(".")[0]):
            value = self._findings.read_item(module, sys.modules, module, cache=True)
            self._findings.pending.append((module, [value]))


def _subscripts(frame: FrameType, names: set[str]) -> tuple[tuple[str, int | str], ...]:
    """Those of the variables `names` that hold a plain key."""
    scope = frame.f_locals
    found = []
    for name in sorted(names):
        key: Any = scope.get(name, frame.f_globals.get(name))
        if type(key) in (int, str):
            found.append((name, key))
    return tuple(found)


def _contents(cell: CellType) -> list[Any]:
    return [readers.cell_contents(cell)]
