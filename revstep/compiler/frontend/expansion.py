"""Expands a call that has no rule into calls that have, through PyTorch's own decompositions.

The call is made on meta tensors, which have no values, under a dispatch mode. An operator that has
a rule is recorded, and any other is decomposed further. The step's trace keeps the call itself, so
this happens only when a new step is compiled. The first time, PyTorch spends a second or two on
imports, which is why the commonest calls have rules of their own.

A decomposition has the call's values, but need not have its gradient at a kink or where a term
overflows. So only the calls in `rules/decomposed.py` are expanded.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from revstep.compiler.frontend import primitives
from revstep.compiler.frontend.instructions import (
    Argument,
    Constant,
    Container,
    Input,
    Instruction,
    Trace,
)
from revstep.compiler.frontend.rules import registry
from revstep.core import functorch, torch_private
from revstep.core.errors import Unsupported
from revstep.core.specs import Spec

# Operators that are a call with a rule, under another name or with other parameters.
_EQUIVALENTS: dict[str, Callable[..., Any]] = {
    "aten::_to_copy": Tensor.to,
    "aten::linalg_cross": torch.linalg.cross,
    "aten::linalg_vector_norm": torch.linalg.vector_norm,
    "prims::convert_element_type": Tensor.to,
    "prims::sum": torch.sum,
}

# Operators that make a tensor of one value: that value, given their arguments.
_FACTORIES: dict[str, Callable[[Sequence[Any]], float]] = {
    "aten::scalar_tensor": lambda args: args[0],
    "aten::full": lambda args: args[1],
    "aten::zeros": lambda args: 0,
    "aten::ones": lambda args: 1,
}


def expand(trace: Trace, call: Instruction, operands: Sequence[int]) -> Trace:
    """The trace of one of `trace`'s calls. It begins with an input for each of these operands."""
    specs = [trace.instructions[number].spec for number in operands]
    if call.in_place or None in specs:
        raise Unsupported("it works in place, or has a number that is read at run time")
    try:
        with functorch.isolated():
            recorder = _Recorder(trace.device)
            inputs = {n: recorder.add_input(s) for n, s in zip(operands, specs, strict=True) if s}
            with recorder:
                result = call.run(inputs.__getitem__)
    except (RuntimeError, ValueError) as error:  # as when it reads a value
        raise Unsupported(f"its decomposition raised {type(error).__name__}") from None
    number = recorder.number(result)
    if recorder.instructions[number].spec != call.spec:
        raise Unsupported("its decomposition has another dtype or device")
    return trace._replace(instructions=tuple(recorder.instructions), results=(number,), leaves=0)


class _Recorder(torch_private.OwnDispatchMode):
    """Records operators as instructions. Each result that it hands back is new and contiguous."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.instructions: list[Instruction] = []
        self._device = device
        self._numbers: dict[Tensor, int] = {}  # tensors hash by identity
        self._shared: set[Tensor] = set()  # those that something else may be a view of

    def add_input(self, spec: Spec) -> Tensor:
        """A meta tensor that stands for the next operand."""
        source = Input("x", len(self.instructions))
        tensor = self._append(Instruction(source, spec=spec))
        self._shared.add(tensor)
        return tensor

    def number(self, tensor: Tensor) -> int:
        """The instruction for a tensor's present values."""
        if tensor not in self._numbers:
            raise Unsupported("its decomposition makes a tensor of constants")
        return self._numbers[tensor]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.name().partition(".")[0]
        if name in _FACTORIES:
            spec = self._spec(func(*args, **kwargs))
            value = Constant.of(_FACTORIES[name](args))
            return self._append(Instruction(primitives.full, (Constant.of(spec), value), spec=spec))
        function = _function_with_rule(name)
        if function is not None:
            return self._record_call(func, function, args, kwargs, in_place=name.endswith("_"))
        with self:
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if func.is_view:
            return self._record_views(args[0], func(*args, **kwargs))
        decomposition = torch_private.decomposition(func)
        if decomposition is None:
            raise Unsupported(f"it needs the operator {name}, which has no rule")
        with self:
            return decomposition(*args, **kwargs)

    def _record_call(
        self, operator: Any, function: Callable[..., Any], args: Any, kwargs: Any, *, in_place: bool
    ) -> Tensor:
        result = operator(*args, **kwargs)
        if not isinstance(result, Tensor):
            raise Unsupported(f"it needs {operator}, which has several results")
        if in_place and result in self._shared:
            raise Unsupported("its decomposition writes into a view")
        positional = tuple(map(self._argument, args))
        named = tuple((key, self._argument(value)) for key, value in kwargs.items())
        new = self._append(Instruction(function, positional, named, self._spec(result), in_place))
        if in_place:
            self._numbers[result] = self._numbers[new]
            return result
        if operator.is_view:
            self._shared.update((args[0], new))
        return new

    def _record_views(self, base: Tensor, views: Tensor | Sequence[Tensor]) -> Any:
        if not isinstance(views, Tensor):
            return [self._record_views(base, view) for view in views]
        if views.dtype != base.dtype:
            raise Unsupported("its decomposition views memory as another dtype")
        if views.is_conj() or views.is_neg():
            raise Unsupported("its decomposition makes a lazy conjugate")
        offset = int(views.storage_offset())
        window = primitives.Window(base.stride(), tuple(views.shape), views.stride(), offset)
        args = (self.number(base), Constant.of(window))
        new = self._append(Instruction(primitives.view, args, spec=self._spec(views)))
        self._shared.update((base, new))
        return new

    def _append(self, instruction: Instruction) -> Tensor:
        assert instruction.spec is not None
        tensor = torch.empty(instruction.spec.shape, dtype=instruction.spec.dtype, device="meta")
        self._numbers[tensor] = len(self.instructions)
        self.instructions.append(instruction)
        return tensor

    def _spec(self, tensor: Tensor) -> Spec:
        return Spec.of(tensor)._replace(device=self._device)

    def _argument(self, value: object) -> Argument:
        if isinstance(value, Tensor):
            return self.number(value)
        if isinstance(value, list | tuple):
            return Container(list, tuple(map(self._argument, value)))
        return Constant.of(value)


def _function_with_rule(operator: str) -> Callable[..., Any] | None:
    """The public function that an operator stands for, if that has a rule."""
    if operator in _EQUIVALENTS:
        return _EQUIVALENTS[operator]
    namespace, _, name = operator.partition("::")
    for function in registry.functions_named(name.removesuffix("_")):
        rule = registry.rules().get(function)
        if rule is not None and (namespace == "aten" or rule.pointwise):
            return function
    return None
