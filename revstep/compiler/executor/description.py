"""What `explain` says of a compiled call's kernels."""

import itertools
from typing import NamedTuple, TypeGuard

from revstep.compiler.executor.compiled import CompiledLoop
from revstep.compiler.executor.compiled_call import CompiledCall
from revstep.compiler.executor.partial.program import CompiledPart, Part, TorchPart
from revstep.compiler.frontend.labels import of_part
from revstep.compiler.ir.arrays import Kind, Names
from revstep.compiler.ir.labels import Labels
from revstep.compiler.passes.saved import Cut
from revstep.compiler.pipeline import CompiledStep, Kernel
from revstep.core import functorch
from revstep.runtime.loop import Mask
from revstep.tape import plan as planning
from revstep.tape.options import Tape
from revstep.tape.plan import Intermediates


class Description(NamedTuple):
    """The kernels of one step, forward and in reverse.

    Attributes:
        summary: How many there are, and what PyTorch runs between them.
        source: Their generated code.
        taped_leaves: As `Stepper.taped_leaves` would give them.
        intermediates: As `Stepper.intermediates` would.
        work: As `Stepper.work` would.
        noise_bytes: The size of the random numbers that are kept beside the tape.
        constant_bytes: That of the leaves that never change, which are kept there once.
        inner_tape_bytes: As `Stepper.inner_tape_bytes` would give it.
    """

    summary: str
    source: str
    taped_leaves: list[bool] | None = None
    intermediates: Intermediates | None = None
    work: int | None = None
    noise_bytes: int = 0
    constant_bytes: int = 0
    inner_tape_bytes: int = 0


def describe(compiled: CompiledCall, tape: Tape) -> Description:
    """Generate the kernels for a loss that uses every output."""
    loop = compiled.loop(compiled.backend, tape=tape, progress=False)
    needs_grad = _needs_grad(compiled, loop.state_count)
    labels = compiled.traced.labels()
    if isinstance(loop, CompiledLoop):
        active = loop.active(needs_grad)
        taped, intermediates = loop.taped_leaves(active), loop.intermediates(active)
        inner_bytes = loop.inner_tape_bytes(active)
        tape = planning.left_for_states(tape, loop.state_specs, loop.steps, lambda: inner_bytes)
        tape_plan = planning.make(tape, loop.state_specs, loop.steps, taped, intermediates)
        cut = loop.cut(active) if tape_plan.intermediates or tape_plan.window else None
        whole = _describe_whole(loop, active, labels, cut, taped)._replace(
            taped_leaves=taped,
            intermediates=intermediates,
            work=loop.work(),
            inner_tape_bytes=inner_bytes,
            constant_bytes=sum(loop.state_specs[i].nbytes for i in loop.residual_leaves(active)),
        )
        if loop.noise is None:
            return whole
        summary = f"{whole.summary}, on random numbers that are drawn ahead"
        return whole._replace(summary=summary, noise_bytes=loop.noise.kept_bytes)

    plan = loop.make_plan(tuple(map(functorch.example_value, compiled.inputs)), needs_grad)
    part_labels = of_part(labels, compiled.traced.trace)
    summaries = []
    sources = []
    for is_fused, parts in itertools.groupby(loop.program.parts, _is_fused):
        if not is_fused:
            names = dict.fromkeys(part.name for part in parts if isinstance(part, TorchPart))
            summaries.append(f"PyTorch ({', '.join(names)})")
        for part in filter(_is_fused, parts):
            fused = _describe_part(part.code, plan.activity.names[part], part_labels)
            summaries.append(f"fused ({fused.summary})")
            sources.append(fused.source)
    summary = ", then ".join(summaries)
    found = Description(summary, "\n".join(sources), plan.taped_leaves(), loop.intermediates(plan))
    return found._replace(inner_tape_bytes=plan.inner_tape_bytes())


def _is_fused(part: Part) -> TypeGuard[CompiledPart]:
    return isinstance(part, CompiledPart)


def _needs_grad(compiled: CompiledCall, state_count: int) -> Mask:
    """If no input needs a gradient, the reverse step is shown for the state's real leaves."""
    needs_grad = tuple(map(functorch.needs_grad, compiled.inputs))
    if any(needs_grad):
        return needs_grad
    return tuple(
        i < state_count and leaf.is_floating_point() for i, leaf in enumerate(compiled.inputs)
    )


def _describe_whole(
    loop: CompiledLoop, active: Names, labels: Labels, cut: Cut | None, taped: list[bool]
) -> Description:
    """Those of a run on a full tape, which leave out the stores of what only passes through."""
    code = loop.code
    dropped = frozenset((Kind.NEXT, i) for i in code.droppable(with_y=True) if not taped[i])
    kernels = {"forward": code.forward(True, cut, dropped)}
    generate = code.reverse_in_place if loop.kept.is_all else code.reverse
    if reverse := generate(active, active.intersection(code.results), cut):
        kernels["reverse"] = reverse.kernel
    units = {
        name: "per run of steps" if kernel.schedule.has_time_loop else "per step"
        for name, kernel in kernels.items()
    }
    summaries = (
        f"{_counts({name: kernels[name] for name in names})} {unit}"
        for unit, names in itertools.groupby(units, units.__getitem__)
    )
    return Description(", ".join(summaries), _source(kernels, code, labels))


def _describe_part(code: CompiledStep, active: Names, labels: Labels) -> Description:
    kernels = {"forward": code.forward(True)}
    if reverse := code.reverse(active, active.intersection(code.results)):
        kernels["reverse"] = reverse.kernel
    # A part takes one step at a time, so its early phases have launches of their own.
    counts = (f"{k.launches + k.schedule.early_phases} {name}" for name, k in kernels.items())
    return Description(", ".join(counts), _source(kernels, code, labels))


def _counts(kernels: dict[str, Kernel]) -> str:
    return ", ".join(f"{kernel.launches} {name}" for name, kernel in kernels.items())


def _source(kernels: dict[str, Kernel], code: CompiledStep, labels: Labels) -> str:
    comment = "//" if code.backend == "c" else "#"
    return "\n".join(
        f"{comment} The {name} step\n{kernel.source(labels)}" for name, kernel in kernels.items()
    )
