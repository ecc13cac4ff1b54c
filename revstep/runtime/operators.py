"""Loops as `torch.library` operators, which `torch.compile` and other tracers keep whole.

A tape has no size that a compiler could know. So an operator keeps its forward pass here, and
returns a one-byte ticket for it, which the compiled graph saves. The pass goes when the ticket's
memory does. If the backward operator finds none for its ticket and inputs, as when a saved-tensor
hook has copied the ticket, it runs the forward pass again. The ticket's value tells whether that is
safe.

Every such operator takes a list of tensors, a flag for each that needs a gradient, and then its
settings: a list of integers, a list of reals and a text. With gradients disabled there are no
flags. Under a transform or in forward mode, it is replaced by the function that it stands for.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from revstep.core import autograd_nodes, functorch, torch_private
from revstep.core.specs import Cotangents, Leaves
from revstep.core.tensors import is_differentiable, version
from revstep.runtime import library, rng
from revstep.runtime.bindings import Bindings
from revstep.runtime.library import Operator
from revstep.runtime.vjp import Pullback, uncompress, vjp

# From an operator's tensors and settings to its results.
Implementation: TypeAlias = Callable[[Leaves, list[int], list[float], str], Leaves]

# Saved programs of torch.export name these arguments, so the names must stay as they are.
_FLAGS_AND_SETTINGS = "bool[] wanted, SymInt[] integers, float[] reals, str text"

# How many values a ticket's byte can hold.
_EPOCHS = 256

# The forward passes that await their backward operators, by the address of the ticket.
_pullbacks: dict[int, Pullback] = {}


def define(
    name: str, implementation: Implementation, *, fake: Implementation, root: object = None
) -> Operator:
    """Define an operator for `call`, and its backward operator.

    Args:
        name: As in "namespace::name".
        implementation: What it computes, by calls that autograd can differentiate.
        fake: Gives empty tensors like the implementation's results.
        root: Leads to whatever the implementation captures.
    """
    kernels = _Kernels(name, implementation, root)

    def fake_forward(tensors: list[Tensor], needs_grad: list[bool], *settings: Any) -> list[Tensor]:
        return [*fake(tuple(tensors), *settings), _ticket(0)]

    backward = library.define(
        f"{name}_backward",
        f"(Tensor[] tensors, Tensor ticket, Tensor?[] cotangents, {_FLAGS_AND_SETTINGS}) "
        "-> Tensor[]",
        kernel=kernels.backward,
        fake=_fake_backward,
        autograd=kernels.backward_with_autograd,
        transformed=kernels.refuse_higher_derivative,
    )
    return library.define(
        name,
        f"(Tensor[] tensors, {_FLAGS_AND_SETTINGS}) -> Tensor[]",
        kernel=kernels.forward,
        fake=fake_forward,
        autograd=functools.partial(kernels.forward_with_autograd, backward),
        transformed=kernels.inlined,
    )


def call(
    operator: Operator, tensors: list[Tensor], integers: list[int], reals: list[float], text: str
) -> list[Tensor]:
    """The results of an operator from `define`, without its ticket. Dynamo can trace this."""
    needs_grad = [tensor.requires_grad for tensor in tensors] if torch.is_grad_enabled() else []
    results: list[Tensor] = operator(tensors, needs_grad, integers, reals, text)
    return results[:-1]


def _fake_backward(
    tensors: list[Tensor], ticket: Tensor, cotangents: object, needs_grad: list[bool], *_: object
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in itertools.compress(tensors, needs_grad)]


class _Kernels:
    """What the dispatcher calls for one operator and for its backward operator."""

    def __init__(self, name: str, implementation: Implementation, root: object) -> None:
        self._name = name
        self._implementation = implementation
        self._captures = _Captures(root)

    def forward(
        self, tensors: list[Tensor], needs_grad: list[bool], *settings: Any
    ) -> list[Tensor]:
        with torch_private.with_autograd_keys(), self._captures.watched() as epoch:
            results, pullback = self._run(tensors, needs_grad, *settings)
        ticket = _ticket(epoch)
        if any(needs_grad):
            _pullbacks[ticket.data_ptr()] = pullback
            weakref.finalize(ticket.untyped_storage(), _pullbacks.pop, ticket.data_ptr(), None)
        return [*map(_fresh, results), ticket]

    def backward(
        self,
        tensors: list[Tensor],
        ticket: Tensor,
        cotangents: list[Tensor | None],
        needs_grad: list[bool],
        *settings: Any,
    ) -> list[Tensor]:
        with torch_private.with_autograd_keys():
            if torch_private.backward_retains_graph():
                pullback = _pullbacks.get(ticket.data_ptr())
            else:
                pullback = _pullbacks.pop(ticket.data_ptr(), None)
            if pullback is None or not pullback.serves(tuple(tensors), tuple(needs_grad)):
                if not self._captures.are_as_in(int(ticket)):
                    raise RuntimeError(
                        f"{self._name} must run again for this backward pass, and something that "
                        "it captures has been rebound or modified by an inplace operation; change "
                        "it after backward, or pass it as an argument"
                    )
                _, pullback = self._run(tensors, needs_grad, *settings)
            gradients = pullback.reverse(tuple(cotangents))
        pairs = itertools.compress(zip(tensors, gradients, strict=True), needs_grad)
        return [
            tensor.new_zeros(tensor.shape) if gradient is None else _fresh(gradient)
            for tensor, gradient in pairs
        ]

    def inlined(
        self, tensors: list[Tensor], needs_grad: list[bool], *settings: Any
    ) -> list[Tensor]:
        return [*self._implementation(tuple(tensors), *settings), _ticket(0)]

    def forward_with_autograd(
        self,
        backward: Operator,
        redispatch: Operator,
        tensors: list[Tensor],
        needs_grad: list[bool],
        *settings: Any,
    ) -> list[Tensor]:
        if _have_tangents(tensors):
            return self.inlined(tensors, needs_grad, *settings)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            # A graph may be run with other gradients needed than it was traced with.
            needs_grad = [tensor.requires_grad for tensor in tensors]
        return list(_Differentiable.apply(redispatch, backward, (needs_grad, *settings), *tensors))

    def backward_with_autograd(
        self,
        redispatch: Operator,
        tensors: list[Tensor],
        ticket: Tensor,
        cotangents: list[Tensor | None],
        *rest: Any,
    ) -> list[Tensor]:
        sources = [*tensors, *(cotangent for cotangent in cotangents if cotangent is not None)]
        if _have_tangents(sources):
            self.refuse_higher_derivative()
        compute = functools.partial(redispatch, tensors, ticket, cotangents, *rest)
        return list(_NotDifferentiable.apply(compute, self.refuse_higher_derivative, *sources))

    def refuse_higher_derivative(self, *args: object) -> NoReturn:
        raise NotImplementedError(
            f"the backward pass of the operator {self._name} cannot be transformed or "
            "differentiated; call the function outside torch.compile and other tracers for that"
        )

    def _run(
        self, tensors: list[Tensor], needs_grad: list[bool], *settings: Any
    ) -> tuple[Leaves, Pullback]:
        """Run the implementation on a graph of its own, and check that it is a pure function."""

        def checked(leaves: Leaves) -> Leaves:
            generators = rng.Generators(leaf.device for leaf in leaves)
            rng_states = generators.get_states()
            versions = list(map(version, leaves))
            with torch.set_grad_enabled(bool(needs_grad)):
                results = self._implementation(leaves, *settings)
            if generators.drew_since(rng_states):
                raise RuntimeError(
                    f"{self._name} draws random numbers; draw them first, and pass them"
                )
            if versions != list(map(version, leaves)):
                raise RuntimeError(f"{self._name} changes an argument in place; change a clone")
            self._refuse_captured_gradients(results, leaves)
            return results

        return vjp(checked, tuple(tensors), tuple(needs_grad or [False] * len(tensors)))

    def _refuse_captured_gradients(self, results: Leaves, arguments: Leaves) -> None:
        for node in autograd_nodes.upstream(result.grad_fn for result in results):
            leaf = getattr(node, "variable", None)
            if leaf is not None and not any(leaf is argument for argument in arguments):
                raise RuntimeError(
                    f"{self._name} uses a tensor of shape {tuple(leaf.shape)} that requires a "
                    "gradient and is not among its arguments; pass it as one, or detach it"
                )


class _Captures:
    """What a function captures. Its epoch, a byte, advances whenever any of that has changed."""

    def __init__(self, root: object) -> None:
        self._root = root
        self._epoch = 0
        self._bindings: Bindings | None = None
        self._versions: list[int] = []  # of the tensors among them

    def are_as_in(self, epoch: int) -> bool:
        bindings = self._bindings
        if bindings is None or epoch != self._epoch:
            return False
        return bindings.are_current() and self._versions == list(map(version, bindings.tensors()))

    @contextlib.contextmanager
    def watched(self) -> Iterator[int]:
        """The context for a call of the function. It gives the call's epoch."""
        if self.are_as_in(self._epoch):
            yield self._epoch
            return
        bindings = Bindings([self._root])
        self._epoch = (self._epoch + 1) % _EPOCHS
        yield self._epoch
        bindings.settle(set(map(id, bindings.tensors())))
        self._versions = list(map(version, bindings.tensors()))
        self._bindings = bindings


class _Differentiable(torch.autograd.Function):
    """Joins an operator to its backward operator."""

    @staticmethod
    def forward(
        ctx: Any, redispatch: Operator, backward: Operator, rest: tuple[Any, ...], *tensors: Tensor
    ) -> Leaves:
        results = redispatch(list(tensors), *rest)
        ticket = results[-1]
        ctx.save_for_backward(*tensors, ticket)
        ctx.backward_operator = backward
        ctx.settings = rest[1:]  # without the flags
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Cotangents:
        *tensors, ticket = ctx.saved_tensors
        needs_grad = list(ctx.needs_input_grad[3:])
        of_results = list(cotangents[:-1])
        gradients = ctx.backward_operator(tensors, ticket, of_results, needs_grad, *ctx.settings)
        return None, None, None, *uncompress(gradients, needs_grad)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> NoReturn:
        raise NotImplementedError(
            "a loop's operator has no forward mode inside a compiled graph; open the dual level "
            "outside torch.compile"
        )


class _NotDifferentiable(torch.autograd.Function):
    """Results that depend on `sources`, and whose derivative is refused."""

    @staticmethod
    def forward(
        ctx: Any,
        compute: Callable[[], list[Tensor]],
        refuse: Callable[[], NoReturn],
        *sources: Tensor,
    ) -> Leaves:
        ctx.refuse = refuse
        return tuple(compute())

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> None:
        ctx.refuse()


def _have_tangents(tensors: list[Tensor]) -> bool:
    if not functorch.in_transform_or_forward_ad():
        return False
    return any(is_differentiable(tensor) and functorch.has_tangent(tensor) for tensor in tensors)


def _ticket(epoch: int) -> Tensor:
    return torch.full((1,), epoch, dtype=torch.uint8, device="cpu")


def _fresh(tensor: Tensor) -> Tensor:
    """An operator's results may alias nothing, and must have the strides of its fake ones."""
    return tensor.clone(memory_format=torch.contiguous_format)
