"""A snapshot of the Python state that a step can use, to tell whether calling it changed any.

A fused step is called once or twice, not once per step. A counter that only matters at step 100
does not show in those calls' operations, but its increment shows here.

The snapshot walks from the step and its arguments. Code can get at a global, a closure's cell or
an attribute only by naming it, so the walk follows just the names in the bytecode that it has
reached, or every attribute once that code uses reflection. Containers and arrays are read whole.
What cannot be read (an iterator, a clock, an extension's object) is reported as `opaque`.

An eager snapshot takes the names from whole functions, before the call. If that meets something
opaque or large, a lazy one is used instead. It follows the call with `sys.settrace`, and takes the
names from each line just before that line first runs. So a step pays nothing, and loses nothing,
for what it merely holds.
"""

import builtins
import contextlib
import datetime
import enum
import functools
import importlib.util
import io
import itertools
import operator
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
import torch

from revstep.core import torch_private
from revstep.core.tensors import version
from revstep.eager import bytecode, inspection
from revstep.eager.bytecode import Attribute, End, Path, Paths, Uses, Variable
from revstep.eager.inspection import ATOMS

# A line's number, and the values that its variable subscripts had when it ran.
_Line: TypeAlias = tuple[int, tuple[tuple[str, int | str], ...]]

# Past these, following the call costs less than an eager snapshot does.
_EAGER_FUNCTIONS, _EAGER_ITEMS, _ITEM_BYTES = 200, 5000, 256
_SEARCHED_ITEMS = 100_000

# An outline outlives the call, so it holds only the hash of a longer run of values.
_OUTLINED_ITEMS = 16

# The lines that each watched step ran last time.
_watched: dict[object, tuple[tuple[types.CodeType, _Line], ...]] = {}
_MOST_WATCHED = 256

_WHOLE: frozenset[Path] = frozenset({()})
_NO_PATHS: frozenset[Path] = frozenset()
_MISSING = object()
_SIZED = (list, tuple, dict, set, frozenset, np.ndarray)
_BUILTIN_FUNCTIONS = (types.BuiltinFunctionType, types.MethodWrapperType)
_DESCRIPTORS = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)

# Python calls a class's special methods without naming them, but these only if it makes one.
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_NEVER_CALLED = frozenset({*_CONSTRUCTORS, "__init_subclass__", "__annotate_func__"})

# What trusted libraries call on the objects that they are given.
_PROTOCOL = ("read", "readline", "write", "flush", "keys", "items")

_REFLECTION = frozenset({"__dict__", "__getattribute__", "__getstate__"})
_INTROSPECTION = frozenset({"__globals__", "__closure__", "__subclasses__", "cache_info"})

_MODULE_PARTS = frozenset(torch_private.MODULE_TABLES)
_MODULE_HOOKS = frozenset(torch_private.MODULE_HOOK_TABLES)


class Interrupted(BaseException):
    """Ends a watched call before a line that it must not run, past any handler in the step."""


class _Namespace(NamedTuple):
    """The attributes of some objects of one class, or of a class or a module."""

    keys: Collection[str]
    get: Callable[[str], list[Any]]  # the values of one attribute
    reflectable: bool = True


class Snapshot:
    def __init__(self, roots: Iterable[object], lazy: bool = False, search: bool = False) -> None:
        """An eager one gives up at the first thing that it cannot read, unless it is a `search`."""
        self.opaque: str | None = None  # the first thing in use whose state cannot be read
        self.consumes = False  # it is an iterator or a stream, so calling the step uses it up
        self.complete = True  # False if an eager snapshot left out something large
        self.reached: dict[int, object] = {}
        self.outline: list[object] = []  # the values and types met, but not which objects they are
        self._lazy, self._gives_up = lazy, not (lazy or search)
        self._checks: list[tuple[str, Callable[[], list[Any]], list[Any]]] = []
        self._cache_checks: set[int] = set()  # those of `functools` caches and of imports
        self._pending: list[tuple[str, list[Any]]] = []
        self._names: Paths = {}
        self._new_names: Paths = {}
        self._namespaces: list[_Namespace] = []
        self._new_namespaces: list[_Namespace] = []
        self._reflects = self._reflected = False
        self._guarded: dict[str, str] = {}  # attributes that would use an opaque object
        self._classes: set[int] = set()
        self._functions: dict[int, list[types.FunctionType]] = defaultdict(list)  # by code
        self._lines: dict[int, dict[_Line, types.CodeType]] = defaultdict(dict)  # run, by code
        self._uses: dict[int, dict[int, Uses]] = {}  # by code and line
        self._function_budget = _EAGER_FUNCTIONS
        self._item_budget = _SEARCHED_ITEMS if search else _EAGER_ITEMS
        step, *args = roots
        self._pending += [(f"args[{i}]", [arg]) for i, arg in enumerate(args)]
        self._pending.append(("step", [step]))
        self._step = step
        self._walk()

    @classmethod
    def of(cls, roots: tuple[object, ...]) -> "Snapshot":
        """A complete snapshot of a step and its arguments. Call the step under `watching`."""
        lines = _watched.get(_identity(roots[0]))
        if lines is None:
            eager = cls(roots)
            if eager.complete and eager.opaque is None:
                return eager
        lazy = cls(roots, lazy=True)
        for code, line in lines or ():
            lazy._note_line(code, line)
        lazy._walk()
        return cls(roots, lazy=True) if lines and lazy.opaque else lazy

    def change(self, caches: bool = True) -> str | None:
        """The name of something that is no longer as it was.

        Without `caches`, new imports and new entries of `functools` caches are passed over. What
        the step did to those shows only in a second call, under a new snapshot.
        """
        with torch_private.disable_torch_function():
            for index, (label, read, before) in enumerate(self._checks):
                if (caches or index not in self._cache_checks) and not _same(before, read()):
                    return label
        return None

    @contextlib.contextmanager
    def watching(self, allowed: str = "anything") -> Iterator[None]:
        """Raises Interrupted before a line that is not `allowed`: "readable" or "known" ones."""
        if not self._lazy:
            yield
            return

        def on_call(frame: types.FrameType, event: str, arg: object) -> Any:
            code = id(frame.f_code)
            return on_line if code in functions or enclosing is not None else None

        def on_line(frame: types.FrameType, event: str, arg: object) -> Any:
            if event == "line" and id(frame.f_code) in functions:
                self._before_line(frame, allowed)
            if enclosing is not None and (local := enclosing(frame, "call", None)) is not None:
                local(frame, event, arg)
            return on_line

        functions, outer = self._functions, sys.gettrace()
        # If this loop is inside a watched step, that step's snapshot must see these lines too.
        enclosing: Any = outer if getattr(outer, "__code__", None) is on_call.__code__ else None
        sys.settrace(on_call)
        try:
            yield
            if sys.gettrace() is not on_call:
                self._refuse("a debugger or tracer")
        finally:
            # The outer tracer did not see this frame resume, so it must not see it return.
            sys._getframe().f_trace = None
            sys.settrace(outer)
        if len(_watched) >= _MOST_WATCHED:
            _watched.clear()
        ran = ((code, line) for lines in self._lines.values() for line, code in lines.items())
        _watched[_identity(self._step)] = () if self.opaque else tuple(ran)

    def _before_line(self, frame: types.FrameType, allowed: str) -> None:
        code, number = frame.f_code, frame.f_lineno
        if (uses := self._uses[id(code)].get(number)) is None:
            return
        line = (number, _subscripts(frame, uses.subscripts) if uses.subscripts else ())
        if line in self._lines[id(code)]:
            return
        if allowed == "known":
            raise Interrupted
        self._note_line(code, line)
        self._walk()
        if allowed == "readable" and self.opaque is not None:
            raise Interrupted

    def _walk(self) -> None:
        """Follow objects to their code, and its names to more objects, until nothing is new."""
        with torch_private.disable_torch_function():
            while self._pending or self._new_names or self._new_namespaces:
                while self._pending:
                    if self._gives_up and (self.opaque or not self.complete):
                        return
                    self._visit(*self._pending.pop())
                self._look_up_names()

    def _look_up_names(self) -> None:
        names, self._new_names = self._new_names, {}
        spaces, self._new_namespaces = self._new_namespaces, []
        self._reflects |= not _REFLECTION.isdisjoint(names)
        if self._reflects and not self._reflected:
            self._reflected = True
            spaces, self._namespaces = self._namespaces + spaces, []
        for space in self._namespaces if names else ():
            self._follow_attributes(space, names)
        for space in spaces:
            if self._reflects and space.reflectable:
                public = (key for key in space.keys if not _is_special(key))
                self._follow_attributes(space, dict.fromkeys(public, _WHOLE))
            self._follow_attributes(space, self._names)
        self._namespaces += spaces
        for name in _INTROSPECTION.intersection(names):
            self._refuse(f"`{name}`")
        for name, description in self._guarded.items():
            computed = self._reflects and name.isidentifier() and name not in inspection.FILE_READS
            if computed or name in self._names:
                self._refuse(description)

    def _follow_attributes(self, space: _Namespace, names: Mapping[str, Iterable[Path]]) -> None:
        for name in sorted(names.keys() & space.keys, key=str):
            self._follow(name, space.get(name), names[name])

    def _follow(self, label: str, values: list[Any], paths: Iterable[Path]) -> None:
        for path in paths:
            if not path:
                self._pending.append((label, values))
            elif path[0] is not End.REBOUND:
                for value in values:
                    self._follow_path(label, value, path)

    def _follow_path(self, label: str, value: Any, path: Path) -> None:
        """Read no more of a container than its subscripts can get at."""
        for key in path:
            if type(value) is types.ModuleType and type(key) is Attribute:
                if key.name not in vars(value):
                    break
                label = key.name
                value = self._check(label, functools.partial(_item, vars(value), label))[0]
                continue
            if type(value) not in _SIZED or type(key) in (Variable, Attribute):
                break
            if key is End.SIZE:
                self.outline += self._check(label, functools.partial(_size, value))
                return
            if type(value) is np.ndarray:
                if type(key) is int and value.ndim and -len(value) <= key < len(value):
                    self._pending.append((label, [value[key, ...]]))
                    return
                break
            item = self._check(label, functools.partial(_item, value, key))[0]
            value, label = item, f"{label}[{key!r}]"
        self._pending.append((label, [value]))

    def _check(self, label: str, read: Callable[[], list[Any]], cache: bool = False) -> list[Any]:
        """Read something now, and again in `change`."""
        contents = read()
        if cache:
            self._cache_checks.add(len(self._checks))
        self._checks.append((label, read, contents))
        return contents

    def _refuse(self, description: str) -> None:
        if self._reflects:
            description = f"a computed attribute name, which could reach {description}"
        self.opaque = self.opaque or description

    def _name(self, names: Iterable[str], paths: Collection[Path] = _WHOLE) -> None:
        for name in names:
            known = self._names.setdefault(name, set())
            if not known.issuperset(paths):
                self._new_names.setdefault(name, set()).update(paths)
                known.update(paths)

    def _visit(self, label: str, values: list[Any]) -> None:
        """Values are taken a class at a time, so that a long list costs no Python per item."""
        classes = dict.fromkeys(map(type, values))
        if ATOMS.issuperset(classes):
            self.outline.append(values if len(values) < _OUTLINED_ITEMS else hash(tuple(values)))
            return
        for cls in classes:
            group = values
            if len(classes) > 1:
                chosen = map(operator.is_, map(type, values), itertools.repeat(cls))
                group = list(itertools.compress(values, chosen))
            if cls in ATOMS:
                self._visit(label, group)
                continue
            new = dict(zip(map(id, group), group, strict=True))
            for seen in new.keys() & self.reached.keys():
                del new[seen]
            self.reached |= new
            self.outline += (cls, len(new))  # the count tells which names are of one object
            if new:
                self._visit_new(label, cls, list(new.values()))

    def _visit_new(self, label: str, cls: type, group: list[Any]) -> None:
        if cls is types.FunctionType:
            visit: Callable[[str, Any], None] = self._function
        elif issubclass(cls, _BUILTIN_FUNCTIONS + _DESCRIPTORS):
            visit = self._builtin
        elif issubclass(cls, types.ModuleType):
            visit = self._module
        elif issubclass(cls, type):
            visit = self._class
        else:
            self._instances(label, cls, group)
            return
        for value in group:
            visit(label, value)

    def _instances(self, label: str, cls: type, group: list[Any]) -> None:
        layout = inspection.layout(cls)
        if not self._affordable(cls, group):
            return
        if layout.opaque and "__call__" in layout.opaque_names and not layout.classes:
            for function in group:  # as Cython and NumPy make them
                self._library_function(label, function, getattr(function, "__module__", None))
            return
        if layout.opaque_names:
            description = f"`{label}` (a {cls.__name__})"
            self._guarded |= dict.fromkeys(layout.opaque_names, description)
            stream = issubclass(cls, io.IOBase) and any(map(inspection.is_opaque_file, group))
            if stream or (layout.opaque and "__next__" in layout.opaque_names):
                self.opaque, self.consumes = description, True
            elif layout.opaque:
                self._refuse(description)
        is_cache = cls is inspection.CACHED_FUNCTION
        for read in layout.readers:
            contents = self._check(label, functools.partial(read, group), cache=is_cache)
            if is_cache:  # it keeps its entries in a dict
                tables = [part for part in contents if type(part) is dict]
                self.reached |= {id(table): table for table in tables}
                read_tables = functools.partial(inspection.layout(dict).readers[0], tables)
                contents = contents + self._check(label, read_tables, cache=True)
            self._pending.append((label, contents))
        if issubclass(cls, torch.Tensor):
            self._check(label, lambda: list(map(version, group)))
            self.outline += [(t.dtype, t.is_nested or t.shape) for t in group]
        elif issubclass(cls, np.ndarray):
            bases = [value.base for value in group]
            self._new_namespaces.append(_Namespace({"base"}, lambda name: bases))
        if layout.get_dict is not None:
            self._instance_dicts(label, cls, list(map(layout.get_dict, group)), layout.library)
        if layout.slots:
            self._slots(label, layout.slots, group, layout.library)
        for base in layout.classes:
            self._class_dict(base, layout.library)

    def _affordable(self, cls: type, group: list[Any]) -> bool:
        if self._lazy:
            return True
        size = len(group)
        if cls in (list, tuple, dict, set):
            size += sum(map(len, group))
        elif issubclass(cls, np.ndarray):
            size += sum(value.nbytes for value in group) // _ITEM_BYTES
        if size > self._item_budget:
            self.complete = False
            return False
        self._item_budget -= size
        return True

    def _instance_dicts(
        self, label: str, cls: type, dicts: list[dict[str, Any]], library: bool
    ) -> None:
        keys: set[str] = set().union(*dicts)
        if cls.__module__.startswith("revstep."):  # its caches decide nothing
            keys.discard("_derived")
        self._check_dicts(label, dicts)
        if not keys:
            return
        reflectable = not inspection.is_progress_bar(cls)
        space = _Namespace(keys, lambda name: [d[name] for d in dicts if name in d], reflectable)
        self._new_namespaces.append(space)
        unnamed = keys if library else set()
        if issubclass(cls, enum.Enum):
            unnamed = unnamed | {"_value_"}
        if issubclass(cls, torch.nn.Module):
            self._name(["forward"])
            unnamed = (unnamed - _module_internals()) | _MODULE_PARTS | _MODULE_HOOKS
            if hooks := torch_private.global_module_hooks():
                self._pending.append(("a global hook", hooks))
        self._follow_attributes(space, dict.fromkeys(unnamed, _WHOLE))

    def _slots(self, label: str, members: dict[str, Any], group: list[Any], library: bool) -> None:
        def get(name: str) -> list[Any]:
            return [inspection.slot(members[name], owner) for owner in group]

        for name in members:
            self._check(f"{label}.{name}", functools.partial(get, name))
        self._new_namespaces.append(space := _Namespace(members.keys(), get))
        if library:
            self._follow_attributes(space, dict.fromkeys(members, _WHOLE))

    def _check_dicts(self, label: str, dicts: list[Any]) -> None:
        """Note what each name is bound to, without looking into that."""
        chain = itertools.chain.from_iterable
        values = operator.methodcaller("values")
        self._check(label, lambda: [*chain(dicts), *chain(map(values, dicts))])

    def _class(self, label: str, cls: type) -> None:
        """A class as a value, which the step may call."""
        if inspection.is_trusted_class(cls):
            self._library_function(label, cls, cls.__module__)
            if cls is type:
                self._name(_CONSTRUCTORS)
            return
        # A Function's instances are autograd's nodes, which a step does not make.
        opaque = inspection.layout(cls).opaque_names and not issubclass(
            cls, torch.autograd.Function
        )
        if opaque:
            self._refuse(f"`{cls.__qualname__}`")
        self._guard_seed(label, cls)
        if issubclass(cls, datetime.date):
            self._guarded |= dict.fromkeys(("now", "utcnow", "today"), "the date and time")
        self._name(_CONSTRUCTORS)
        for owner in (cls, type(cls)):
            layout = inspection.layout(owner)
            for base in layout.classes:
                self._class_dict(base, layout.library)

    def _class_dict(self, cls: type, library: bool) -> None:
        if id(cls) in self._classes:
            return
        self._classes.add(id(cls))
        members = vars(cls)
        self._check_dicts(cls.__name__, [members])
        reflectable = not inspection.is_progress_bar(cls)
        space = _Namespace(members.keys(), lambda name: [members[name]], reflectable)
        self._new_namespaces.append(space)
        for name, member in members.items():
            if _is_special(name):
                implicit = name not in _NEVER_CALLED and hasattr(type(member), "__get__")
            else:
                implicit = library or name in _PROTOCOL
            if implicit:
                self._pending.append((name, [member]))

    def _module(self, label: str, module: types.ModuleType) -> None:
        members = vars(module)

        def get(name: str) -> list[Any]:
            return self._check(name, lambda: [members.get(name, _MISSING)])

        trusted = inspection.is_trusted(members.get("__name__"))
        if not trusted:
            self._check(label, lambda: [len(members)])
        named = label in self._names or not self._reflects
        self._new_namespaces.append(_Namespace(members.keys(), get, named and not trusted))
        if not trusted and "__getattr__" in members:
            self._pending.append((label, get("__getattr__")))

    def _builtin(self, label: str, function: Any) -> None:
        owner = getattr(function, "__objclass__", None) or function.__self__
        if isinstance(owner, type):  # an unbound method or a class method
            self._name([function.__name__])
            if not inspection.is_readable(owner) or issubclass(owner, datetime.date):
                self._library_function(label, function, owner.__module__)
        elif function.__name__ != "__call__" and (module := getattr(function, "__module__", None)):
            self._library_function(label, function, module)
        else:
            self._name([function.__name__])
            self._pending.append((label, [owner]))

    def _library_function(self, label: str, function: object, module: object) -> None:
        """One whose code is not read."""
        if not inspection.is_pure(function, module):
            self._refuse(f"`{getattr(function, '__name__', label)}`")
        elif inspection.is_reflective(function):
            self._name(["__dict__", *_CONSTRUCTORS])
        if inspection.may_draw(module):
            self._pending.append(("np.random", [vars(np.random.mtrand)["_rand"]]))
        self._guard_seed(label, function)

    def _guard_seed(self, label: str, function: object) -> None:
        if inspection.takes_a_seed(function):
            self._guarded[f"{label}()"] = f"`{label}` with no seed"

    def _function(self, label: str, function: types.FunctionType) -> None:
        module, code = function.__globals__.get("__name__"), function.__code__
        if inspection.is_harmless(function):
            return
        if inspection.is_trusted(module):
            self._library_function(label, function, module)
            for cell in function.__closure__ or ():  # it may wrap a function of the user's
                self._pending.append((label, _contents(cell)))
            return
        self.outline.append(code)
        parts = self._check(label, functools.partial(_function_parts, function))
        if any(defaults := parts[:2]):
            self._pending.append((f"a default argument of {function.__name__}", defaults))
        if vars(function):
            self._instance_dicts(label, types.FunctionType, [vars(function)], library=False)
        if self._lazy:
            for part in bytecode.nested(code):
                self._functions[id(part)].append(function)
                self._uses[id(part)] = bytecode.uses_by_line(part)
                for line in self._lines.get(id(part), ()):
                    self._use_line(function, part, line)
        elif self._function_budget:
            self._function_budget -= 1
            self._use(function, bytecode.uses(code))
        else:
            self.complete = False

    def _note_line(self, code: types.CodeType, line: _Line) -> None:
        self._lines[id(code)][line] = code
        for function in self._functions.get(id(code), ()):
            self._use_line(function, code, line)

    def _use_line(self, function: types.FunctionType, code: types.CodeType, line: _Line) -> None:
        number, subscripts = line
        self._use(function, bytecode.resolved(self._uses[id(code)][number], dict(subscripts)))

    def _use(self, function: types.FunctionType, uses: Uses) -> None:
        scope = function.__globals__
        for name, paths in uses.attributes.items():
            if not paths <= self._names.get(name, _NO_PATHS):
                self._name([name], paths)
        for name, paths in uses.globals.items():
            value = self._check(name, functools.partial(_item, scope, name))
            if value[0] is _MISSING:
                value = _item(vars(builtins), name)
            if value[0] is globals:
                self._pending.append(("globals()", [scope]))
            self._follow(name, value, paths)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if name in uses.cells:
                value = self._check(name, functools.partial(_contents, cell))
                self._follow(name, value, uses.cells[name])
        for name in sorted(uses.imports):
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name(name, scope.get("__package__"))
            for module in (name, name.partition(".")[0]):
                value = self._check(
                    module, functools.partial(_item, sys.modules, module), cache=True
                )
                self._pending.append((module, value))


def tensors_in_reach(step: object, *args: object) -> list[torch.Tensor]:
    """Those that any branch of a step names, short of what is too large for an eager snapshot."""
    reached = Snapshot((step, *args), search=True).reached.values()
    return [cast(torch.Tensor, v) for v in reached if issubclass(type(v), torch.Tensor)]


def _identity(step: Any) -> object:
    """The same for steps that are made afresh from one piece of source."""
    while type(step) in (functools.partial, types.MethodType):
        step = step.func if type(step) is functools.partial else step.__func__
    return step.__code__ if type(step) is types.FunctionType else type(step)


@functools.cache
def _module_internals() -> set[str]:
    return set(vars(torch.nn.Module()))


def _is_special(name: object) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


def _item(container: Any, key: object) -> list[Any]:
    try:
        return [container[key]]
    except (LookupError, TypeError):
        return [_MISSING]


def _subscripts(frame: types.FrameType, names: set[str]) -> tuple[tuple[str, int | str], ...]:
    scope = frame.f_locals
    values = ((name, scope.get(name, frame.f_globals.get(name))) for name in sorted(names))
    return tuple((name, cast(int | str, key)) for name, key in values if type(key) in (int, str))


def _function_parts(function: types.FunctionType) -> list[Any]:
    return [function.__defaults__, function.__kwdefaults__, function.__code__, len(vars(function))]


def _contents(cell: types.CellType) -> list[Any]:
    return [inspection.cell(cell)]


def _size(container: Any) -> list[Any]:
    return list(container.shape) if type(container) is np.ndarray else [len(container)]


def _same(before: list[Any], now: list[Any]) -> bool:
    if len(before) != len(now):
        return False
    different = itertools.compress(zip(before, now, strict=True), map(operator.is_not, before, now))
    return all(itertools.starmap(_equal_atoms, different))


def _equal_atoms(a: object, b: object) -> bool:
    if type(a) is not type(b) or type(a) not in ATOMS:
        return False
    return repr(a) == repr(b) if isinstance(a, float | complex) else a == b
