"""Refuses the calls that a trace cannot repeat, by their function, operands or results."""

from torch import Tensor

from revstep.compiler.frontend import overrides
from revstep.compiler.frontend.calls import TorchCall
from revstep.compiler.frontend.trace_builder import TraceBuilder
from revstep.eager.observer import updated_running_mean

# The shapes of their results depend on values.
_DYNAMIC_SHAPES = frozenset(
    {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount"}
)
_INTO_AUTOGRAD = frozenset(
    {"grad", "backward", "requires_grad_", "detach_", "custom_function_call"}
    | {"_make_dual", "_unpack_dual", "__set__"}
)
_INTO_MEMORY = frozenset({"set_", "resize_", "resize_as_", "as_strided", "__deepcopy__"})


def check_function(builder: TraceBuilder, call: TorchCall) -> None:
    """Refuse a call that a trace cannot repeat, whatever its operands are."""
    name = call.name
    refusal = builder.unsupported
    if has_dynamic_shape(call):
        raise refusal(
            why="the shape of its result depends on values",
            hint="keep shapes fixed, and select with torch.where(mask, a, b)",
        )
    if name in _INTO_AUTOGRAD:
        raise refusal(why="it reaches into autograd")
    if name in _INTO_MEMORY:
        raise refusal(why="it reaches into a tensor's memory", hint="use slices, reshape or clone")
    if call.kwargs.get("out") is not None:
        raise refusal(why="it writes into `out`", hint="use the result that it returns")
    if updated_running_mean(call.func, call.args, call.kwargs) is not None:
        raise refusal(why="it updates its running statistics", hint="put it in eval mode")
    if name.startswith("_foreach"):
        raise refusal(why="it takes lists of tensors", hint="make one call for each tensor")


def has_dynamic_shape(call: TorchCall) -> bool:
    """Whether the values of any operands decide the shape of a call's result."""
    if call.name == "one_hot":
        classes = call.args[1] if len(call.args) > 1 else call.kwargs.get("num_classes")
        return not isinstance(classes, int) or classes < 0
    lone_where = call.name == "where" and len(call.args) + len(call.kwargs) == 1
    return call.name in _DYNAMIC_SHAPES or lone_where or call.repeats_by_tensor()


def check_classes(builder: TraceBuilder, call: TorchCall) -> None:
    """Refuse a call on a subclass that gives it another meaning."""
    for cls in map(type, call.tensors):
        if cls is not Tensor and overrides.overrides_calls(cls):
            raise builder.unsupported(
                f"on a {cls.__name__}, which has its own __torch_function__",
                hint=overrides.PLAIN_TENSORS_HINT,
            )


def checked_results(builder: TraceBuilder, call: TorchCall) -> list[Tensor]:
    """The tensors that a call has made or overwritten. Any other result is refused."""
    result = call.args[0] if call.in_place else call.result
    results = list(result) if isinstance(result, (tuple, list)) else [result]
    for value in results:
        if not isinstance(value, Tensor):
            raise builder.unsupported(
                why="it gives Python something that depends on the state or xs",
                hint="keep values in tensors, and branch with torch.where",
            )
        if not overrides.is_dense(value):
            raise builder.unsupported(why="its result is not a dense tensor")
    return results
