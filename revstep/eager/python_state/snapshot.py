"""Takes a snapshot of a step's Python state, and keeps a lazy one up to date during the call."""

import contextlib
import enum
import functools
import sys
import types
from collections.abc import Container, Iterator, Sequence
from typing import Any, cast

import torch

from revstep.core import cache
from revstep.eager.python_state.bytecode import ASSIGNED
from revstep.eager.python_state.objects import Walk
from revstep.eager.python_state.variables import Line

# Past this many items, following the call costs less than a static snapshot does.
_MOST_STATIC_ITEMS = 5000
_MOST_SEARCHED_ITEMS = 100_000

_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)

_COUNTS = (int, bool, str, types.NoneType, torch.Size, torch.dtype, torch.device)

# By the source of a step that needed a lazy snapshot: the lines that it ran last time.
_last_lines: cache.Table[list[tuple[types.CodeType, Line]]] = cache.Table(256)


class Allowed(enum.Enum):
    """Which lines a watched call may run."""

    ANYTHING = enum.auto()
    READABLE = enum.auto()  # those that use nothing opaque
    KNOWN = enum.auto()  # those that the snapshot has already followed


class Interrupted(BaseException):
    """Ends a watched call before a line that it must not run, past any handler in the step."""


class Snapshot:
    """The Python state that a step can reach. `roots` are the step and then its arguments.

    Make one with `of`, call the step under `watching`, and then ask for any `change`. Unless it is
    `lazy`, a snapshot stops at the first thing that it cannot read.

    Attributes:
        reached: The objects that it has read, by id.
        guard_values: The values and types that it has met, but not which objects they are. If
            two snapshots agree in these, their steps can read just the same.
    """

    def __init__(self, roots: Sequence[object], *, lazy: bool = False) -> None:
        self._step = roots[0]
        self._lazy = lazy
        self._walk = _start(roots, lazy=lazy, item_budget=None if lazy else _MOST_STATIC_ITEMS)
        self._walk.run(give_up=not lazy)
        self._findings = self._walk.findings
        self.reached = self._findings.reached
        self.guard_values = self._findings.guard_values

    @classmethod
    def of(cls, roots: Sequence[object]) -> "Snapshot":
        """A static snapshot if that can read everything, and otherwise a lazy one."""
        lines = _last_lines.get(_source(roots[0]))
        if lines is None:
            static = cls(roots)
            if static.is_whole():
                return static
        lazy = cls(roots, lazy=True)
        if not lines:
            return lazy
        for code, line in lines:
            lazy._walk.variables.add_line(code, line)
        lazy._walk.run()
        # This call may not run the old line that has come to reach something opaque.
        return cls(roots, lazy=True) if lazy.opaque else lazy

    @property
    def opaque(self) -> str | None:
        """The first thing in use whose state cannot be read, as a noun phrase."""
        return self._findings.opaque

    @property
    def consumes(self) -> bool:
        """Whether `opaque` is an iterator or a stream, which calling the step uses up."""
        return self._findings.consumes

    def is_whole(self) -> bool:
        """Whether it has read all that it has reached."""
        return self._findings.complete and self.opaque is None

    def library_calls(self) -> list[str]:
        """The names of the functions that it has reached. `guard_values` has only users' code."""
        reached = self.reached.values()
        return [cast(Any, value).__qualname__ for value in reached if type(value) in _FUNCTIONS]

    def tensors(self) -> list[torch.Tensor]:
        """The tensors that it has reached."""
        return _tensors_among(self.reached)

    def change(self, *, caches: bool = True, tensors: bool = True) -> str | None:
        """The first of `changes`, if there are any."""
        return next(iter(self.changes(caches=caches, tensors=tensors)), None)

    def changes(self, *, caches: bool = True, tensors: bool = True) -> list[str]:
        """The names of all that is no longer as it was.

        Without `caches`, new imports and new entries of `functools` caches are passed over. What
        the step did to those shows only in a second call, under a new snapshot. Without `tensors`,
        so are writes to tensors.
        """
        return self._findings.changes(caches=caches, tensors=tensors)

    def only_counted(self) -> bool:
        """Whether all that is new is integers, strings, shapes and the like, as in a count."""
        return all(map(_is_count, self._findings.new_values(unequal=True)))

    def stored_a_float(self) -> bool:
        """Whether a float is somewhere that it was not, even in the place of an equal one."""
        return float in map(type, self._findings.new_values(unequal=False))

    def attribute_names(self) -> Container[str]:
        """Those that the code which it has reached mentions, other than to assign them."""
        return {name for name, paths in self._walk.attributes.names.items() if paths != {ASSIGNED}}

    def reflects(self) -> bool:
        """Whether that code can also compute the name of an attribute."""
        return self._walk.attributes.reflects

    def watching(
        self, allowed: Allowed = Allowed.ANYTHING
    ) -> contextlib.AbstractContextManager[None]:
        """The context to call the step in. A line that is not `allowed` raises Interrupted."""
        return self._watching_lines(allowed) if self._lazy else contextlib.nullcontext()

    @contextlib.contextmanager
    def _watching_lines(self, allowed: Allowed) -> Iterator[None]:
        functions = self._walk.variables.functions
        bugs: list[Exception] = []  # ours: they are raised here, and not in the middle of the step

        def on_call(frame: types.FrameType, event: str, arg: object) -> Any:
            return on_line if id(frame.f_code) in functions or enclosing is not None else None

        def on_line(frame: types.FrameType, event: str, arg: object) -> Any:
            if event == "line" and id(frame.f_code) in functions and not bugs:
                try:
                    self._before_line(frame, allowed)
                except Exception as error:
                    bugs.append(error)
                    if allowed is not Allowed.ANYTHING:
                        raise Interrupted from None
            if enclosing is not None and (local := enclosing(frame, "call", None)) is not None:
                local(frame, event, arg)
            return on_line

        # If this loop is inside a watched step, that step's snapshot must see these lines too.
        outer = sys.gettrace()
        enclosing: Any = outer if getattr(outer, "__code__", None) is on_call.__code__ else None
        sys.settrace(on_call)
        try:
            yield
            if sys.gettrace() is not on_call:
                self._walk.mark_opaque("a debugger or tracer")
        except Interrupted:
            if not bugs:
                raise
        finally:
            # The outer tracer did not see this frame resume, so it must not see it return.
            sys._getframe().f_trace = None
            sys.settrace(outer)
        if bugs:
            raise bugs[0]
        _last_lines.put(_source(self._step), [] if self.opaque else self._walk.variables.lines())

    def _before_line(self, frame: types.FrameType, allowed: Allowed) -> None:
        line = self._walk.variables.new_line(frame)
        if line is None:
            return
        if allowed is Allowed.KNOWN:
            raise Interrupted
        self._walk.variables.add_line(frame.f_code, line)
        self._walk.run()
        if allowed is Allowed.READABLE and self.opaque is not None:
            raise Interrupted


def objects_in_reach(step: object, *args: object) -> dict[int, object]:
    """What any branch of a step names, by id, short of what is too large to search."""
    walk = _start((step, *args), lazy=False, item_budget=_MOST_SEARCHED_ITEMS)
    walk.run()
    return walk.findings.reached


def tensors_in_reach(step: object, *args: object) -> list[torch.Tensor]:
    """Those of `objects_in_reach` that are tensors."""
    return _tensors_among(objects_in_reach(step, *args))


def _is_count(value: Any) -> bool:
    return all(map(_is_count, value)) if type(value) is tuple else type(value) in _COUNTS


def _tensors_among(objects: dict[int, object]) -> list[torch.Tensor]:
    # `isinstance` would run a proxy's own code.
    return [cast(torch.Tensor, v) for v in objects.values() if issubclass(type(v), torch.Tensor)]


def _start(roots: Sequence[object], *, lazy: bool, item_budget: int | None) -> Walk:
    """A walk that has yet to visit a step and its arguments."""
    walk = Walk(lazy=lazy, item_budget=item_budget)
    step, *args = roots
    walk.findings.pending += [(f"args[{i}]", [arg]) for i, arg in enumerate(args)]
    walk.findings.pending.append(("step", [step]))
    return walk


def _source(step: Any) -> types.CodeType | type:
    """The same for steps that are made afresh from one piece of source."""
    while type(step) in (functools.partial, types.MethodType):
        step = step.func if type(step) is functools.partial else step.__func__
    return step.__code__ if type(step) is types.FunctionType else type(step)
