"""One PyTorch call that the tracer has intercepted, and what its name says about it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from revstep.compiler.frontend import primitives
from revstep.compiler.frontend.instructions import function_name
from revstep.core.nested import tensors_in

# These return a view if the layout allows, and otherwise a copy.
_RESHAPES = frozenset({"reshape", "reshape_as", "flatten"})
_MAKE_CONTIGUOUS = frozenset({"contiguous", "ravel"})

# They begin like `__iadd__`, and change nothing.
_READING_OPERATORS = frozenset({"__int__", "__invert__", "__index__", "__iter__"})

_CALLING = frozenset({primitives.apply_function, primitives.call_script})


class TorchCall:
    """A call that must run exactly once, whatever happens to the tracer meanwhile.

    Attributes:
        callee: What the user called: `func`, or the Function or script that it stands for.
        name: The function's own, as in "add_" or "__getitem__".
        tensors: The tensors among its arguments whose values it can use.
        in_place: Whether it changes a tensor that it is given.
        raised: Whether PyTorch raised an exception, which is then the user's to see.
        returned: Whether it has run, and has a `result`.
        stand_ins: By the id of a tensor among its arguments, another to run it on.
    """

    def __init__(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.func = func
        self.callee = args[0] if func in _CALLING else func
        self.name = function_name(func)
        self.set_arguments(args, kwargs)
        self.in_place = _is_named_in_place(self.name)
        if kwargs and (kwargs.get("out") is not None or kwargs.get("inplace")):
            self.in_place = True
        self.raised = False
        self.returned = False
        self.result: Any = None
        self.stand_ins: dict[int, Tensor] = {}

    def set_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Give it these arguments, in the place of any that it had."""
        self.args = args
        self.kwargs = kwargs
        self.tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        if self.name == "new_tensor":  # it takes only the dtype and device of its first
            del self.tensors[0]

    def run(self) -> Any:
        """Make the call."""
        args, kwargs = self.args, self.kwargs
        if self.stand_ins:
            args = self._with_stand_ins(args)
            kwargs = {name: self._with_stand_ins(value) for name, value in kwargs.items()}
        try:
            self.result = self.func(*args, **kwargs)
        except BaseException:
            self.raised = True
            raise
        self.returned = True
        return self.result

    def give(self, result: Any) -> Any:
        """Give it a result that has been found in another way, and return that."""
        self.result = result
        self.returned = True
        return result

    def gives_values_and_indices(self) -> bool:
        """Whether it is `max` or `min` along an axis. Their other forms take only tensors."""
        if self.name not in ("max", "min"):
            return False
        arguments = (*self.args, *self.kwargs.values())
        return any(value is not None and not isinstance(value, Tensor) for value in arguments)

    def repeats_by_tensor(self) -> bool:
        """Whether it is a `repeat_interleave` whose counts are a tensor, and not one integer."""
        if self.name != "repeat_interleave":
            return False
        counts = self.args[1] if len(self.args) > 1 else self.kwargs.get("repeats")
        return not isinstance(counts, int)

    def reads_by_mask(self) -> bool:
        """Whether it is like `u[mask]`."""
        return self.name == "__getitem__" and any(t.dtype == torch.bool for t in self.tensors[1:])

    def is_query(self) -> bool:
        """Whether it reads no values, though other forms of it do or a layout decides it."""
        if self.name in ("__eq__", "__ne__"):  # as in `u == None`
            return self.args[1] is None or isinstance(self.args[1], str)
        if self.name == "type":
            return len(self.args) == 1 and not self.kwargs
        return self.name == "is_contiguous"

    def aliases_by_layout(self) -> bool:
        """Whether its operand's layout decides if the result is a view or a copy. It has run."""
        if self.name in _RESHAPES:
            return _long_axes(self.tensors[0]) != _long_axes(self.result)
        if self.name in _MAKE_CONTIGUOUS:
            return True
        if self.name == "clone" or self.name.endswith("_like"):
            return False
        return bool(
            self.kwargs.get("memory_format", torch.preserve_format) != torch.preserve_format
        )

    def _with_stand_ins(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._with_stand_ins, value))
        return self.stand_ins.get(id(value), value)


def _long_axes(tensor: Tensor) -> list[int]:
    """Adding or dropping axes of length 1 gives a view in any layout."""
    return [length for length in tensor.shape if length != 1]


@functools.cache
def _is_named_in_place(name: str) -> bool:
    if name.endswith("__"):
        return name.startswith(("__set", "__i")) and name not in _READING_OPERATORS
    return name.endswith("_")
