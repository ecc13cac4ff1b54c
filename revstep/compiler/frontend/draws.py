"""Records a step's random draws, which PyTorch makes between the kernels.

The state of each generator that the step uses becomes a further leaf of the loop's state, and a
draw becomes a pure function of it:

    numbers, next_state = draw(func, generator, state, *args)

So draws keep their order, an unused one is still made, and a step that is taken again draws alike.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from revstep.compiler.frontend import primitives
from revstep.compiler.frontend.calls import TorchCall
from revstep.compiler.frontend.instructions import Argument, Constant, Input, Instruction
from revstep.compiler.frontend.trace_builder import TraceBuilder
from revstep.core.errors import Unsupported
from revstep.core.specs import Spec
from revstep.runtime import rng

# These take only the shape, dtype and device of their first argument.
_FILLS = frozenset(
    {"rand_like", "randn_like", "randint_like", "normal_", "uniform_", "bernoulli_", "random_"}
    | {"exponential_", "cauchy_", "log_normal_", "geometric_"}
)

# These multiply their first argument by a mask.
_DROPOUTS = frozenset({"dropout", "dropout1d", "dropout2d", "dropout3d"})

_OTHERS = frozenset(
    {"rand", "randn", "randint", "randperm", "normal", "bernoulli", "poisson", "multinomial"}
    | {"binomial", "gumbel_softmax", "_standard_gamma", "_sample_dirichlet"}
)


def is_draw(call: TorchCall) -> bool:
    """Whether a call is one of the draws that a trace can hold."""
    if call.name in _DROPOUTS:
        return bool(call.kwargs.get("training") and call.kwargs.get("p"))
    if call.name in _FILLS:
        return bool(call.args)
    return call.name in _OTHERS


def untraceable() -> Unsupported:
    """The refusal of a step that moves a generator in any other way."""
    return Unsupported(
        "it seeds a generator, or draws random numbers by a call that cannot be traced",
        "seed before the loop, and draw with torch.randn and its kin or pass the numbers as xs",
    )


@dataclass
class Stream:
    """One generator's part in a call of the step.

    Attributes:
        before: Its state before the call's first draw.
        after: Its state after the last one so far.
        number: The instruction that gives that state.
    """

    before: Tensor
    after: Tensor
    number: int


class Draws:
    """The draws of one call of a step on `device`, whose own state has `leaves` leaves.

    Attributes:
        streams: By generator, in the order of their leaves.
    """

    def __init__(self, builder: TraceBuilder, leaves: int, device: torch.device) -> None:
        self.streams: dict[torch.Generator, Stream] = {}
        self._builder = builder
        self._leaves = leaves
        self._device = device

    def record(self, call: TorchCall, run: Callable[[TorchCall], object]) -> None:
        """Have `run` make a draw, and add its instructions."""
        named = call.kwargs.get("generator")
        candidates = [named] if named else rng.default_generators(self._device)
        states = {generator: generator.get_state() for generator in candidates}
        result = run(call)
        assert isinstance(result, Tensor)
        self._check_result(call, result)
        generator = next((each for each in states if each.device == result.device), named)
        if generator is None:
            raise self._builder.unsupported(
                f"on {result.device}", hint="draw on the state's device"
            )
        stream = self._stream(generator, states[generator])
        stream.after = generator.get_state()
        number = self._emit(call, generator, stream, Spec.of(result))
        if call.in_place:
            self._builder.write(result, number)
        else:
            self._builder.aliases.bind(result, number)

    def check_complete(self, used: Iterable[object]) -> None:
        """Refuse the call unless these are all of its draws from the generators that it `used`."""
        if any(generator not in self.streams for generator in used):
            raise untraceable()
        for generator, stream in self.streams.items():
            if not torch.equal(generator.get_state(), stream.after):
                raise untraceable()

    def check_follows(self, earlier: "Draws") -> None:
        """Refuse the step unless this call took up each generator where the one before left it."""
        if list(self.streams) != list(earlier.streams):
            raise untraceable()
        for generator, stream in self.streams.items():
            if not torch.equal(stream.before, earlier.streams[generator].after):
                raise untraceable()

    def _check_result(self, call: TorchCall, result: Tensor) -> None:
        if not result.is_contiguous():
            raise self._builder.unsupported(
                "into a tensor that is not contiguous",
                why="the layout decides which cell gets which number",
                hint="draw by a shape, as torch.randn(u.shape) does",
            )
        if call.kwargs.get("requires_grad"):
            raise self._builder.unsupported("with requires_grad", hint="leave that out")
        if not call.in_place and any(result is tensor for tensor in call.tensors):
            raise self._builder.unsupported(why="it draws nothing", hint="leave the call out")

    def _stream(self, generator: torch.Generator, state: Tensor) -> Stream:
        if generator not in self.streams:
            source = Input("state", self._leaves + len(self.streams))
            number = self._builder.code.append(Instruction(source, spec=Spec.of(state)))
            self.streams[generator] = Stream(state, state, number)
        if not torch.equal(state, self.streams[generator].after):
            raise untraceable()
        return self.streams[generator]

    def _emit(self, call: TorchCall, generator: torch.Generator, stream: Stream, spec: Spec) -> int:
        """Add a draw's instructions, and return the number of its result."""
        builder = self._builder
        args: list[Argument] = []
        if call.name in _FILLS or call.name in _DROPOUTS:
            like = Spec.of(call.tensors[0])
            args.append(builder.emit(primitives.full, like, Constant.of(like), Constant.of(1)))
        args += map(builder.argument, call.args[len(args) :])
        source = builder.add_object(generator)
        kwargs = tuple(
            (name, source if value is generator else builder.argument(value))
            for name, value in call.kwargs.items()
        )
        if not call.tensors:  # the defaults may have changed by the time that it draws again
            settled = {"dtype": Constant.of(spec.dtype), "device": Constant.of(spec.device)}
            kwargs = tuple((dict(kwargs) | settled).items())
        given = (Constant.of(call.func), source, stream.number, *args)
        pair = builder.code.append(Instruction(primitives.draw, given, kwargs))
        stream.number = builder.emit(primitives.item, Spec.of(stream.after), pair, Constant.of(1))
        drawn = builder.emit(primitives.item, spec, pair, Constant.of(0))
        if call.name in _DROPOUTS:
            return builder.emit(torch.mul, spec, builder.tensor(call.tensors[0]), drawn)
        return drawn
