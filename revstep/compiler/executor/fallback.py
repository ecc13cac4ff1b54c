"""PyTorch's own run of a trace, for when its kernels cannot serve.

Only the forward kernel is generated before a loop starts. The others are generated when they are
first needed, and all are built then. A failure there must not cost the user a result or a
gradient. So that work is done inside `generating_code`, and a traced loop carries a `Fallback`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from revstep.compiler.executor.workspace import Constants
from revstep.compiler.frontend.instructions import Trace
from revstep.compiler.ir.arrays import Names
from revstep.compiler.passes.saved import Cut
from revstep.compiler.pipeline import CompiledStep, Kernel, Reverse
from revstep.core import backends, cache, errors
from revstep.core.backends import Backend
from revstep.core.errors import BackendUnavailableError, Unsupported
from revstep.core.specs import Leaves
from revstep.runtime.compile_error import CompileError, generating_code
from revstep.runtime.loop import Loop, Mask


@cache.memoized(128)
def forward_kernel(
    code: CompiledStep, *, with_y: bool, cut: Cut | None = None, dropped: Names = frozenset()
) -> Kernel:
    """The forward step, built."""
    with generating_code("building the forward kernels"):
        kernel = code.forward(with_y, cut, dropped)
        kernel.load()
    return kernel


@cache.memoized(128)
def reverse_kernel(
    code: CompiledStep, active: Names, seeded: Names, cut: Cut | None = None, in_place: bool = False
) -> Reverse | None:
    """The reverse step for cotangents of the results `seeded`, built, if it has anything to do."""
    with generating_code("building the reverse kernels"):
        reverse = (code.reverse_in_place if in_place else code.reverse)(active, seeded, cut)
        if reverse is not None:
            reverse.kernel.load()
    return reverse


class Fallback(NamedTuple):
    """How to get a traced loop's twin, which has the same inputs and outputs and no kernels.

    Attributes:
        build: Makes the twin.
        backend: What the user asked for. Only "auto" permits the twin in the place of kernels.
    """

    build: Callable[[], Loop]
    backend: Backend

    def after(self, error: CompileError) -> Loop:
        """Warn of `error` and return the twin, or raise if it is not permitted."""
        cause = error.cause
        if isinstance(cause, BackendUnavailableError | Unsupported):  # these are no bugs
            backends.fall_back(self.backend, str(cause))
        else:
            errors.report_internal_error(cause, error.activity, self.backend)
        return self.build()

    def jvp(self, has_tangent: Mask) -> "Fallback":
        """The fallback of the tangent loop."""
        return Fallback(lambda: self.build().jvp(has_tangent), self.backend)

    def vmap(self, is_batched: Mask, size: int) -> "Fallback":
        """The fallback of the batched loop."""
        return Fallback(lambda: self.build().vmap(is_batched, size), self.backend)


def run_trace(trace: Trace, constants: Constants, xs_count: int, inputs: Leaves) -> Leaves:
    """Take one step in PyTorch: from the state, x and the parameters to the next state and y."""
    x_end = trace.leaves + xs_count
    sources: dict[str, Any] = {
        "state": inputs[: trace.leaves],
        "x": inputs[trace.leaves : x_end],
        "param": inputs[x_end:],
        "scalar": constants.scalars,
        "object": constants.objects,
    }
    return trace.run(sources)
