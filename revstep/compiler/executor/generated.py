"""What a compiled loop's steppers know of it: its code, and what its reverse pass reads."""

from dataclasses import dataclass

from revstep.compiler.executor.noise import Noise
from revstep.compiler.executor.traced import TracedLoop
from revstep.compiler.ir.arrays import Kind, Names
from revstep.compiler.passes.saved import Cut
from revstep.compiler.pipeline import CompiledStep
from revstep.core.specs import Spec, Specs
from revstep.runtime.compile_error import generating_code
from revstep.runtime.loop import Mask
from revstep.tape.plan import Intermediates


@dataclass(frozen=True, kw_only=True, eq=False)
class GeneratedLoop(TracedLoop):
    """A loop whose whole step is generated code.

    Attributes:
        code: The step.
        state_specs: The leaves of the state.
        noise: The random numbers that it reads, if any.
        may_cut: Whether the tape may hold a cut through the step, in the place of its state.
    """

    code: CompiledStep
    state_specs: Specs
    noise: Noise | None = None
    may_cut: bool = True

    def active(self, needs_grad: Mask) -> Names:
        """The inputs and results that depend, at some step, on an input that needs a gradient."""
        with generating_code("differentiating the step"):
            return self.code.active(self.names_in(needs_grad))

    def taped_leaves(self, active: Names) -> list[bool]:
        """For each leaf of the state, whether the reverse step reads it from the tape."""
        with generating_code("differentiating the step"):
            read = self.code.read_in_reverse(active)
        constant = self.code.constant_leaves
        return [(Kind.STATE, i) in read and i not in constant for i in range(self.state_count)]

    def residual_leaves(self, active: Names) -> list[int]:
        """The constant leaves that the reverse step reads. One copy of each serves every step."""
        if not active or not self.code.constant_leaves:
            return []
        with generating_code("differentiating the step"):
            read = self.code.read_in_reverse(active)
        return [i for i in sorted(self.code.constant_leaves) if (Kind.STATE, i) in read]

    def work(self) -> int | None:
        """The additions in a forward step, unless it also draws, or its tables decide how many."""
        with generating_code("building the forward kernels"):
            work = self.code.forward(with_y=self.kept.is_all).work
        return None if self.noise is not None or work.table_reads else work.fixed

    def inner_tape_bytes(self, active: Names) -> int:
        """As `Stepper.inner_tape_bytes`."""
        with generating_code("differentiating the step"):
            return self.code.inner_tape_bytes(active)

    def cut(self, active: Names) -> Cut | None:
        """What the tape should hold of each step, if that is smaller than those leaves."""
        with generating_code("differentiating the step"):
            return self.code.cut(active) if self.may_cut else None

    def intermediates(self, active: Names) -> Intermediates | None:
        """That cut, in the tape's terms."""
        cut = self.cut(active)
        if cut is None:
            return None
        device = self.state_specs[0].device
        specs = tuple(Spec(array.shape, array.dtype, device) for array in cut.arrays.values())
        taped = cut.leaves - self.code.constant_leaves
        read = [i in taped for i in range(self.state_count)]
        return Intermediates(specs, read, is_cut=True, needs_range=cut.needs_range)
