"""The tracer for the inside of a custom Function or a script, which runs on stand-ins."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revstep.compiler.frontend import draws, hoisting, interception, primitives, scripts
from revstep.compiler.frontend.calls import TorchCall
from revstep.compiler.frontend.instruction_list import TraceMismatch
from revstep.compiler.frontend.instructions import Body
from revstep.compiler.frontend.trace_builder import TraceBuilder
from revstep.compiler.frontend.tracer import Tracer
from revstep.core import torch_private
from revstep.core.errors import Unsupported
from revstep.core.nested import map_args
from revstep.core.specs import Leaves, Spec
from revstep.eager.observer import uncompiled
from revstep.eager.python_state.snapshot import Snapshot

# In a backward, their bounds decide whether a cotangent of zero stays zero.
_CLAMPS = frozenset({"clamp", "clamp_min", "clamp_max", "clip", "hardtanh"})


class StandIn(NamedTuple):
    """An argument that varies or may have a derivative, so that only its spec is known."""

    operand: int  # its place among the operands of the call's instruction
    spec: Spec


class TracedBody(NamedTuple):
    """A body, the builder that has its inputs, and its results' specs."""

    body: Body
    builder: TraceBuilder
    specs: list[Spec]


def with_stand_ins(args: Any, *, need_grad: bool) -> tuple[Any, dict[StandIn, Tensor]]:
    """Nested arguments with zeros for each `StandIn`, and those tensors."""
    made: dict[StandIn, Tensor] = {}

    def fill(value: object) -> object:
        if type(value) is not StandIn:
            return value
        is_float = value.spec.dtype.is_floating_point
        made[value] = zeros(value.spec).requires_grad_(need_grad and is_float)
        return made[value]

    return map_args(fill, args), made


def zeros(spec: Spec) -> Tensor:
    """A contiguous tensor of zeros."""
    return torch.zeros(spec.shape, dtype=spec.dtype, device=spec.device)


class BodyTracer(Tracer):
    """A tracer whose `state` is the stand-ins. It must leave no mark, so a refusal ends the call.

    Attributes:
        was_asked_for_needs: Whether the Function has read a `requires_grad`.
    """

    def __init__(self, stand_ins: dict[StandIn, Tensor], snapshot: Snapshot) -> None:
        super().__init__(tuple(stand_ins.values()), (), snapshot, strong_zero=False)
        self.was_asked_for_needs = False
        self._results_are_real = False
        self._defers_checks = False
        self._operands = tuple(stand_in.operand for stand_in in stand_ins)
        self._results: list[tuple[int, Spec]] = []
        for number, tensor in enumerate(stand_ins.values()):
            self._aliases.bind(tensor, number, writable=False)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The context for the user's code. Whatever that raises becomes Unsupported."""
        try:
            with uncompiled, interception.wrappers, self:
                yield
        except Unsupported:
            raise
        except (TraceMismatch, Exception) as error:
            self.raise_failure()
            raise Unsupported(f"tracing it raised {type(error).__name__}: {error!s:.80}") from None
        finally:
            for generator, state in self.generators.items():
                generator.set_state(state)

    def note_results(self, results: Leaves) -> None:
        """Note the body's results, with the values that they have now."""
        self._results = [(self.builder.tensor(result), Spec.of(result)) for result in results]

    def body(self) -> TracedBody:
        """What it has traced. Raises Unsupported if that holds only for these stand-ins."""
        trace = self.finish(())._replace(results=tuple(number for number, _ in self._results))
        if self.generators:
            raise Unsupported("it draws random numbers")
        if self.depends_on_layout():
            raise Unsupported("what it does depends on how its operands lie in memory")
        if any(map(torch_private.is_wrapped, self.parameters())):
            raise Unsupported("it uses an outside tensor that a transform has wrapped")
        specs = [spec for _, spec in self._results]
        return TracedBody(Body(trace, self._operands), self.builder, specs)

    def intercepts(self, func: Callable[..., Any], args: tuple[Any, ...]) -> bool:
        """Only scripts. Of a Function inside a Function, nothing but the forward runs."""
        return func is primitives.call_script

    def takes_bodies(self) -> bool:
        """Never: a Function or script with a loop in it stays in PyTorch."""
        return False

    def begin_backward(self, cotangents: dict[int, Tensor]) -> dict[int, int]:
        """Add the cotangents as inputs, and return their numbers under the same keys."""
        self.builder.fixed_calls |= _CLAMPS | {f"{name}_" for name in _CLAMPS}
        self._add_inputs("x", tuple(cotangents.values()), range(len(cotangents)))
        return {key: self.builder.tensor(cotangent) for key, cotangent in cotangents.items()}

    def _handle(self, call: TorchCall) -> Any:
        if call.name == "requires_grad":
            self.was_asked_for_needs = True
            return call.run()
        if call.func is primitives.call_script:
            call.func = scripts.interpret
            with self:
                return call.run()
        if draws.is_draw(call):
            self._refuse(Unsupported("it draws random numbers"))
        return super()._handle(call)

    def _hoist(self, call: TorchCall) -> Any:
        target = call.kwargs.get("out", call.args[0] if call.args else None)
        is_own = isinstance(target, Tensor) and self._aliases.is_fresh(target)
        may_write = call.in_place or call.name in hoisting.EXPORTS
        if (may_write and not is_own) or call.name == "backward":
            raise Unsupported(f"its `{call.name}` may change a tensor outside")
        return super()._hoist(call)

    def _check_context(self) -> None:
        if torch.is_grad_enabled() or torch.is_autocast_enabled(self._device_type):
            raise self.builder.unsupported("under autocast or enable_grad")


def trace_script(script: Any, args: list[object], kwargs: dict[str, object]) -> TracedBody:
    """A script's body, for arguments among which are `StandIn`s. Or else it raises Unsupported."""
    (args, values), stand_ins = with_stand_ins((args, list(kwargs.values())), need_grad=False)
    tracer = BodyTracer(stand_ins, Snapshot([script]))
    with tracer.running():
        result = scripts.interpret(script, *args, **dict(zip(kwargs, values, strict=True)))
    tracer.note_results(tuple(result) if isinstance(result, tuple | list) else (result,))
    return tracer.body()
