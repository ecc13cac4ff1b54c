"""Loops as `torch.library` operators, which `torch.compile` keeps whole.

A tape has no size that a compiler could know. So an operator keeps its run here, and returns a
one-byte ticket for it, which the compiled graph saves. The run goes when the ticket's memory does.
If the backward operator finds none for its ticket and inputs, it runs the forward pass again.
"""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from revstep import _nodes
from revstep._stepper import Leaves
from revstep.general.ambient import Randomness
from revstep.tape.store import Spec, Specs
from revstep.transforms import functions

# Of the tensors, and the integers, reals and text that go with them.
Implementation: TypeAlias = Callable[[Leaves, list[int], list[float], str], Leaves]

_F = TypeVar("_F", bound=Callable[..., Any])
_SETTINGS = "bool[] wanted, SymInt[] integers, float[] reals, str text"
_AUTOGRAD = ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")

_runs: dict[int, functions.Run] = {}  # by the address of the ticket
_local = threading.local()


def custom_op(name: str) -> Callable[[_F], _F]:
    """Make a function that calls `loop` or `scan` one operator for `torch.compile`.

    It then compiles with `fullgraph=True`. Outside the compiler it is the function itself.

    The function takes tensors, integers and floats, by position, and returns a tensor or a tuple of
    several. Every tensor that needs a gradient must be an argument, and it may draw no random
    numbers. To learn its results' shapes, the compiler calls it on zeros, with loops of one step.

    Args:
        name: The operator's name, as in "my_project::simulate".
    """
    parts = name.split("::") if isinstance(name, str) else []
    if len(parts) != 2 or not all(part.isidentifier() and part.isascii() for part in parts):
        raise ValueError(f"name must look like 'my_project::simulate', got {name!r:.60}")

    def checked(result: Any) -> Any:
        several = isinstance(result, tuple) and len(result) > 1
        if not all(isinstance(leaf, Tensor) for leaf in (result if several else [result])):
            raise TypeError(f"{name} must return a tensor, or a tuple of two or more")
        return result

    def decorate(function: _F) -> _F:
        def implementation(
            tensors: Leaves, ints: list[int], reals: list[float], kinds: str
        ) -> Leaves:
            sources: dict[str, Iterator[Any]] = {
                "t": iter(tensors),
                "i": iter(ints),
                "f": iter(reals),
            }
            result = checked(function(*(next(sources[kind]) for kind in kinds)))
            return tuple(result) if isinstance(result, tuple) else (result,)

        operator = define(name, implementation, _shapes_by_running(implementation))

        @functools.wraps(function)
        def wrapper(*args: Any) -> Any:
            if not torch.compiler.is_compiling():
                return checked(function(*args))
            kinds = [
                "t" if isinstance(a, Tensor) else "i" if isinstance(a, int) else "f" for a in args
            ]
            groups = [[a for a, k in zip(args, kinds, strict=True) if k == kind] for kind in "tif"]
            results = call(operator, groups[0], groups[1], groups[2], "".join(kinds))
            return results[0] if len(results) == 1 else tuple(results)

        return cast(_F, wrapper)

    return decorate


def call(
    operator: Any, tensors: list[Tensor], integers: list[int], reals: list[float], text: str
) -> list[Tensor]:
    wanted = [tensor.requires_grad for tensor in tensors] if torch.is_grad_enabled() else []
    results: list[Tensor] = operator(tensors, wanted, integers, reals, text)
    return results[:-1]


def define(name: str, implementation: Implementation, shapes: Implementation) -> Any:
    """An operator whose results are the implementation's, then the ticket."""

    def start(tensors: Sequence[Tensor], wanted: list[bool], *settings: Any) -> Any:
        def checked(leaves: Leaves) -> Leaves:
            randomness = Randomness(leaf.device for leaf in leaves)
            before = randomness.get()
            with torch.set_grad_enabled(bool(wanted)):
                results = implementation(leaves, *settings)
            if not all(map(torch.equal, before, randomness.get())):
                raise RuntimeError(f"{name} draws random numbers; draw them first, and pass them")
            _refuse_captures(name, results, leaves)
            return results

        return functions.start(checked, tuple(tensors), tuple(wanted or [False] * len(tensors)))

    def forward(tensors: list[Tensor], wanted: list[bool], *settings: Any) -> list[Tensor]:
        with _with_autograd():
            results, run = start(tensors, wanted, *settings)
        ticket = torch.zeros(1, dtype=torch.uint8, device="cpu")
        if any(wanted):
            _runs[ticket.data_ptr()] = run
            weakref.finalize(ticket.untyped_storage(), _runs.pop, ticket.data_ptr(), None)
        return [*map(_fresh, results), ticket]

    def backward(
        tensors: list[Tensor], ticket: Tensor, bars: list[Any], wanted: list[bool], *settings: Any
    ) -> list[Tensor]:
        with _with_autograd():
            run = _runs.pop(ticket.data_ptr(), None)
            if run is None or not functions.serves(run, tuple(tensors), tuple(wanted)):
                run = start(tensors, wanted, *settings)[1]
            pairs = itertools.compress(zip(tensors, run.reverse(tuple(bars)), strict=True), wanted)
        return [t.new_zeros(t.shape) if g is None else _fresh(g) for t, g in pairs]

    def define_one(suffix: str, arguments: str, function: Callable[..., Any]) -> Any:
        schema = f"(Tensor[] tensors, {arguments}{_SETTINGS}) -> Tensor[]"
        return torch.library.custom_op(name + suffix, function, mutates_args=(), schema=schema)

    operator = define_one("", "", forward)
    adjoint = define_one("_backward", "Tensor ticket, Tensor?[] cotangents, ", backward)
    operator.register_fake(
        lambda tensors, wanted, *settings: [
            *shapes(tuple(tensors), *settings),
            torch.empty(1, dtype=torch.uint8, device="cpu"),
        ]
    )
    adjoint.register_fake(
        lambda tensors, ticket, bars, wanted, *settings: [
            t.new_empty(t.shape) for t in itertools.compress(tensors, wanted)
        ]
    )

    def setup(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        ctx.save_for_backward(*inputs[0], output[-1])
        ctx.settings = inputs[1:]
        ctx.set_materialize_grads(False)

    def gradients(ctx: Any, bars: list[Tensor | None]) -> tuple[Any, ...]:
        (*tensors, ticket), wanted = ctx.saved_tensors, list(ctx.needs_input_grad[0])
        found = iter(adjoint(tensors, ticket, bars[:-1], wanted, *ctx.settings[1:]))
        nothing: list[object] = [[] if setting == [] else None for setting in ctx.settings]
        return [next(found) if flag else None for flag in wanted], *nothing

    operator.register_autograd(gradients, setup_context=setup)
    return operator


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


@contextlib.contextmanager
def _with_autograd() -> Iterator[None]:
    """An operator's body runs beneath autograd, which the steppers need."""
    native: Any = torch._C
    excluded = native._dispatch_tls_local_exclude_set()
    for key in _AUTOGRAD:
        excluded = excluded.remove(getattr(native.DispatchKey, key))
    with native._ForceDispatchKeyGuard(native._dispatch_tls_local_include_set(), excluded):
        yield


def _refuse_captures(name: str, results: Leaves, arguments: Leaves) -> None:
    for node in _nodes.upstream(result.grad_fn for result in results):
        if hasattr(node, "variable") and not any(node.variable is leaf for leaf in arguments):
            raise RuntimeError(
                f"{name} uses a tensor of shape {tuple(node.variable.shape)} that requires a "
                "gradient and is not among its arguments; pass it as one, or detach it"
            )


def wants_shapes_only() -> bool:
    return getattr(_local, "shapes_only", False)


def _shapes_by_running(implementation: Implementation) -> Implementation:
    def on_zeros(specs: Specs, *settings: Any) -> Specs:
        _local.shapes_only = True
        try:
            with unset_fake_temporarily(), disable_proxy_modes_tracing(), _with_autograd():
                zeros = tuple(spec.stack(1)[0].zero_() for spec in specs)
                return tuple(map(Spec.of, implementation(zeros, *settings)))
        finally:
            _local.shapes_only = False

    def shapes(tensors: Leaves, integers: list[int], reals: list[float], text: str) -> Leaves:
        specs = tuple(Spec(tuple(map(int, t.shape)), t.dtype, t.device) for t in tensors)
        results = on_zeros(specs, list(map(int, integers)), reals, text)
        return tuple(torch.empty(s.shape, dtype=s.dtype, device=s.device) for s in results)

    return shapes
