"""Finds what the user calls a traced step's inputs and results, and where each call is written.

It reads the step's signature, variables and bytecode, and runs none of the user's code. A value
that the step computed, such as `dt * kappa`, has no name and is left out.
"""

import functools
import inspect
import linecache
import re
import types
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from revstep.compiler.frontend import primitives
from revstep.compiler.frontend.instructions import Trace
from revstep.compiler.frontend.sites import CallSite
from revstep.compiler.ir.labels import Labels, SourceLine
from revstep.core import torch_private
from revstep.runtime.call import Call

# These bound the search for names. A longer container is data, whose items have no names.
_MOST_OBJECTS = 5000
_MOST_ITEMS = 256

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def find(
    call: Call,
    trace: Trace,
    sites: Sequence[CallSite | None],
    params: Sequence[Tensor],
    scalars: Sequence[object],
) -> Labels:
    """The labels of a trace, given its instructions' sites and the objects behind its inputs."""
    lines = _lines(trace, sites)
    given = _parameter_names(call.step, ["state", "x"] if call.scanning else ["state"], call.args)
    arrays: dict[tuple[str, int], str] = {}
    trees = [("state", call.state, given.pop(0))]
    if call.scanning:
        trees += [("x", call.xs, given.pop(0))]
    if call.y is not None:
        trees += [("y", call.y, "y")]
    for kind, tree, root in trees:
        for i, name in enumerate(tree.names):
            arrays[kind, i] = root + name.removeprefix(tree.name)

    codes = [site.code for site in sites if site is not None]
    names = _NameSearch(codes).run(call.step, dict(zip(given, call.args, strict=True)))
    for number, instruction in enumerate(trace.instructions):
        source = instruction.input
        if source is not None and source.kind in ("param", "scalar"):
            value = (params if source.kind == "param" else scalars)[source.number]
            if best := _best_name(value, names.get(id(value), []), lines.get(number)):
                arrays[source] = best
    return Labels(arrays, lines)


def of_part(labels: Labels, trace: Trace) -> Labels:
    """The labels for a fused part of a trace, whose x and y are numbered by instruction."""
    arrays = {name: text for name, text in labels.arrays.items() if name[0] in ("param", "scalar")}
    for number, instruction in enumerate(trace.instructions):
        if instruction.input is not None:
            text = labels.arrays.get(instruction.input)
        else:
            text = labels.lines[number].variable if number in labels.lines else None
        if text is not None:
            arrays["x", number] = arrays["y", number] = text
    return Labels(arrays, labels.lines)


def _lines(trace: Trace, sites: Sequence[CallSite | None]) -> dict[int, SourceLine]:
    named = _assigned(trace, sites)
    lines = {}
    for number, site in enumerate(sites):
        if site is not None:
            file = site.code.co_filename
            text = linecache.getline(file, site.line).strip()
            variable = site.variable if number in named else None
            lines[number] = SourceLine(file, site.line, text, variable)
    return lines


def _assigned(trace: Trace, sites: Sequence[CallSite | None]) -> set[int]:
    """The instructions whose results are what the user's expressions gave.

    One call can make several instructions, and one expression, such as `net(u)` or `sum(terms)`,
    several calls in a row. Only the last of them gives the expression's value.
    """
    last: dict[int, tuple[int, CallSite]] = {}  # by the id of a call's site
    for number, site in enumerate(sites):
        if site is not None and trace.instructions[number].input is None:
            last[id(site)] = (number, site)
    calls = sorted(last.values(), key=lambda call: call[0])
    assigned = set()
    for i, (number, site) in enumerate(calls):
        following = calls[i + 1][1] if i + 1 < len(calls) else None
        goes_on = following and following.code is site.code and following.offset == site.offset
        if not goes_on and trace.instructions[number].func is not primitives.item:
            assigned.add(number)
    return assigned


def _parameter_names(step: Any, leading: list[str], args: Sequence[object]) -> list[str]:
    """What the step calls its positional arguments. `leading` has defaults for the first ones."""
    defaults = leading + [f"args[{i}]" for i in range(len(args))]
    if isinstance(step, torch.nn.Module):
        step = step.forward
    try:
        parameters = inspect.signature(step).parameters.values()
    except (TypeError, ValueError):  # as for a function that is written in C
        return defaults
    names = [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL]
    return names[: len(defaults)] + defaults[len(names) :]


def _best_name(value: object, names: list[str], first_use: SourceLine | None) -> str | None:
    """One of the names of an input: the first that its line mentions, or else the shortest path.

    Python shares small integers, so one that has a name elsewhere may have been computed here.
    """
    words = set(re.findall(r"\w+", first_use.text)) if first_use else set()
    for name in names:
        if re.findall(r"\w+", name)[-1] in words:
            return name
    return names[0] if names and not isinstance(value, int) else None


class _NameSearch:
    """Finds paths such as `self.layers[0].weight`, breadth first from a step and its arguments.

    It follows only the variables and attributes that the code which it meets has names for.
    """

    def __init__(self, codes: list[types.CodeType]) -> None:
        self._mentioned: set[str] = set()
        for code in {id(code): code for code in codes}.values():
            self._mentioned.update(code.co_names)
        self._pending: deque[tuple[str, object]] = deque()

    def run(self, step: object, args: dict[str, object]) -> dict[int, list[str]]:
        """By the id of each object that was found, its paths, shortest first."""
        self._pending += args.items()
        self._pending.append(("self", step))
        paths: dict[int, list[str]] = {}
        kept = []  # so that no id is reused
        while self._pending and len(paths) < _MOST_OBJECTS:
            path, value = self._pending.popleft()
            if id(value) not in paths:
                kept.append(value)
                self._pending += self._members(path, value)
            paths.setdefault(id(value), []).append(path)
        return paths

    def _members(self, path: str, value: Any) -> Iterator[tuple[str, object]]:
        if isinstance(value, (Tensor, type)):
            return
        if isinstance(value, types.FunctionType):
            yield from self._variables(value)
        elif isinstance(value, types.MethodType):
            yield "self", value.__self__
            yield path, value.__func__
        elif isinstance(value, functools.partial):
            names = _parameter_names(value.func, [], value.args)
            yield from zip(names, value.args, strict=True)
            yield from value.keywords.items()
            yield path, value.func
        elif isinstance(value, (tuple, list, dict)):
            yield from _items(path, value)
        else:
            yield from self._attributes(path, value)

    def _variables(self, function: types.FunctionType) -> Iterator[tuple[str, object]]:
        """A function's free variables, defaults and globals."""
        if "__wrapped__" in vars(function):
            yield function.__name__, vars(function)["__wrapped__"]
            return
        if _is_library(function.__globals__.get("__name__")):
            return
        code = function.__code__
        mentioned = _names_in(code)
        self._mentioned.update(mentioned)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                yield name, cell.cell_contents
            except ValueError:  # it has not been assigned
                continue
        positional = code.co_varnames[: code.co_argcount]
        yield from zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
        yield from (function.__kwdefaults__ or {}).items()
        for name in mentioned:
            if name in function.__globals__:
                yield name, function.__globals__[name]

    def _attributes(self, path: str, owner: object) -> Iterator[tuple[str, object]]:
        if isinstance(owner, types.ModuleType) and _is_library(owner.__name__):
            return
        if isinstance(owner, torch.nn.Module):
            for table in torch_private.module_tables(owner):
                for name, member in table.items():
                    yield f"{path}[{name}]" if name.isdigit() else f"{path}.{name}", member
        for name in ("forward", "__call__", *sorted(self._mentioned)):
            member = inspect.getattr_static(owner, name, None)
            if isinstance(member, types.FunctionType) and _is_library(member.__module__):
                continue
            if isinstance(member, types.MemberDescriptorType):  # a slot
                member = getattr(owner, name, None)
            if member is not None:
                yield f"{path}.{name}", member


def _items(path: str, container: Any) -> Iterator[tuple[str, object]]:
    if len(container) > _MOST_ITEMS:
        return
    if isinstance(container, dict):
        for key, item in container.items():
            if isinstance(key, (str, int)):
                yield f"{path}[{key!r}]", item
    elif fields := getattr(container, "_fields", None):
        for field, item in zip(fields, container, strict=False):
            yield f"{path}.{field}", item
    else:
        for i, item in enumerate(container):
            yield f"{path}[{i}]", item


def _names_in(code: types.CodeType) -> list[str]:
    """The globals and attributes that `code` and the functions in it mention, in order."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _names_in(constant)
    return names


def _is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in ("torch", "numpy", "scipy", "revstep")
