"""The walk of a snapshot: what it reads of each kind of object, and where it goes from there."""

import datetime
import enum
import functools
import io
import itertools
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from revstep.core import torch_private
from revstep.eager.python_state import layouts, libraries, readers
from revstep.eager.python_state.attributes import Attributes, Namespace
from revstep.eager.python_state.findings import Findings
from revstep.eager.python_state.layouts import Layout
from revstep.eager.python_state.readers import ATOMS
from revstep.eager.python_state.variables import Variables

# So many bytes of an array cost as much to read as one item of a list.
_BYTES_PER_ITEM = 256

# Guards outlive the call, so they hold only the hash of a longer run of values.
_GUARDED_ITEMS = 16

_BUILTIN_CALLABLES = (
    types.BuiltinFunctionType,
    types.MethodWrapperType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)

# Python calls a class's special methods without naming them, but these only if it makes one.
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_NEVER_CALLED = frozenset({*_CONSTRUCTORS, "__init_subclass__", "__annotate_func__"})

# What trusted libraries call on the objects that they are given.
_PROTOCOL = ("read", "readline", "write", "flush", "keys", "items")

# What calling a `torch.nn.Module` uses of its own internals.
_MODULE_TABLES = frozenset({*torch_private.MODULE_TABLES, *torch_private.MODULE_HOOK_TABLES})


class Walk:
    """Follows objects to their code, and its names to more objects.

    Args:
        lazy: Whether names come from lines as they run, and not from whole functions.
        item_budget: How many items of containers it may read. None for any number.
    """

    def __init__(self, *, lazy: bool, item_budget: int | None) -> None:
        self.findings = Findings()
        self.attributes = Attributes(self.findings)
        self.variables = Variables(self.findings, self.attributes, lazy=lazy)
        self._item_budget = item_budget
        self._classes: set[int] = set()  # the ids of those whose dicts have been read

    def run(self, *, give_up: bool = False) -> None:
        """Go on until nothing is new, or with `give_up`, until something cannot be read."""
        findings = self.findings
        with torch_private.disable_torch_function():
            while findings.pending or self.attributes.has_news():
                while findings.pending:
                    if give_up and (findings.opaque or not findings.complete):
                        return
                    self._visit(*findings.pending.pop())
                self.attributes.match()

    def mark_opaque(self, description: str) -> None:
        """Note that the step uses something whose state cannot be read."""
        self.attributes.mark_opaque(description)

    def _queue(self, label: str, values: list[Any]) -> None:
        self.findings.pending.append((label, values))

    def _visit(self, label: str, values: list[Any]) -> None:
        """Values are taken a class at a time, so that a long list costs no Python per item."""
        findings = self.findings
        classes = dict.fromkeys(map(type, values))
        if ATOMS.issuperset(classes):
            short = len(values) < _GUARDED_ITEMS
            findings.guard_values.append(values if short else hash(tuple(values)))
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
            for seen in new.keys() & findings.reached.keys():
                del new[seen]
            findings.reached |= new
            # The count tells which names are of one object.
            findings.guard_values += (cls, len(new))
            if new:
                self._visit_new(label, cls, list(new.values()))

    def _visit_new(self, label: str, cls: type, group: list[Any]) -> None:
        visit: Callable[[str, Any], None]
        if cls is types.FunctionType:
            visit = self._visit_function
        elif issubclass(cls, _BUILTIN_CALLABLES):
            visit = self._visit_builtin
        elif issubclass(cls, types.ModuleType):
            visit = self._visit_module
        elif issubclass(cls, type):
            visit = self._visit_class
        else:
            self._visit_instances(label, cls, group)
            return
        for value in group:
            visit(label, value)

    # Instances

    def _visit_instances(self, label: str, cls: type, group: list[Any]) -> None:
        layout = layouts.layout(cls)
        if not self._spend(cls, group):
            return
        if layout.opaque and "__call__" in layout.opaque_names and not layout.classes:
            for function in group:  # as Cython and NumPy make them
                self._visit_unread(label, function, getattr(function, "__module__", None))
            return
        if layout.opaque_names:
            self._note_opaque_instances(label, cls, layout, group)
        for reader in layout.readers:
            if cls is readers.CACHED_FUNCTION:
                self._read_caches(label, reader, group)
            else:
                self._queue(label, self.findings.read(label, functools.partial(reader, group)))
        if issubclass(cls, torch.Tensor) and is_lazy(group[0]):  # it has no shape yet
            self.mark_opaque(f"`{label}` (a lazy module's {cls.__name__})")
        elif issubclass(cls, torch.Tensor):
            self.findings.read_versions(label, group)
            self.findings.guard_values += [(t.dtype, t.is_nested or t.shape) for t in group]
        elif issubclass(cls, np.ndarray):
            bases = [array.base for array in group]
            self.attributes.add_namespace(Namespace({"base"}, lambda name: bases))
        if layout.get_dict is not None:
            dicts = list(map(layout.get_dict, group))
            self._read_instance_dicts(label, cls, dicts, library=layout.library)
        if layout.slots and not libraries.is_sharded_tensor(cls):
            self._read_slots(label, layout, group)
        for base in layout.classes:
            self._read_class_dict(base, library=layout.library)

    def _spend(self, cls: type, group: list[Any]) -> bool:
        """Take the size of `group` from the budget. False if there is not enough left."""
        if self._item_budget is None:
            return True
        size = len(group)
        if cls in (list, tuple, dict, set):
            size += sum(map(len, group))
        elif issubclass(cls, np.ndarray):
            size += sum(array.nbytes for array in group) // _BYTES_PER_ITEM
        if size > self._item_budget:
            self.findings.complete = False
            return False
        self._item_budget -= size
        return True

    def _note_opaque_instances(
        self, label: str, cls: type, layout: Layout, group: list[Any]
    ) -> None:
        description = f"`{label}` (a {cls.__name__})"
        self.attributes.add_opaque_names(layout.opaque_names, description)
        stream = issubclass(cls, io.IOBase) and any(map(readers.is_stream, group))
        iterator = layout.opaque and "__next__" in layout.opaque_names
        if stream or iterator:
            self.findings.opaque = description
            self.findings.consumes = True
        elif layout.opaque:
            self.mark_opaque(description)

    def _read_caches(self, label: str, reader: readers.Reader, functions: list[Any]) -> None:
        """Functions from `functools.cache`, each of which keeps its entries in a dict."""
        findings = self.findings
        parts = findings.read(label, functools.partial(reader, functions), cache=True)
        tables = [part for part in parts if type(part) is dict]
        findings.reached |= {id(table): table for table in tables}
        entries = findings.read(label, functools.partial(readers.read_dicts, tables), cache=True)
        self._queue(label, parts + entries)

    def _read_instance_dicts(
        self, label: str, cls: type, dicts: list[dict[str, Any]], *, library: bool
    ) -> None:
        keys: set[str] = set().union(*dicts)
        self.findings.read_attributes(label, dicts)
        if not keys:
            return
        namespace = Namespace(
            keys,
            lambda name: [found[name] for found in dicts if name in found],
            reflectable=not libraries.is_progress_bar(cls),
        )
        self.attributes.add_namespace(namespace)
        # Code that is not read uses these.
        unnamed = keys if library else set()
        if issubclass(cls, enum.Enum):
            unnamed = unnamed | {"_value_"}
        if issubclass(cls, torch.nn.Module):
            self.attributes.add_names(["forward"])
            unnamed = (unnamed - module_internals()) | _MODULE_TABLES
            if hooks := torch_private.global_module_hooks():
                self._queue("a global hook", hooks)
        if unnamed:
            self.attributes.follow_all(namespace, unnamed)

    def _read_slots(self, label: str, layout: Layout, group: list[Any]) -> None:
        def get(name: str) -> list[Any]:
            return [readers.slot_value(layout.slots[name], owner) for owner in group]

        for name in layout.slots:
            self.findings.read(f"{label}.{name}", functools.partial(get, name))
        namespace = Namespace(layout.slots.keys(), get)
        self.attributes.add_namespace(namespace)
        if layout.library:
            self.attributes.follow_all(namespace, layout.slots)

    # Classes and modules

    def _visit_class(self, label: str, cls: type) -> None:
        """A class as a value, which the step may call."""
        if libraries.is_trusted_class(cls):
            self._visit_unread(label, cls, cls.__module__)
            if cls is type:
                self.attributes.add_names(_CONSTRUCTORS)
            return
        # A Function's instances are autograd's nodes, which a step does not make.
        if layouts.layout(cls).opaque_names and not issubclass(cls, torch.autograd.Function):
            self.mark_opaque(f"`{cls.__qualname__}`")
        self._note_if_seeded(label, cls)
        if issubclass(cls, enum.Enum):  # calling it, or iterating over it, gives its members
            self._queue(label, list(cls.__members__.values()))
        if issubclass(cls, datetime.date):
            self.attributes.add_opaque_names(("now", "utcnow", "today"), "the date and time")
        self.attributes.add_names(_CONSTRUCTORS)
        for owner in (cls, type(cls)):
            layout = layouts.layout(owner)
            for base in layout.classes:
                self._read_class_dict(base, library=layout.library)

    def _read_class_dict(self, cls: type, *, library: bool) -> None:
        if id(cls) in self._classes:
            return
        self._classes.add(id(cls))
        members = vars(cls)
        self.findings.read_attributes(cls.__name__, [members])
        reflectable = not libraries.is_progress_bar(cls)
        namespace = Namespace(members.keys(), lambda name: [members[name]], reflectable)
        self.attributes.add_namespace(namespace)
        for name, member in members.items():
            if layouts.is_special(name):
                called_unnamed = name not in _NEVER_CALLED and hasattr(type(member), "__get__")
            else:
                called_unnamed = library or name in _PROTOCOL
            if called_unnamed:
                self._queue(name, [member])

    def _visit_module(self, label: str, module: types.ModuleType) -> None:
        members = vars(module)

        def get(name: str) -> list[Any]:
            return [self.findings.read_item(name, members, name)]

        if libraries.is_trusted(members.get("__name__")):
            self.attributes.add_namespace(Namespace(members.keys(), get, reflectable=False))
            return
        self.findings.read(label, lambda: [len(members)])
        # Reflection stops at a module that only a computed name has reached.
        reflectable = label in self.attributes.names or not self.attributes.reflects
        self.attributes.add_namespace(Namespace(members.keys(), get, reflectable))
        if "__getattr__" in members:
            self._queue(label, get("__getattr__"))

    # Functions

    def _visit_function(self, label: str, function: types.FunctionType) -> None:
        if libraries.is_harmless(function):
            return
        module = function.__globals__.get("__name__")
        if libraries.is_trusted(module):
            self._visit_unread(label, function, module)
            for cell in function.__closure__ or ():  # it may wrap a function of the user's
                self._queue(label, [readers.cell_contents(cell)])
            return
        self.findings.guard_values.append(function.__code__)
        self.findings.read(label, functools.partial(_function_parts, function))
        if function.__defaults__ or function.__kwdefaults__:
            defaults = [function.__defaults__, function.__kwdefaults__]
            self._queue(f"a default argument of {function.__name__}", defaults)
        if vars(function):
            self._read_instance_dicts(label, types.FunctionType, [vars(function)], library=False)
        self.variables.add_function(function)

    def _visit_builtin(self, label: str, function: Any) -> None:
        owner = function.__self__ if hasattr(function, "__self__") else function.__objclass__
        if isinstance(owner, type):  # an unbound method or a class method
            self.attributes.add_names([function.__name__])
            if owner not in readers.READERS or issubclass(owner, datetime.date):
                self._visit_unread(label, function, owner.__module__)
        elif function.__name__ != "__call__" and (module := getattr(function, "__module__", None)):
            self._visit_unread(label, function, module)
        else:  # a bound method
            self.attributes.add_names([function.__name__])
            self._queue(label, [owner])

    def _visit_unread(self, label: str, function: object, module: object) -> None:
        """A function or class whose code is not read: what is known of it must do."""
        if not libraries.is_pure(function, module):
            self.mark_opaque(f"`{getattr(function, '__name__', label)}`")
        elif libraries.is_reflective(function):
            self.attributes.add_names(["__dict__", *_CONSTRUCTORS])
        if libraries.may_draw(module):
            self._queue("np.random", [vars(np.random.mtrand)["_rand"]])
        self._note_if_seeded(label, function)

    def _note_if_seeded(self, label: str, function: object) -> None:
        if libraries.takes_a_seed(function):
            self.attributes.add_opaque_names([f"{label}()"], f"`{label}` with no seed")


@functools.cache
def module_internals() -> set[str]:
    """The attributes that every `torch.nn.Module` has."""
    return set(vars(torch.nn.Module()))


def _function_parts(function: types.FunctionType) -> list[Any]:
    return [function.__defaults__, function.__kwdefaults__, function.__code__, len(vars(function))]
