"""The hand-written advection–diffusion op as a `Loop`.

Its steppers are in `kernels.advection`, and a batch is those kernels' own. Its tangent loop is
compiled from the PyTorch twin of its step, which is why it is here.
"""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import torch

from revstep.compiler.executor.compiling import try_compile
from revstep.core import backends, functorch
from revstep.core.backends import Backend
from revstep.core.specs import Cotangents, Leaves, Specs
from revstep.eager.loop import EagerLoop
from revstep.kernels.advection.backends import Implementation, load_implementation
from revstep.kernels.advection.problem import ParamFlags, Problem
from revstep.kernels.advection.torch_stepper import step
from revstep.runtime import short
from revstep.runtime.call import Call
from revstep.runtime.kept import ALL
from revstep.runtime.loop import Loop, Mask
from revstep.runtime.stepper import Stepper


@dataclass(frozen=True, kw_only=True, eq=False)
class AdvectionLoop(Loop):
    """Its inputs are the state c, and the parameters u, kappa and dt.

    Attributes:
        specs: Those of the inputs, with the shapes in which they broadcast to c's.
        coupling: How strongly the state feeds back on the velocity.
        backend: What the user asked for.
    """

    specs: Specs
    coupling: float
    backend: Backend
    # By `needs_grad`. A reverse pass finds its forward pass's here, and need not load it again.
    _loaded: dict[Mask, Implementation] = field(default_factory=dict, init=False)

    def run(self, inputs: Leaves) -> Leaves:
        """A batched parameter first gets axes of size 1 between its batch axis and its own."""
        return short.run(self, self._broadcastable(inputs))

    def forward(self, inputs: Leaves, needs_grad: Mask) -> Stepper:
        """The stepper of the fastest back end that the user allows."""
        return self._stepper(inputs[1:], needs_grad)

    def reverse(
        self, params: Leaves, needs_grad: Mask, residuals: Leaves, y_cotangents: Cotangents
    ) -> Stepper:
        """One like the forward pass's."""
        return self._stepper(params, needs_grad)

    def jvp(self, has_tangent: Mask) -> Loop:
        """No tangent kernel is written by hand, so this is the traced step's tangent loop."""
        with functorch.outside_transforms(), torch.no_grad():
            return self._traced().jvp(has_tangent)

    def vmap(self, is_batched: Mask, size: int) -> "AdvectionLoop":
        """The same kernels, with one more batch axis. PyTorch takes an empty batch."""
        rank = len(self.specs[0].shape)
        specs = []
        for spec, flag in zip(self.specs, is_batched, strict=True):
            if flag:
                ones = (1,) * (rank - len(spec.shape))
                spec = spec._replace(shape=(size, *ones, *spec.shape))
            specs.append(spec)
        return replace(self, specs=tuple(specs), backend=self.backend if size else "torch")

    def replay_key(self) -> Hashable | None:
        """Only the C kernels' passes can be replayed."""
        if self.backend not in ("auto", "c") or self.specs[0].device.type != "cpu":
            return None
        return AdvectionLoop, self.backend, repr(self.coupling)

    def _stepper(self, params: Leaves, needs_grad: Mask) -> Stepper:
        if needs_grad not in self._loaded:
            state = self.specs[0]
            flags = ParamFlags(*needs_grad[1:])
            problem = Problem.of(torch.Size(state.shape), state.dtype, params, flags)
            load = functools.partial(load_implementation, problem)
            self._loaded[needs_grad] = backends.select(self.backend, state.device, load)
        return self._loaded[needs_grad].stepper(params, self.coupling)

    def _broadcastable(self, inputs: Leaves) -> Leaves:
        return tuple(
            tensor if tensor.shape == spec.shape else tensor.reshape(spec.shape)
            for tensor, spec in zip(inputs, self.specs, strict=True)
        )

    def _traced(self) -> Loop:
        """The same loop from the PyTorch step, compiled if it can be."""
        c, *params = (spec.stack(1)[0].zero_() for spec in self.specs)
        call = Call(step, scanning=False, kept=ALL)
        inputs = call.bind(c, None, (*params, self.coupling), self.steps)
        fused = try_compile(call, inputs, self.backend, may_transpose=False).fused
        if fused is None:
            return EagerLoop(**self.settings(), step=self._flat_step, autocast={})
        # The step first uses u, kappa and dt in that order, so they are its trace's parameters.
        assert all(found is param for found, param in zip(fused.inputs[1:], params, strict=True))
        return fused.loop(self.backend, tape=self.tape, progress=self.progress)

    def _flat_step(self, inputs: Leaves) -> Leaves:
        c, u, kappa, dt = self._broadcastable(inputs)
        return (step(c, u, kappa, dt, self.coupling),)
