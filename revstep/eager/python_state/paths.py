"""The ways from a step and its arguments to the tensors that it used, to be followed again later.

An optimiser, `functional_call` or `.to()` may put another tensor where the step found one. So a
tensor is known by every path that leads to it: through globals, cells, attributes and containers.
Following them from the roots gives the tensors that the step would find now, or shows that it
might do something else.

What the step *captures* is fixed, so there the paths lead only to tensors and modules, and to the
places where those may come later. Its *arguments* are read at every call, so under those every path
is kept, and Python values compared. So they are under a variable that the step itself both assigns
and reads, as it does the key of a cache.
"""

import enum
import functools
import operator
import re
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from revstep.core import torch_private
from revstep.eager.python_state import bytecode, layouts, libraries, readers
from revstep.eager.python_state.objects import module_internals
from revstep.eager.python_state.snapshot import Snapshot

_Read: TypeAlias = Callable[[Any], Any]
_Check: TypeAlias = Callable[[Any], bool]

# A snapshot can go through these by a subscript or a name, and not count them as reached.
_PASSED_THROUGH = (list, tuple, dict, set, frozenset, np.ndarray, types.ModuleType)

# Even as arguments these are known by their identity, and what they hold counts as captured.
_SHARED = (type, types.ModuleType, types.BuiltinFunctionType, enum.Enum)

_DICTS = (dict, OrderedDict, defaultdict)

# A longer captured list of floats is a table, and is not searched for new tensors at every call.
_MOST_COEFFICIENTS = 16


class _Link(NamedTuple):
    """A value that is read from an earlier one. It must pass `check`, or be the value `same_as`."""

    parent: int
    read: _Read
    check: _Check | None
    same_as: int = 0


class Paths(NamedTuple):
    """Links, in an order in which they can be followed. Value 0 is the list of the roots.

    Attributes:
        links: Those for the values from 1 on.
        places: Which value each target is.
    """

    links: tuple[_Link, ...]
    places: tuple[int, ...]

    def follow(self, roots: Sequence[object]) -> list[Any] | None:
        """What stands in each target's place now. None if anything else on the way has changed."""
        values: list[Any] = [roots]
        try:
            for parent, read, check, same_as in self.links:
                value = read(values[parent])
                if not (value is values[same_as] if check is None else check(value)):
                    return None
                values.append(value)
        except (LookupError, AttributeError):
            return None
        return [values[place] for place in self.places]


def find(
    snapshot: Snapshot, roots: Sequence[object], captured: int, targets: Sequence[object]
) -> Paths | None:
    """The paths to `targets`, or None if one has none.

    The first `captured` roots are the step's own, and the rest its arguments. The snapshot is of a
    call that used the targets. Tensors among those may be replaced later, and others may not.

    The first root is the object of a method. Unless it can be told from a later one at its address,
    it counts as an argument.
    """
    with torch_private.disable_torch_function():
        search = _Search(snapshot, set(map(id, targets)))
        search.run(roots, captured)
    if not all(id(target) in search.found for target in targets):
        return None
    return search.pruned([search.found[id(target)] for target in targets])


class _Edge(NamedTuple):
    """A way on from an object.

    Attributes:
        read: Follows it.
        is_named: Whether the step's code could go this way without the snapshot noting its end.
        check: For a view that `read` makes, such as a `__dict__`. Its own edges are then `parts`.
        is_captured: Whether it leads out of the arguments, as to a function's globals.
        is_compared: Whether its value must stay as it is, though it is captured.
        is_variable: Whether it is a place where the user may later put a tensor or a module.
        is_argument: Whether its value counts as an argument, though its parent may be captured.
    """

    read: _Read
    is_named: bool = True
    check: _Check | None = None
    parts: Sequence["_Edge"] = ()
    is_captured: bool = False
    is_compared: bool = False
    is_variable: bool = False
    is_argument: bool = False


class _Search:
    """Breadth first, over the objects that a snapshot has reached.

    Attributes:
        found: By id, the number of the value that is each target.
    """

    def __init__(self, snapshot: Snapshot, targets: set[int]) -> None:
        self.found: dict[int, int] = {}
        self._reached = snapshot.reached
        self._names = snapshot.attribute_names()
        self._reflects = snapshot.reflects()
        self._counts = {label.rpartition(".")[2] for label in snapshot.changes(tensors=False)}
        self._cache_keys = _assigned_and_read(snapshot.reached.values()) - self._counts
        self._targets = targets
        self._links: list[_Link] = []
        self._values: list[Any] = []
        self._numbers: dict[tuple[int, bool], int] = {}  # by id, and whether under an argument
        self._opened: set[tuple[int, bool]] = set()  # the same, for `_visit_other_tensor`
        self._needed = {0}
        self._atoms: list[int] = []  # the captured ones, which are kept if their parents are
        self._variables: list[int] = []  # the captured ones that hold no tensor or module
        self._records: set[int] = set()  # the containers that no code names, and those in them
        self._pending: deque[tuple[int, bool]] = deque()

    def run(self, roots: Sequence[object], captured: int) -> None:
        self._values.append(roots)
        self._needed.add(self._add(0, len, functools.partial(operator.eq, len(roots)), None))
        for place, root in enumerate(roots):
            read = operator.itemgetter(place)
            is_argument = place >= captured or (place == 0 and not _has_identity(root))
            self._needed.add(self._visit(0, read, root, is_argument=is_argument))
        # A step gets at these by importing them, and by calling any module.
        for value in self._reached.values():
            if type(value) is types.ModuleType and not libraries.is_trusted(value.__name__):
                self._visit(0, functools.partial(_constant, value), value, is_argument=False)
        if any(issubclass(type(value), torch.nn.Module) for value in self._reached.values()):
            self._needed.add(self._visit(0, _global_hooks, _global_hooks(0), is_argument=False))
        while self._pending:
            number, is_argument = self._pending.popleft()
            for edge in self._edges(self._values[number]):
                self._take(number, edge, is_argument=is_argument)

    def pruned(self, places: list[int]) -> Paths:
        """Only the links that lead to something that is needed."""
        leading = defaultdict(list)
        for number, link in enumerate(self._links, 1):
            leading[number].append(link.parent)
            if link.check is None:
                leading[link.same_as].append(number)
                leading[number].append(link.same_as)
        kept: set[int] = set()
        pending = [*self._needed, *(self._links[number - 1].parent for number in self._variables)]
        while pending:
            if (number := pending.pop()) not in kept:
                kept.add(number)
                pending += leading[number]
        kept.update([number for number in self._atoms if self._links[number - 1].parent in kept])
        for number in set(self._variables) - kept:
            link = self._links[number - 1]
            self._links[number - 1] = link._replace(check=_is_plain_value, same_as=0)
            kept.add(number)
        renumbered = {old: new for new, old in enumerate(sorted(kept))}
        links = [self._links[number - 1] for number in sorted(kept - {0})]
        return Paths(
            tuple(
                link._replace(parent=renumbered[link.parent], same_as=renumbered[link.same_as])
                for link in links
            ),
            tuple(renumbered[place] for place in places),
        )

    def _take(self, parent: int, edge: _Edge, *, is_argument: bool) -> None:
        value = edge.read(self._values[parent])
        is_argument = edge.is_argument or (is_argument and not edge.is_captured)
        if edge.check is not None:
            view = self._add(parent, edge.read, edge.check, value)
            if is_argument or edge.is_variable:
                self._needed.add(view)
            for part in edge.parts:
                self._take(view, part, is_argument=is_argument)
        elif _is_atom(value):
            if is_argument or edge.is_compared:
                self._needed.add(self._visit(parent, edge.read, value, is_argument=True))
            elif edge.is_named or edge.is_variable:
                number = self._visit(parent, edge.read, value, is_argument=False)
                self._note_captured(number, edge)
        elif self._is_in_reach(value, edge):
            number = self._visit(parent, edge.read, value, is_argument=is_argument)
            if is_argument or edge.is_compared:
                self._needed.add(number)
            else:
                self._note_captured(number, edge)

    def _note_captured(self, number: int, edge: _Edge) -> None:
        """Keep the link to a captured value if a tensor could come in its place, or into it."""
        value = self._values[number]
        is_in_record = self._links[number - 1].parent in self._records
        if type(value) in (list, tuple, *_DICTS) and (is_in_record or not edge.is_named):
            self._records.add(number)  # such as a model's past losses, which keep growing
        if is_in_record:
            return
        has_fixed_length = type(value) in (list, tuple) and not self._counts  # it may be a log
        if edge.is_named and (_is_vacant(value) or type(value) in _DICTS or has_fixed_length):
            self._needed.add(number)
        elif edge.is_variable and _is_plain_value(value) and not issubclass(type(value), _SHARED):
            self._variables.append(number)

    def _is_in_reach(self, value: object, edge: _Edge) -> bool:
        if edge.is_compared or id(value) in self._reached or id(value) in self._targets:
            return True
        return edge.is_named and type(value) in _PASSED_THROUGH

    def _visit(self, parent: int, read: _Read, value: Any, *, is_argument: bool) -> int:
        if _is_atom(value):
            if is_argument or value is None:
                number = self._add(parent, read, _equal_to(value), value)
            else:  # a tensor in a number's place would silently get no gradient
                number = self._add(parent, read, _is_plain_value, value)
            self._atoms.append(number)
            return number
        is_tensor = issubclass(type(value), Tensor)
        key = (id(value), is_argument and not is_tensor)
        if is_tensor and (id(value) not in self._targets or key in self._numbers):
            return self._visit_other_tensor(parent, read, value, is_argument=is_argument)
        if key in self._numbers:
            return self._add(parent, read, None, value, self._numbers[key])

        check = self._check_for(value, is_argument=is_argument)
        number = self._numbers[key] = self._add(parent, read, check, value)
        if id(value) in self._targets:
            self.found[id(value)] = number
            self._needed.add(number)
        self._pending.append((number, is_argument and not _is_shared(value)))
        return number

    def _visit_other_tensor(
        self, parent: int, read: _Read, tensor: Tensor, *, is_argument: bool
    ) -> int:
        """One that is no target, or that has been found already. Its attributes may still count."""
        first = self._numbers.get((id(tensor), False))
        if first is None:
            number = self._add(parent, read, _is_tensor, tensor)
        else:
            number = self._add(parent, read, None, tensor, first)
        if (id(tensor), is_argument) not in self._opened:
            self._opened.add((id(tensor), is_argument))
            self._pending.append((number, is_argument))
        return number

    def _add(
        self, parent: int, read: _Read, check: _Check | None, value: object, same_as: int = 0
    ) -> int:
        self._links.append(_Link(parent, read, check, same_as))
        self._values.append(value)
        return len(self._links)

    def _check_for(self, value: Any, *, is_argument: bool) -> _Check:
        """Containers may be rebuilt, and so may arguments. Other objects must stay themselves."""
        cls = type(value)
        if issubclass(cls, Tensor):
            return _is_tensor
        if cls in (list, tuple):
            size = len(value)
            return lambda other: type(other) is cls and len(other) == size
        if cls in _DICTS and all(map(_is_atom, value)):
            keys = list(value)
            return lambda other: type(other) is cls and list(other) == keys
        if id(value) in self._targets or _is_shared(value):
            return _identical_to(value)
        if is_argument and cls is types.FunctionType:
            code = value.__code__
            return lambda other: type(other) is cls and other.__code__ is code
        if is_argument or issubclass(cls, dict | tuple | types.MethodType):
            return lambda other: type(other) is cls
        return _identical_to(value)

    def _edges(self, value: Any) -> Iterator[_Edge]:
        cls = type(value)
        if cls in (list, tuple):
            is_short = len(value) <= _MOST_COEFFICIENTS
            for place, item in enumerate(value):
                yield _Edge(
                    operator.itemgetter(place), is_variable=is_short and type(item) is float
                )
        elif cls in _DICTS and all(map(_is_atom, value)):
            for key in list(value):
                yield _Edge(operator.itemgetter(key), is_variable=True)
        elif cls is types.FunctionType:
            yield from self._function_edges(value)
        elif cls is types.BuiltinFunctionType or cls is types.MethodWrapperType:
            yield _Edge(operator.attrgetter("__self__"), is_named=False)
        elif issubclass(cls, types.ModuleType):
            if not libraries.is_trusted(value.__name__):
                yield _Edge(vars, check=_always, parts=self._attributes(vars(value)))
        elif issubclass(cls, type):
            if not libraries.is_trusted_class(value):
                yield _Edge(vars, check=_always, parts=self._attributes(vars(value)))
                yield _Edge(operator.attrgetter("__bases__"))
        else:
            yield from self._instance_edges(value)

    def _function_edges(self, function: types.FunctionType) -> Iterator[_Edge]:
        for place, name in enumerate(function.__code__.co_freevars):
            yield self._variable(functools.partial(_cell, place), name)
        scope = function.__globals__
        if libraries.is_trusted(scope.get("__name__")):
            return
        names = scope if id(scope) in self._reached else bytecode.uses(function.__code__).globals
        for name in list(names):
            if name in scope:
                yield self._variable(functools.partial(_global, name), name, is_captured=True)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                yield _Edge(operator.attrgetter(name))
        members = vars(function)
        yield _Edge(vars, check=_of_length(len(members)), parts=self._attributes(members))

    def _instance_edges(self, value: object) -> Iterator[_Edge]:
        layout = layouts.layout(type(value))
        for reader in layout.readers:
            size = len(reader([value]))
            parts = [_Edge(operator.itemgetter(place)) for place in range(size)]
            yield _Edge(functools.partial(_contents, reader), check=_of_length(size), parts=parts)
        # What those readers give only shows a change to one object. Another may lie otherwise.
        if issubclass(type(value), np.ndarray):
            yield _Edge(operator.attrgetter("strides"))
        elif type(value) in (np.void, memoryview):
            yield _Edge(operator.methodcaller("tobytes"))
        # Without a weak reference, only its fields tell it from a later object at its address.
        by_value = not _has_identity(value)
        if layout.get_dict is not None:
            members = layout.get_dict(value)
            compared: tuple[str, ...] = ()
            if issubclass(type(value), torch.nn.Module):
                compared = ("training", *torch_private.MODULE_TABLES, *hook_tables())
            parts = self._attributes(members, compared, by_value=by_value)
            # A new attribute could hide one of the class's.
            check = _of_length(len(members))
            is_variable = not issubclass(type(value), Tensor)
            yield _Edge(layout.get_dict, check=check, parts=parts, is_variable=is_variable)
        for name, member in layout.slots.items():
            read = functools.partial(readers.slot_value, member)
            yield self._attribute(read, name, by_value=by_value)
        if layout.classes:
            yield _Edge(type, is_captured=True)

    def _attributes(
        self, members: Mapping[str, Any], compared: Collection[str] = (), *, by_value: bool = False
    ) -> list[_Edge]:
        return [
            self._attribute(
                operator.itemgetter(name), name, by_value=by_value, is_compared=name in compared
            )
            for name in list(members)
        ]

    def _attribute(
        self, read: _Read, name: str, *, by_value: bool, is_compared: bool = False
    ) -> _Edge:
        is_named = name in self._names
        is_field = by_value and is_named and name not in self._counts
        may_be_computed = self._reflects and not (
            layouts.is_special(name) or name in module_internals()
        )
        return _Edge(
            read,
            is_named,
            is_compared=is_compared,
            is_variable=is_named or may_be_computed,
            is_argument=is_field or name in self._cache_keys,
        )

    def _variable(self, read: _Read, name: str, *, is_captured: bool = False) -> _Edge:
        is_argument = name in self._cache_keys
        return _Edge(read, is_captured=is_captured, is_variable=True, is_argument=is_argument)


def _assigned_and_read(reached: Iterable[Any]) -> set[str]:
    """The attributes, globals and cells that any branch of the user's functions uses both ways."""
    assigned, read = set(), set()
    for function in reached:
        if type(function) is not types.FunctionType or _is_shared(function):
            continue
        if function.__name__ in ("__init__", "__post_init__"):  # they assign to new objects
            continue
        uses = bytecode.uses(function.__code__)
        for names in (uses.attributes, uses.globals, uses.cells):
            for name, paths in names.items():
                if bytecode.ASSIGNED in paths:
                    assigned.add(name)
                if paths != {bytecode.ASSIGNED}:
                    read.add(name)
    return assigned & read


@functools.cache
def hook_tables() -> tuple[str, ...]:
    """The attributes in which any module keeps its forward and backward hooks."""
    return tuple(filter(re.compile(".*ward_(pre_)?hooks").fullmatch, module_internals()))


def _is_atom(value: object) -> bool:
    return type(value) in readers.ATOMS or issubclass(type(value), np.number | np.bool_)


def _is_vacant(value: Any) -> bool:
    """Whether it is what stands where tensors may come later: None, or an empty container."""
    return value is None or (type(value) in (list, tuple, *_DICTS) and not value)


def _has_identity(value: object) -> bool:
    """Whether a captured object is checked by a weak reference."""
    return type(value).__weakrefoffset__ != 0 and not issubclass(type(value), dict | tuple)


def _is_shared(value: Any) -> bool:
    """Whether an object is known by its identity alone, also as an argument."""
    cls = type(value)
    if cls is types.FunctionType:
        return libraries.is_trusted(value.__globals__.get("__name__"))
    if issubclass(cls, (*_SHARED, *readers.ATOMS, np.ufunc)):
        return True
    layout = layouts.layout(cls)
    return bool(layout.opaque_names) or not (layout.readers or layout.get_dict or layout.slots)


def _equal_to(value: object) -> _Check:
    cls = type(value)
    if issubclass(cls, float | complex | np.inexact):  # NaN is itself, and 0.0 is not -0.0
        text = repr(value)
        return lambda other: type(other) is cls and repr(other) == text
    return lambda other: type(other) is cls and other == value


def _identical_to(value: object) -> _Check:
    """It does not keep an object with attributes alive, as that may hold large tensors."""
    try:
        reference = weakref.ref(value)
    except TypeError:
        cls, identity = type(value), id(value)
        if _is_shared(value):
            return functools.partial(operator.is_, value)
        return lambda other: id(other) == identity and type(other) is cls
    return lambda other: other is reference() and other is not None


def _of_length(size: int) -> _Check:
    return lambda other: len(other) == size


def _always(value: object) -> bool:
    return True


def _is_tensor(value: object) -> bool:
    return issubclass(type(value), Tensor)


def _is_plain_value(value: object) -> bool:
    return not issubclass(type(value), (Tensor, torch.nn.Module))


def _constant(value: object, roots: object) -> object:
    return value


def _global_hooks(roots: object) -> object:
    return torch_private.global_module_hooks()


def _cell(place: int, function: Any) -> object:
    return readers.cell_contents(function.__closure__[place])


def _global(name: str, function: Any) -> object:
    return function.__globals__[name]


def _contents(reader: readers.Reader, value: object) -> list[Any]:
    return reader([value])
