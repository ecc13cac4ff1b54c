"""Advection–diffusion as a System. A batch is the hand-written kernels' own; a tangent is fused."""

import functools
from dataclasses import dataclass, replace

import torch

from revstep import compiler
from revstep.core import backends, functorch
from revstep.core.backends import Backend
from revstep.core.specs import Leaves, Specs
from revstep.eager.system import PlainSystem
from revstep.kernels.advection import load_stepper
from revstep.kernels.advection.stepper import AdvectionProgram, Problem, Wanted
from revstep.kernels.advection.torch_stepper import step
from revstep.runtime import function
from revstep.runtime.call import Call
from revstep.runtime.loop import Mask, System


@dataclass(frozen=True, kw_only=True)
class AdvectionSystem(System):
    """Its inputs are c, u, kappa and dt. With the shapes of `specs`, they broadcast to c."""

    specs: Specs
    coupling: float
    backend: Backend

    def run(self, inputs: Leaves) -> Leaves:
        c, *params = self._shaped(inputs)
        problem = Problem(
            shape=c.shape,
            dtype=c.dtype,
            coupling=self.coupling,
            fields=any(n != 1 for param in params[1:] for n in param.shape[-2:]),
            wanted=Wanted(*map(functorch.needs_grad, params)),
        )
        stepper = backends.select(self.backend, c.device, functools.partial(load_stepper, problem))
        return function.run_system(self, AdvectionProgram(stepper, problem), (c, *params))

    def tangent(self, moving: Mask) -> System:
        with functorch.outside_transforms(), torch.no_grad():
            return self._in_pytorch().tangent(moving)

    def batched(self, mapped: Mask, size: int) -> System:
        rank = len(self.specs[0].shape)
        specs = (
            spec._replace(shape=(size, *(1,) * (rank - len(spec.shape)), *spec.shape))
            if flag
            else spec
            for spec, flag in zip(self.specs, mapped, strict=True)
        )
        return replace(self, specs=tuple(specs))

    def _shaped(self, inputs: Leaves) -> Leaves:
        pairs = zip(inputs, self.specs, strict=True)
        return tuple(t if t.shape == spec.shape else t.reshape(spec.shape) for t, spec in pairs)

    def _in_pytorch(self) -> System:
        """The step first uses u, kappa and dt in that order, so they are its trace's parameters."""
        c, *params = (spec.stack(1)[0].zero_() for spec in self.specs)
        call = Call(step, scanning=False, every=1)
        attempt = compiler.Attempt(
            call, *call.bind(c, None, (*params, self.coupling), self.steps), False
        )
        if (fused := backends.select(self.backend, c.device, attempt.load)) is not None:
            assert all(a is b for a, b in zip(fused.inputs[1:], params, strict=True))
            return fused.system(self.tape, self.progress)

        def flat(inputs: Leaves) -> Leaves:
            c, u, kappa, dt = self._shaped(inputs)
            return (step(c, u, kappa, dt, self.coupling),)

        return PlainSystem(**self.settings(), step=flat, autocast={})
