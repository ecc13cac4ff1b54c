"""Records work on the cells that a varying mask selects, as in `u[u < 0] *= -0.5`.

The length of a selection changes from step to step, so the trace computes on every cell instead:

    a = u[mask]           a = where(mask, u, 0)
    b = a * k             b = a * where(mask, k, 0)
    u[mask] = b           u = where(mask, b, u)

Whatever the other cells come to, a NaN included, meets a `where` on its way out. So does its
derivative on the way back. A selection can only go into pointwise calls, a sum or a mean of all of
it, and an assignment by an equal mask.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revstep.compiler.frontend import indexing, primitives
from revstep.compiler.frontend.call_checks import checked_results
from revstep.compiler.frontend.calls import TorchCall
from revstep.compiler.frontend.instructions import (
    Argument,
    Constant,
    Container,
    Instruction,
    function_name,
)
from revstep.compiler.frontend.trace_builder import TraceBuilder
from revstep.core.errors import Unsupported
from revstep.core.nested import map_call, tensors_in
from revstep.core.specs import Spec
from revstep.core.tensors import is_differentiable

_LENGTH_QUERIES = frozenset(
    {"shape", "size", "numel", "nelement", "__len__", "nbytes", "is_same_size"}
)

# These mean the same for an operand of no axes as for a field that is filled with it.
_BROADCASTING = re.compile(
    "[ri]?(add|sub|mul|div|truediv|pow)|m(in|ax)imum|where|lerp|[gl][te]|eq|ne"
)

# On integers these would raise for the zeros of the other cells.
_DIVIDING = re.compile("div|mod|remainder")


class _Selection(NamedTuple):
    tensor: Tensor  # held, so that its id is not reused
    mask: int  # the instruction of its mask
    number: int  # the one that computes it on every cell


class Selections:
    """The tensors of one call of a step that hold selected cells."""

    def __init__(self, builder: TraceBuilder) -> None:
        self._builder = builder
        self._selections: dict[int, _Selection] = {}  # by the id of the tensor

    def is_length_query(
        self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bool:
        """Whether a call that reads no values would tell how many cells a mask has selected."""
        if not self._selections or function_name(func) not in _LENGTH_QUERIES:
            return False
        return bool(self._among(tensors_in((*args, *kwargs.values()))))

    def takes(self, call: TorchCall) -> bool:
        """Whether a call is for `record`: it makes a selection, uses one, or assigns by a mask."""
        if self._selections and self._among(call.tensors):
            return True
        if call.name not in ("__getitem__", "__setitem__") or len(call.tensors) == 1:
            return False
        mask = self._mask(call)
        if mask is None or call.name == "__getitem__":
            return mask is not None
        # `indexing` has the fills by a bare mask, and PyTorch any values that must fit its count.
        field, key, value = call.args
        axes = getattr(value, "ndim", 0)
        if key is mask:
            return isinstance(value, Tensor) and 0 < axes <= field.ndim - mask.ndim
        return axes == 0

    def record(self, call: TorchCall, *, pointwise: bool, on_real_values: bool) -> None:
        """Make a call, and add its instructions."""
        mask = self._mask(call)
        if mask is not None and not on_real_values:  # two such masks could differ in their counts
            call.stand_ins[id(mask)] = torch.zeros_like(mask)
        call.run()
        is_unary = len(call.args) == 1 and not call.kwargs
        if mask is not None and call.in_place:
            self._assign(call, mask)
        elif mask is not None:
            self._select(call, mask)
        elif pointwise:
            self._apply(call)
        elif call.name in ("sum", "mean") and is_unary and call.result.dtype.itemsize >= 4:
            self._reduce(call)
        else:
            raise self.refusal()

    def refusal(self, why: str = "") -> Unsupported:
        """That of the current call."""
        return self._builder.unsupported(
            "on cells that a varying mask selects",
            why=why,
            hint="keep shapes fixed, and select with torch.where(mask, a, b)",
        )

    def _select(self, call: TorchCall, mask: Tensor) -> None:
        builder = self._builder
        field = self._indexed_part(call, mask)
        mask_number = builder.tensor(mask)
        number = self._masked(mask_number, builder.tensor(field), Spec.of(field))
        self._bind(call.result, mask_number, number)

    def _assign(self, call: TorchCall, mask: Tensor) -> None:
        builder = self._builder
        field = self._indexed_part(call, mask)
        mask_number = builder.tensor(mask)
        selection = self._selections.get(id(call.args[2]))
        if selection is None:
            value = builder.argument(call.args[2], arithmetic=True)
        else:
            self._check_fit(selection, mask_number, field.ndim - mask.ndim + 1)
            value = selection.number
        before = builder.tensor(field)
        after = builder.emit(primitives.fill_where, Spec.of(field), before, mask_number, value)
        builder.write(field, after)

    def _apply(self, call: TorchCall) -> None:
        """Record a pointwise call."""
        builder = self._builder
        (result,) = checked_results(builder, call)
        mask = self._among(call.tensors)[0].mask
        mask_spec = self._spec(mask)
        spec = Spec.of(result)._replace(shape=mask_spec.shape + result.shape[1:])
        if not result.is_floating_point() and _DIVIDING.search(call.name):
            raise self.refusal("it divides integers")

        def on_every_cell(value: object) -> object:
            if not isinstance(value, Tensor):
                return value
            number = self._operand(call, value, mask, spec)
            stand_in = torch.empty((), device="meta")
            builder.aliases.bind(stand_in, number)
            return stand_in

        whole = TorchCall(call.func, *map_call(on_every_cell, call.args, call.kwargs))
        args, kwargs = builder.arguments(whole, pointwise=True)
        number = builder.code.append(Instruction(call.func, args, kwargs, spec, call.in_place))
        self._bind(result, mask, number)

    def _operand(self, call: TorchCall, tensor: Tensor, mask: int, result: Spec) -> int:
        """The instruction for one of a pointwise call's tensors, on every cell."""
        axes = len(result.shape) - len(self._spec(mask).shape) + 1
        selection = self._selections.get(id(tensor))
        if selection is not None:
            self._check_fit(selection, mask, axes)
            return selection.number
        if tensor.ndim >= axes:
            raise self.refusal("another operand must fit their count")
        number = self._builder.tensor(tensor)
        if not is_differentiable(tensor):
            return number
        dtypes = {other.dtype for other in call.tensors if is_differentiable(other)}
        if len(dtypes) > 1 or call.kwargs or not _BROADCASTING.fullmatch(call.name.strip("_")):
            raise self.refusal("it takes another tensor too")
        return self._masked(mask, number, result._replace(dtype=tensor.dtype))

    def _reduce(self, call: TorchCall) -> None:
        builder = self._builder
        _, mask, number = self._selections[id(call.args[0])]
        cells, spec = self._spec(number), Spec.of(call.result)
        result = builder.emit(torch.sum, spec, self._masked(mask, number, cells))
        if call.name == "mean":
            count = builder.emit(torch.sum, spec, self._masked(mask, Constant.of(1), cells))
            result = builder.emit(torch.div, spec, result, count)
        builder.aliases.bind(call.result, result)

    def _mask(self, call: TorchCall) -> Tensor | None:
        """That of a call such as `u[mask]` or `u[mask, 0] = v`, if it varies."""
        if call.name not in ("__getitem__", "__setitem__"):
            return None
        key = call.args[1]
        mask, *rest = key if type(key) is tuple and key else (key,)
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool or not mask.ndim:
            return None
        if mask not in self._builder.aliases or self._among([call.args[0], mask]):
            return None
        is_plain = mask.device == call.args[0].device and indexing.is_basic(tuple(rest))
        return mask if is_plain else None

    def _indexed_part(self, call: TorchCall, mask: Tensor) -> Tensor:
        """The view that the mask alone selects from: for `u[mask, 0]`, `u[:, 0]`."""
        field: Tensor = call.args[0]
        if call.args[1] is mask:
            return field
        part = field[(slice(None),) * mask.ndim + call.args[1][1:]]
        aliases = self._builder.aliases
        if field not in aliases or not aliases.note_views("__getitem__", [field], [part]):
            raise self.refusal("it slices a constant or an expanded tensor too")
        return part

    def _check_fit(self, selection: _Selection, mask: int, axes: int) -> None:
        """Refuse a selection whose first axis would not line up with that of one by `mask`."""
        if selection.tensor.ndim != axes:
            raise self.refusal("their ranks differ")
        if not _are_equal(self._builder.code.instructions, selection.mask, mask):
            raise self.refusal("their masks may differ")

    def _masked(self, mask: int, value: Argument, spec: Spec) -> int:
        emit = self._builder.emit
        zeros = emit(primitives.full, spec, Constant.of(spec), Constant.of(0))
        return emit(primitives.fill_where, spec, zeros, mask, value)

    def _bind(self, tensor: Tensor, mask: int, number: int) -> None:
        self._builder.aliases.bind_selection(tensor)
        self._selections[id(tensor)] = _Selection(tensor, mask, number)

    def _among(self, tensors: list[Tensor]) -> list[_Selection]:
        return [self._selections[id(t)] for t in tensors if id(t) in self._selections]

    def _spec(self, number: int) -> Spec:
        spec = self._builder.code.instructions[number].spec
        assert spec is not None
        return spec


def _are_equal(code: list[Instruction], first: int, second: int) -> bool:
    """Whether two instructions make the same calls on the same inputs."""
    pending = [(first, second)]
    seen = set()
    while pending:
        pair = pending.pop()
        if pair[0] == pair[1] or pair in seen:
            continue
        seen.add(pair)
        a, b = code[pair[0]], code[pair[1]]
        if _without_operands(a) != _without_operands(b):
            return False
        pending += zip(a.operands(), b.operands(), strict=True)
    return True


def _without_operands(instruction: Instruction) -> Instruction:
    def blank(argument: Argument) -> Argument:
        if isinstance(argument, Container):
            return Container(argument.type, tuple(map(blank, argument.items)))
        return 0 if isinstance(argument, int) else argument

    kwargs = tuple((name, blank(argument)) for name, argument in instruction.kwargs)
    return instruction._replace(args=tuple(map(blank, instruction.args)), kwargs=kwargs)
