"""A trace: one call of a step, as a straight-line program of PyTorch calls.

Instructions are numbered from 0, and each defines one value, which later ones name by that number.
No view or write in place is left implicit, so any instruction can be run again in PyTorch, alone.
A trace is hashable and holds no tensor: it is the key of the compiler's caches.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from revstep.compiler.frontend import primitives
from revstep.core.specs import Leaves, Spec

# "param" is a tensor that is the same at every step, and "scalar" a Python number that kernels read
# at run time. An "object" is other run-time data: listed points, or the pattern of a sparse matrix.
# "noise" is the result of a draw that has been taken out of the trace.
InputKind: TypeAlias = Literal["state", "x", "param", "scalar", "object", "noise"]


class Input(NamedTuple):
    """One of the values that a trace is given. Each kind is numbered from 0."""

    kind: InputKind
    number: int


class Constant(NamedTuple):
    """An argument that is part of the trace.

    Its type keeps 1, 1.0 and True apart. A float or a complex number is held as its `repr`, so that
    0.0 differs from -0.0 and NaN equals itself.
    """

    type: type
    content: Any

    @classmethod
    def of(cls, value: object) -> "Constant":
        """The constant that stands for a hashable value."""
        return cls(type(value), repr(value) if type(value) in (float, complex) else value)

    @property
    def value(self) -> Any:
        """The value that it stands for."""
        return self.type(self.content) if self.type in (float, complex) else self.content


INTEGER = (Constant(type, int),)


class Container(NamedTuple):
    """An argument that is a tuple, a list, a slice or a complex number, made of other arguments."""

    type: type
    items: tuple["Argument", ...]


# An int is the number of an earlier instruction.
Argument: TypeAlias = int | Constant | Container
Keywords: TypeAlias = tuple[tuple[str, Argument], ...]

# From the number of an instruction to its value.
Lookup: TypeAlias = Callable[[int], Any]


class Instruction(NamedTuple):
    """An input of the step, or one call.

    Attributes:
        func: The input; or PyTorch's function, as a mode is handed it; or one of `primitives`.
        args: The call's positional arguments. A scalar that is an integer has `INTEGER` here.
        kwargs: Its keyword arguments.
        spec: Of its result. None unless that is one tensor.
        in_place: Whether the call changes its first argument. The instruction's value is then the
            changed tensor, and the operand keeps its old value.
        body: For a custom Function or a script, its own trace, or as a clause, why it has none.
        linked: For a loop in a step that has such calls, its bodies, in which they have theirs.
    """

    func: Callable[..., Any] | Input
    args: tuple[Argument, ...] = ()
    kwargs: Keywords = ()
    spec: Spec | None = None
    in_place: bool = False
    body: "Body | str | None" = None
    linked: "tuple[Trace, ...]" = ()

    @property
    def input(self) -> Input | None:
        """The input that this is, or None for a call."""
        return self.func if isinstance(self.func, Input) else None

    @property
    def scalar_type(self) -> type | None:
        """For an input of kind "scalar", whether it is an `int` or a `float`."""
        if self.input is None or self.input.kind != "scalar":
            return None
        return int if self.args else float

    @property
    def name(self) -> str:
        """The function's name, without underscores around it, or the input's kind."""
        if isinstance(self.func, Input):
            return self.func.kind
        return function_name(self.func).strip("_")

    def operands(self) -> Iterator[int]:
        """The numbers of the instructions that this one reads."""
        for argument in self.args:
            yield from _operands(argument)
        for _, argument in self.kwargs:
            yield from _operands(argument)

    def arguments(
        self, lookup: Lookup, join: Callable[[Any, Any], Any] = complex
    ) -> tuple[list[Any], dict[str, Any]]:
        """The call's args and kwargs, with `lookup(number)` in the place of each operand.

        `join` makes a complex number of two such values.
        """
        args = [_resolve(argument, lookup, join) for argument in self.args]
        kwargs = {key: _resolve(argument, lookup, join) for key, argument in self.kwargs}
        return args, kwargs

    def renumbered(self, new: Callable[[int], int]) -> "Instruction":
        """The same, with `new(number)` in the place of each operand's number."""
        args = tuple(_renumbered(argument, new) for argument in self.args)
        kwargs = tuple((key, _renumbered(argument, new)) for key, argument in self.kwargs)
        return self._replace(args=args, kwargs=kwargs)

    def has_complex_number(self) -> bool:
        """Whether one of its arguments is a Python complex number."""
        given = (*self.args, *(argument for _, argument in self.kwargs))
        return any(not isinstance(a, int) and a.type is complex for a in given)

    def run(self, lookup: Lookup) -> Any:
        """Make the call in PyTorch, and return its value. No operand is changed."""
        assert not isinstance(self.func, Input)
        args, kwargs = self.arguments(lookup)
        if not self.in_place:
            return self.func(*args, **kwargs)
        args[0] = primitives.writable_copy(args[0], [*args, *kwargs.values()])
        self.func(*args, **kwargs)
        return args[0]

    def prepared(self) -> Callable[[Lookup], Any]:
        """`run`, made quicker for many calls: its constant arguments are worked out only once."""
        func = self.func
        places = [(i, number) for i, number in enumerate(self.args) if isinstance(number, int)]
        if isinstance(func, Input) or self.in_place or len(places) < len(list(self.operands())):
            return self.run
        template, kwargs = self.arguments(lambda number: None)

        def run(lookup: Lookup) -> Any:
            args = template.copy()
            for place, number in places:
                args[place] = lookup(number)
            return func(*args, **kwargs)

        return run


class Trace(NamedTuple):
    """A whole step.

    Attributes:
        instructions: The leaves of the state come first, and then those of x.
        results: The numbers of the leaves of the next state, and then those of y.
        leaves: How many leaves the state has.
        dtype: Of the state's largest float32 or float64 leaf, or of the parts of a complex one.
            Kernels compute in it.
        device: Of that leaf. Kernels run there.
    """

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]
    leaves: int
    dtype: torch.dtype
    device: torch.device

    def run(self, inputs: Mapping[str, Sequence[Any]]) -> Leaves:
        """Its results in PyTorch, from the values of its inputs, by kind and then by number."""
        values: list[Any] = []
        for instruction in self.instructions:
            if instruction.input is not None:
                values.append(inputs[instruction.input.kind][instruction.input.number])
            else:
                values.append(instruction.run(values.__getitem__))
        return tuple(values[number] for number in self.results)


class Body(NamedTuple):
    """What a script computes, or a custom Function, forward and backward.

    Attributes:
        trace: Its state is the operands, its x any cotangents, and its results the call's.
        operands: Their places among the instruction's operands. The others are constants.
        cotangents: By a Function's result, the number of its cotangent, if it is differentiable.
        gradients: By a Function's operand, the number of its gradient, if it is given one.
    """

    trace: Trace
    operands: tuple[int, ...]
    cotangents: tuple[int | None, ...] = ()
    gradients: tuple[int | None, ...] = ()


def ancestors(trace: Trace, roots: Iterable[int], through: Collection[int]) -> list[int]:
    """`roots` and what they read, in order, following only the operands of those in `through`."""
    found: set[int] = set()
    pending = list(roots)
    while pending:
        number = pending.pop()
        if number not in found:
            found.add(number)
            if number in through:
                pending += trace.instructions[number].operands()
    return sorted(found)


def function_name(func: Any) -> str:
    """The name of a function that a mode is handed. For a property's getter, the property's."""
    name: str = getattr(func, "__name__", "a call")
    return func.__self__.__name__ if name == "__get__" else name


def _operands(argument: Argument) -> Iterator[int]:
    if isinstance(argument, int):
        yield argument
    elif isinstance(argument, Container):
        for item in argument.items:
            yield from _operands(item)


def _renumbered(argument: Argument, new: Callable[[int], int]) -> Argument:
    if isinstance(argument, Container):
        return Container(argument.type, tuple(_renumbered(item, new) for item in argument.items))
    return new(argument) if isinstance(argument, int) else argument


def _resolve(argument: Argument, lookup: Lookup, join: Callable[[Any, Any], Any]) -> Any:
    if isinstance(argument, int):
        return lookup(argument)
    if isinstance(argument, Constant):
        return argument.value
    items = [_resolve(item, lookup, join) for item in argument.items]
    if argument.type is complex:
        return join(*items)
    return slice(*items) if argument.type is slice else argument.type(items)
