"""Loops as `torch.library` operators, which `torch.compile` and other tracers keep whole.

A tape has no size that a compiler could know. So an operator keeps its run here, and returns a
one-byte ticket for it, which the compiled graph saves. The run goes when the ticket's memory does.
If the backward operator finds none for its ticket and inputs, as when a saved-tensor hook has
copied the ticket, it runs the forward pass again. The ticket's value tells whether that is safe.

Under a transform or in forward mode, an operator gives way to the function that it stands for.
"""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeAlias, TypeVar, cast

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from revstep.core import autograd_nodes, functorch, torch_private, tracing
from revstep.core.backends import untraced
from revstep.core.specs import Leaves, Spec, Specs
from revstep.core.tensors import is_differentiable, version
from revstep.runtime import library, signature, vjp
from revstep.runtime.bindings import Bindings
from revstep.runtime.rng import Generators

# Of the tensors, and the integers, reals and text that go with them.
Implementation: TypeAlias = Callable[[Leaves, list[int], list[float], str], Leaves]

_F = TypeVar("_F", bound=Callable[..., Any])
_SETTINGS = "bool[] wanted, SymInt[] integers, float[] reals, str text"

_runs: dict[int, vjp.Pullback] = {}  # by the address of the ticket
_local = threading.local()


def custom_op(name: str) -> Callable[[_F], _F]:
    """Make a function that calls `loop` or `scan` one operator for `torch.compile`.

    It then compiles with `fullgraph=True`. Outside the compiler it is the function itself.

    The function takes its arguments by position: tensors, integers, floats, booleans, strings,
    dtypes and None, or tuples, lists and dicts of those. Any other kind breaks the graph. It
    returns a tensor or a tuple of several. Every tensor that needs a gradient must be an argument,
    and it may change no argument and draw no random numbers. To learn its results' shapes, the
    compiler calls it on zeros, with loops of one step.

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
            tensors: Leaves, ints: list[int], reals: list[float], text: str
        ) -> Leaves:
            args, autocast = signature.unpack(text, tensors, ints, reals)
            with contextlib.ExitStack() as stack:
                for kind, dtype in autocast:
                    stack.enter_context(torch.autocast(kind, dtype))
                result = checked(function(*args))
            return tuple(result) if isinstance(result, tuple) else (result,)

        operator = define(name, implementation, _shapes_by_running(implementation), function)

        @functools.wraps(function)
        def wrapper(*args: Any) -> Any:
            if tracing.wants_loop_operator():
                tensors: list[Tensor] = []
                ints: list[int] = []
                reals: list[float] = []
                text = signature.pack((args, _autocast()), tensors, ints, reals)
                if text is not None and tensors:
                    results = call(operator, tensors, ints, reals, text)
                    return results[0] if len(results) == 1 else tuple(results)
            return checked(untraced(function)(*args))

        return cast(_F, wrapper)

    return decorate


def _autocast() -> list[tuple[str, torch.dtype]]:
    """A compiled graph runs with autocast off, so the operator must bring its own."""
    kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    return [(kind, torch.get_autocast_dtype(kind)) for kind in kinds]


def call(
    operator: Any, tensors: list[Tensor], integers: list[int], reals: list[float], text: str
) -> list[Tensor]:
    wanted = [tensor.requires_grad for tensor in tensors] if torch.is_grad_enabled() else []
    results: list[Tensor] = operator(tensors, wanted, integers, reals, text)
    return results[:-1]


def define(name: str, implementation: Implementation, shapes: Implementation, root: object) -> Any:
    """An operator whose results are the implementation's, then the ticket.

    `root` leads to whatever the implementation captures.
    """
    loop = _LoopOperator(name, implementation, root)
    adjoint = library.define(
        f"{name}_backward",
        f"(Tensor[] tensors, Tensor ticket, Tensor?[] cotangents, {_SETTINGS}) -> Tensor[]",
        kernel=loop.backward,
        fake=lambda tensors, ticket, cotangents, wanted, *settings: [
            t.new_empty(t.shape) for t in itertools.compress(tensors, wanted)
        ],
        autograd=loop.backward_with_autograd,
        transformed=loop.refuse_higher_derivative,
    )
    return library.define(
        name,
        f"(Tensor[] tensors, {_SETTINGS}) -> Tensor[]",
        kernel=loop.forward,
        fake=lambda tensors, wanted, *settings: [*shapes(tuple(tensors), *settings), _ticket(0)],
        autograd=functools.partial(loop.forward_with_autograd, adjoint),
        transformed=loop.inlined,
    )


class _LoopOperator:
    """The kernels of one operator and of its backward operator."""

    def __init__(self, name: str, implementation: Implementation, root: object) -> None:
        self._name, self._implementation = name, implementation
        self._captures = _Captures(root)

    def forward(self, tensors: list[Tensor], wanted: list[bool], *settings: Any) -> list[Tensor]:
        with torch_private.with_autograd_keys(), self._captures.watched() as epoch:
            results, run = self._start(tensors, wanted, *settings)
        ticket = _ticket(epoch)
        if any(wanted):
            _runs[ticket.data_ptr()] = run
            weakref.finalize(ticket.untyped_storage(), _runs.pop, ticket.data_ptr(), None)
        return [*map(_fresh, results), ticket]

    def backward(
        self, tensors: list[Tensor], ticket: Tensor, bars: list[Any], wanted: list[bool], *rest: Any
    ) -> list[Tensor]:
        with torch_private.with_autograd_keys():
            find = _runs.get if torch_private.backward_retains_graph() else _runs.pop
            run = find(ticket.data_ptr(), None)
            if run is None or not run.serves(tuple(tensors), tuple(wanted)):
                if not self._captures.are_as_in(int(ticket)):
                    raise RuntimeError(
                        f"{self._name} must run again for this backward pass, and something that "
                        "it captures has been rebound or modified by an inplace operation; change "
                        "it after backward, or pass it as an argument"
                    )
                run = self._start(tensors, wanted, *rest)[1]
            pairs = itertools.compress(zip(tensors, run.reverse(tuple(bars)), strict=True), wanted)
        return [t.new_zeros(t.shape) if g is None else _fresh(g) for t, g in pairs]

    def inlined(self, tensors: list[Tensor], wanted: list[bool], *settings: Any) -> list[Tensor]:
        return [*self._implementation(tuple(tensors), *settings), _ticket(0)]

    def forward_with_autograd(
        self, adjoint: Any, beneath: Any, tensors: list[Tensor], wanted: list[bool], *settings: Any
    ) -> list[Tensor]:
        if _have_tangents(tensors):
            return self.inlined(tensors, wanted, *settings)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            # A graph may be run with other gradients wanted than it was traced with.
            wanted = [tensor.requires_grad for tensor in tensors]
        return list(_Differentiable.apply(beneath, adjoint, (wanted, *settings), *tensors))

    def backward_with_autograd(
        self, beneath: Any, tensors: list[Tensor], ticket: Tensor, bars: list[Any], *rest: Any
    ) -> list[Tensor]:
        sources = [*tensors, *(bar for bar in bars if bar is not None)]
        if _have_tangents(sources):
            self.refuse_higher_derivative()
        compute = functools.partial(beneath, tensors, ticket, bars, *rest)
        return list(_Final.apply(compute, self.refuse_higher_derivative, *sources))

    def refuse_higher_derivative(self, *args: object) -> NoReturn:
        raise NotImplementedError(
            f"the backward pass of the operator {self._name} cannot be transformed or "
            "differentiated; call the function outside torch.compile and other tracers for that"
        )

    def _start(
        self, tensors: list[Tensor], wanted: list[bool], *settings: Any
    ) -> tuple[Leaves, vjp.Pullback]:
        def checked(leaves: Leaves) -> Leaves:
            randomness = Generators(leaf.device for leaf in leaves)
            before, versions = randomness.get_states(), list(map(version, leaves))
            with torch.set_grad_enabled(bool(wanted)):
                results = self._implementation(leaves, *settings)
            if not all(map(torch.equal, before, randomness.get_states())):
                raise RuntimeError(
                    f"{self._name} draws random numbers; draw them first, and pass them"
                )
            if versions != list(map(version, leaves)):
                raise RuntimeError(f"{self._name} changes an argument in place; change a clone")
            _refuse_captures(self._name, results, leaves)
            return results

        return vjp.vjp(checked, tuple(tensors), tuple(wanted or [False] * len(tensors)))


class _Captures:
    """What a function captures. Its epoch, a byte, advances whenever any of that has changed."""

    def __init__(self, root: object) -> None:
        self._root, self._epoch = root, 0
        self._seen: tuple[Bindings, list[int]] | None = None

    def are_as_in(self, epoch: int) -> bool:
        if self._seen is None or epoch != self._epoch:
            return False
        bindings, versions = self._seen
        return bindings.are_current() and versions == list(map(version, bindings.tensors()))

    @contextlib.contextmanager
    def watched(self) -> Iterator[int]:
        """Around a call of the function. Gives the call's epoch."""
        if self.are_as_in(self._epoch):
            yield self._epoch
            return
        bindings, self._epoch = Bindings([self._root]), (self._epoch + 1) % 256
        yield self._epoch
        bindings.settle(set(map(id, bindings.tensors())))
        self._seen = bindings, list(map(version, bindings.tensors()))


class _Differentiable(torch.autograd.Function):
    """Joins an operator to its backward operator."""

    @staticmethod
    def forward(ctx: Any, beneath: Any, adjoint: Any, settings: Any, *tensors: Tensor) -> Leaves:
        results = beneath(list(tensors), *settings)
        ctx.save_for_backward(*tensors, results[-1])
        ctx.adjoint, ctx.settings = adjoint, settings[1:]
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *bars: Tensor | None) -> tuple[Tensor | None, ...]:
        (*tensors, ticket), wanted = ctx.saved_tensors, list(ctx.needs_input_grad[3:])
        found = iter(ctx.adjoint(tensors, ticket, list(bars[:-1]), wanted, *ctx.settings))
        return None, None, None, *(next(found) if flag else None for flag in wanted)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> NoReturn:
        raise NotImplementedError(
            "a loop's operator has no forward mode inside a compiled graph; open the dual level "
            "outside torch.compile"
        )


class _Final(torch.autograd.Function):
    """Results that depend on `sources`, and whose derivative is refused."""

    @staticmethod
    def forward(ctx: Any, compute: Any, refuse: Any, *sources: Tensor) -> Leaves:
        ctx.refuse = refuse
        return tuple(compute())

    @staticmethod
    def backward(ctx: Any, *bars: Tensor) -> None:
        ctx.refuse()


def _have_tangents(tensors: list[Tensor]) -> bool:
    return functorch.in_transform_or_forward_ad() and any(
        is_differentiable(t) and functorch.has_tangent(t) for t in tensors
    )


def _ticket(epoch: int) -> Tensor:
    return torch.full((1,), epoch, dtype=torch.uint8, device="cpu")


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _refuse_captures(name: str, results: Leaves, arguments: Leaves) -> None:
    for node in autograd_nodes.upstream(result.grad_fn for result in results):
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
            with (
                torch_private.without_fake_mode(),
                disable_proxy_modes_tracing(),
                torch_private.with_autograd_keys(),
            ):
                zeros = tuple(spec.stack(1)[0].zero_() for spec in specs)
                return tuple(map(Spec.of, implementation(zeros, *settings)))
        finally:
            _local.shapes_only = False

    def shapes(tensors: Leaves, integers: list[int], reals: list[float], text: str) -> Leaves:
        specs = tuple(Spec(tuple(map(int, t.shape)), t.dtype, t.device) for t in tensors)
        results = on_zeros(specs, list(map(int, integers)), reals, text)
        return tuple(torch.empty(s.shape, dtype=s.dtype, device=s.device) for s in results)

    return shapes
