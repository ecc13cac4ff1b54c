"""One call of a loop whose step has been traced: its program, its inputs and its description."""

from revstep import _function
from revstep._backends import Backend
from revstep._call import Call
from revstep._progress import Tick
from revstep._stepper import Leaves
from revstep.compiler import instructions, mixed
from revstep.compiler.instructions import NotFusedError, Trace
from revstep.compiler.passes import Compiled, Names
from revstep.compiler.runner import Constants
from revstep.compiler.split import Kernel, split
from revstep.compiler.stepper import CompiledProgram
from revstep.compiler.trace import Recorder
from revstep.general import ambient
from revstep.tape.options import Tape


class Fused:
    """Raises NotFusedError if no part of the step is worth a kernel."""

    def __init__(
        self,
        call: Call,
        state: Leaves,
        xs: Leaves,
        recorder: Recorder,
        trace: Trace,
        backend: Backend,
    ) -> None:
        self.backend, self._call, self._trace = backend, call, trace
        self._state, self._params, self._inputs = state, (*xs, *recorder.params), len(xs)
        self._constants = Constants(recorder.scalars, recorder.objects)
        try:
            self.whole, self._stretches, foreign = split(trace, backend, recorder.strong_zero)
        except RecursionError:
            raise NotFusedError("its stencils nest too deeply") from None
        lines = (line for n in foreign if (line := recorder.lines[n]))
        self.unfused = "; ".join(dict.fromkeys(map(instructions.describe, lines))) or None
        kernels = [stretch.code for stretch in self._stretches if isinstance(stretch, Kernel)]
        if self.whole is not None:
            self.whole.forward(call.every == 1 and len(trace.results) > trace.leaves).load()
        elif not kernels or recorder.strong_zero:
            raise NotFusedError(
                f"{self.unfused}, cannot be fused"
                if self.unfused
                else "the state and y are not all of one dtype and device"
            )
        for code in kernels:
            code.forward(True).load()
        kinds = {"state": state, "x": xs, "param": recorder.params}
        self._wanted = frozenset(
            (kind, i)
            for kind, leaves in kinds.items()
            for i, leaf in enumerate(leaves)
            if _function.wants_gradient(leaf)
        )

    def run(self, tape: Tape, progress: bool, tick: Tick) -> tuple[Leaves, Leaves]:
        steps, inputs = self._call.steps, (self._state, self._params)
        program = self._program(self._wanted, self._call.empty_outputs())
        if self._wanted:
            outputs = _function.run(program, *inputs, range(steps), tape, progress, tick)
        else:
            outputs = _function.run_untaped(program, *inputs, steps, tick)
        return outputs[: len(self._state)], outputs[len(self._state) :]

    def describe(self) -> tuple[str, str, list[bool] | None]:
        """The kernels of a step, their source, and which leaves of the state the tape holds."""
        everything = (
            ("state", i) for i, leaf in enumerate(self._state) if leaf.is_floating_point()
        )
        program = self._program(self._wanted or frozenset(everything), ())
        if isinstance(program, CompiledProgram):
            counts, source = _described(program.code, program.active)
            return f"{counts} per step", source, program.taped_leaves()
        parts, sources = [], []
        for stretch in self._stretches:
            if isinstance(stretch, Kernel):
                counts, source = _described(stretch.code, program.wanted_by(stretch))
                parts.append(f"fused ({counts})")
                sources.append(source)
            else:
                funcs = (self._trace.instructions[n].func for n in stretch.numbers)
                names = dict.fromkeys(func.__name__.strip("_") for func in funcs)
                parts.append(f"PyTorch ({', '.join(names)})")
        return ", then ".join(parts), "\n".join(sources), None

    def _program(self, wanted: Names, ys: Leaves) -> CompiledProgram | mixed.MixedProgram:
        call, constants = self._call, self._constants
        if self.whole is not None:
            code, active = self.whole, self.whole.active(wanted)
            return CompiledProgram(
                code, constants, call.state.specs, self._inputs, call.every, active, ys
            )
        values = mixed.active_values(self._trace, wanted)
        autocast = ambient.autocast({"cpu", self._trace.device.type})
        return mixed.MixedProgram(
            self._trace, self._stretches, constants, self._inputs, call.every, values, autocast, ys
        )


def _described(code: Compiled, active: Names) -> tuple[str, str]:
    reverse = code.reverse(active, active.intersection(code.results))
    passes = {"forward": code.forward(True), **({"reverse": reverse.code} if reverse else {})}
    mark = "//" if code.backend == "c" else "#"
    return (
        ", ".join(f"{p.launches} {name}" for name, p in passes.items()),
        "\n".join(f"{mark} The {name} step\n{p.source}" for name, p in passes.items()),
    )
