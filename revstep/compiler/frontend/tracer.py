"""The function mode that records one call of a step as a Trace.

A call that involves neither the state nor x is the same at every step. It is hoisted, and not
recorded: PyTorch runs it once, whatever it is, and its result becomes a parameter with its own
autograd history.
"""

import contextlib
import sys
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch import Tensor

from revstep.compiler.frontend import (
    assertions,
    call_checks,
    draws,
    emission,
    functions,
    hoisting,
    indexing,
    inner_tracing,
    limits,
    primitives,
    sites,
)
from revstep.compiler.frontend.call_log import call_context
from revstep.compiler.frontend.calls import TorchCall
from revstep.compiler.frontend.instruction_list import CachedTrace, TraceMismatch
from revstep.compiler.frontend.instructions import Input, InputKind, Instruction, Trace
from revstep.compiler.frontend.interception import Interceptor, TakesBodies
from revstep.compiler.frontend.log_writer import LogWriter
from revstep.compiler.frontend.obstacles import Obstacles
from revstep.compiler.frontend.rules import registry
from revstep.compiler.frontend.selections import Selections
from revstep.compiler.frontend.trace_builder import TraceBuilder
from revstep.core import checks, functorch, torch_private
from revstep.core.errors import Unsupported
from revstep.core.nested import tensors_in
from revstep.core.specs import Leaves, Spec
from revstep.eager.implicit_state.tally import Tally
from revstep.eager.observer import CallObserver, TensorVersion
from revstep.eager.python_state.snapshot import Snapshot

# They have no partial derivative for `strong_zero` to guard.
_VIEWS = frozenset({"view", "reshape", "unsqueeze", "__getitem__", "expand", "unbind"})

_PYTHON_VALUES = (int, float, complex, list)


class Tracer(CallObserver, Interceptor, TakesBodies):
    """Records the calls that a step makes on `state` and `x`, and then gives the trace.

    The step sees real results, and never an exception of the tracer's. After a call that cannot be
    recorded the tracer only observes, and the step runs to its end, so that it can count as one of
    the loop's steps.

    With a `cached` trace it verifies instead: as long as the step follows that trace, its results
    are placeholders, whose memory is never written. If it departs, TraceMismatch ends it. Unless
    `all_sites` is set, it then saves the time of finding where most calls are written.

    `snapshot` has the objects that the step is known to reach, and so did not make.

    Attributes:
        builder: The trace so far, with its inputs.
        functions: The custom Functions that it has applied.
        bodies: Those of the loops and solves inside it.
        draws: The random numbers that it has drawn.
        assertions: The checks that it has made on its values.
        may_count: Whether the call may count as a step. If not, its checks are taken to pass.
        obstacles: Why the step cannot be fused, once that is known.
        internal_error: An exception from the tracer's own code, which is a bug.
        layout_query: A call whose result depends on how a varying tensor lies in memory.
        from_numpy: The places in `captured_versions` of tensors that the step made from arrays.
        writer: Is told of every call, if `start_log` has made one.
        reads_before_refusal: How many values the step had read into Python at its first obstacle.
        has_values: Whether its tensors have any, and are not stand-ins.
    """

    has_values = True

    def __init__(
        self,
        state: Leaves,
        x: Leaves,
        snapshot: Snapshot,
        *,
        strong_zero: bool,
        cached: CachedTrace | None = None,
        all_sites: bool = False,
    ) -> None:
        super().__init__(state + x, grad_mode=True)
        self.builder = TraceBuilder(self, cached)
        self.functions = functions.Functions(self, self.builder, snapshot)
        self.obstacles = Obstacles()
        self.internal_error: Exception | None = None
        self.layout_query: sites.CallSite | None = None
        self.from_numpy: set[int] = set()
        self.reads_before_refusal: int | None = None
        self.writer: LogWriter | None = None
        self._reached = snapshot.reached
        self._stopped = False
        self._verifying = cached is not None
        self._short_cuts = cached is not None and not all_sites
        self._results_are_real = cached is None
        self._strong_zero = strong_zero
        self._aliases = self.builder.aliases
        self._rules = registry.rules()
        self._leaves = len(state)
        floats = (leaf for leaf in state if leaf.dtype in checks.FLOATS_AND_COMPLEX)
        self._largest = Spec.of(max(floats, key=torch.numel))
        self.draws = draws.Draws(self.builder, len(state), self._largest.device)
        self.assertions = assertions.Assertions(self.builder, self._largest.device)
        self.bodies = inner_tracing.InnerBodies(self.builder, self.assertions)
        self.may_count = True
        self._defers_checks = not functorch.in_transform_or_forward_ad()
        self._selections = Selections(self.builder)
        self._device_type = self._largest.device.type
        self._context = call_context(self._device_type)
        # Tangents pass through no_grad, so only where there are none is it a `detach`.
        self._can_detach = torch.is_grad_enabled() and not functorch.in_transform_or_dual_level()
        self._in_no_grad = False
        self._inference_mode = torch.is_inference_mode_enabled()
        self._first_autograd_node = torch_private.next_sequence_nr()
        self._state = state
        self._add_inputs("state", state, range(len(state)) if cached is None else cached.written)
        self._add_inputs("x", x, ())
        if cached is None:
            self._aliases.note_versions(state)

    def start_log(self, x: Leaves) -> None:
        """Have a log written of the call that is about to be made, on the state and this x."""
        self.writer = LogWriter(self.builder, self._state, x, self._device_type)

    def finish(self, results: Leaves) -> Trace:
        """The trace of the step that returned `results`. Raises Unsupported if there is none."""
        self.raise_failure()
        builder = self.builder
        builder.code.site = None
        self._check_for_unseen_writes(results)
        numbers = list(map(builder.tensor, results))
        hidden = [stream.number for stream in self.draws.streams.values()]
        if self.assertions.conditions:
            hidden.insert(0, self.assertions.add_leaf(self._leaves))
        numbers[self._leaves : self._leaves] = hidden
        if self.changed_outside() or any(seen.changed() is not None for seen in builder.versions):
            raise Unsupported(
                "it changes a tensor in place that is not its own",
                "change a clone, or carry that tensor in the state",
            )
        self.functions.check_finished()
        self.bodies.check_finished()
        nodes = range(self._first_autograd_node, torch_private.next_sequence_nr())
        if nodes and (function := hoisting.custom_function_behind(builder.params, nodes)):
            raise hoisting.nonlinear_backward(f"the custom Function {function}")
        if self.layout_query is not None:  # a result's layout follows its operands'
            builder.digests += [hash(param.stride()) for param in builder.params]
        code = tuple(builder.code.instructions)
        dtype = self._largest.dtype.to_real()
        leaves = self._leaves + len(hidden)
        return Trace(code, tuple(numbers), leaves, dtype, self._largest.device)

    def unfinished(self) -> Trace:
        """The calls that have been recorded, also after an obstacle. It has no results."""
        code = tuple(self.builder.code.instructions)
        return Trace(code, (), self._leaves, self._largest.dtype.to_real(), self._largest.device)

    def raise_failure(self) -> None:
        """Raise whatever stopped the recording, if anything did."""
        if self.internal_error is not None:
            raise self.internal_error
        if self.obstacles:
            raise self.obstacles.refusal()

    @property
    def is_verifying(self) -> bool:
        """Whether it holds the step to a cached trace."""
        return self._verifying

    @property
    def results_are_real(self) -> bool:
        """Whether the step sees true values, and not placeholders or samples."""
        return self._results_are_real

    @property
    def strong_zero(self) -> bool:
        """Whether it traces for `strong_zero`."""
        return self._strong_zero

    def takes_bodies(self) -> bool:
        """Until it has stopped recording."""
        return not self._stopped

    def depends_on_layout(self) -> bool:
        """Whether the step has done something that tells how a tensor lies in memory."""
        return self.layout_query is not None or self._aliases.layout_dependence is not None

    def varies(self, tensor: Tensor) -> bool:
        """Whether a tensor depends on the state or x."""
        return tensor in self._aliases or self.obstacles.varies(tensor)

    def note_inner_loop(
        self, loop: Callable[..., Any], inputs: Leaves, why: str, hint: str
    ) -> None:
        """Refuse the step if it is calling `loop`, unrecorded, on `inputs` that vary."""
        if any(map(self.varies, inputs)):
            self.refuse_inner(loop, why, hint)

    def refuse_inner(self, function: Callable[..., Any], why: str, hint: str) -> None:
        """Refuse the step for its call of one of our functions, unless it has been refused."""
        if not self._stopped:
            site = sites.find(function, sys._getframe())
            self._refuse(site.unsupported(why=why, hint=hint), site)
        self.obstacles.wants_more = False  # the function's own calls are not the user's

    def changed_outside(self) -> bool:
        """Whether the step has changed a tensor that it did not make."""
        if self.effect or any(seen.changed() is not None for seen in self.captured_versions):
            return True
        return self.builder.unversioned.happened()

    def written_leaves(self) -> frozenset[int]:
        """The places of the leaves of the state that recorded calls have written."""
        numbers = enumerate(map(self._aliases.base_number, self._state))
        return frozenset(i for i, number in numbers if number != i)

    def parameters(self) -> list[Tensor]:
        """The tensors that the trace's inputs of kind "param" stand for."""
        return self.builder.params

    def digest(self, value: object) -> int:
        """As for any observer, but 0 for a tensor that varies, which the trace describes."""
        if isinstance(value, Tensor) and value in self._aliases:
            return 0
        return super().digest(value)

    def intercepts(self, func: Callable[..., Any], args: tuple[Any, ...]) -> bool:
        """Any script, and a user's Function unless it can be hoisted.

        One on parameters alone cannot if they need a gradient, since its backward would be given
        the sum of the steps' cotangents.
        """
        if func is primitives.call_script:
            return True
        if not functions.is_users(args[0]):
            return False
        return any(self.varies(t) or functorch.needs_grad(t) for t in tensors_in(args))

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Container[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Handle one call. It runs once, and only PyTorch's own exceptions reach the step."""
        if Tally in types:
            return NotImplemented
        kwargs = kwargs or {}
        writer = None if self._stopped else self.writer
        if func in registry.METADATA and not self._selections.is_length_query(func, args, kwargs):
            if writer is not None:
                writer.note_query(args, kwargs)
            return func(*args, **kwargs)
        call = None
        try:
            if writer is not None:
                writer.before_call()
            result = (
                self._quick_placeholder(func, args) if self._short_cuts and not kwargs else None
            )
            if result is None:
                call = TorchCall(func, args, kwargs)
                if call.name == "custom_function_call" and self.intercepts(func, args):
                    call = TorchCall(primitives.apply_function, args, kwargs)  # torch.func's form
                result = self._handle(call)
            if writer is not None and not self._stopped:
                writer.after_call(func, args, kwargs, result)
            return result
        except Exception as error:
            if call is not None and call.raised:
                raise
            self.internal_error = self.internal_error or error
        self._stop()
        if call is not None and call.returned:
            return call.result
        return func(*args, **kwargs)

    def _capture(self, tensor: Tensor) -> int:
        if id(tensor) not in self._reached and hoisting.is_from_numpy(tensor):
            self.from_numpy.add(len(self.captured_versions))
        return super()._capture(tensor)

    def _add_inputs(self, kind: InputKind, leaves: Leaves, writable: Container[int]) -> None:
        for i, leaf in enumerate(leaves):
            number = self.builder.code.append(Instruction(Input(kind, i), spec=Spec.of(leaf)))
            self._aliases.bind(leaf, number, writable=i in writable)

    def _quick_placeholder(self, func: Callable[..., Any], args: tuple[Any, ...]) -> Tensor | None:
        """Most calls of a known step take this path, so it sets the cost of a warm `loop`."""
        rule = self._rules.get(func)
        if self._stopped or rule is None or rule.may_alias:
            return None
        if self._in_no_grad or self._context != call_context(self._device_type):
            return None
        return self.builder.quick_placeholder(func, args)

    def _handle(self, call: TorchCall) -> Any:
        """Record a call, hoist it, or only observe it, and return its result."""
        if self._stopped:
            self._stop()
            return self._run_after_refusal(call)
        try:
            if call.is_query():
                return self._answer(call)
            if not self._must_record(call):
                return self._hoist(call)
            if (passing := self._passing_value(call)) is not None:
                return self._record_check(call, passing)
            return self._record_detached(call) if self._in_no_grad else self._record(call)
        except Unsupported as refusal:
            self._refuse(refusal, sites.find(call.callee, sys._getframe(2)))
        result = call.result if call.returned else self._run_unrecorded(call)
        if any(map(self.varies, call.tensors)):
            self.obstacles.note_varying(tensors_in(result))
        return result

    def _run_after_refusal(self, call: TorchCall) -> Any:
        """Observe a call, and note if it is an obstacle too."""
        result = self._run_unrecorded(call)
        if not self.obstacles.wants_more or not any(map(self.varies, call.tensors)):
            return result
        self.obstacles.note_varying(tensors_in(call.args[:1] if call.in_place else result))
        if not call.is_query() and self._passing_value(call) is None:
            site = self.builder.code.site = sites.find(call.callee, sys._getframe(3))
            try:
                call_checks.check_function(self.builder, call)
                call_checks.checked_results(self.builder, call)
            except Unsupported as refusal:
                self.obstacles.add(refusal, site)
            else:
                if self.obstacles.is_first_such_call(site, result):
                    self._record_form(call)
        return result

    def _record_form(self, call: TorchCall) -> None:
        """Record a call that has run after an obstacle, only to find out if it would fuse."""
        is_special = call.func in (primitives.apply_function, primitives.call_script)
        if is_special or call.in_place or draws.is_draw(call) or indexing.is_slicing(call):
            return
        for tensor in call.tensors:
            if tensor not in self._aliases and self.obstacles.varies(tensor):
                source = Input("x", len(self.builder.code.instructions))
                number = self.builder.code.append(Instruction(source, spec=Spec.of(tensor)))
                self._aliases.bind(tensor, number, writable=False)
        rule = None if call.gives_values_and_indices() else self._rules.get(call.func)
        with contextlib.suppress(Unsupported):  # the calls that were left out may be the cause
            if rule is not None and rule.pointwise and not rule.may_alias:
                emission.record_pointwise(self.builder, call)
            else:
                emission.record_general(self.builder, call)

    def _refuse(self, refusal: Unsupported, site: sites.CallSite | None = None) -> None:
        """Stop recording."""
        if not self._stopped:
            self.reads_before_refusal = len(self.builder.reads)
        self.obstacles.add(refusal, site)
        self._stop()

    def _stop(self) -> None:
        self._stopped = True
        if not self._results_are_real:
            raise TraceMismatch

    def _must_record(self, call: TorchCall) -> bool:
        """Whether a call varies or draws, or has a derivative that `strong_zero` must guard."""
        for tensor in call.tensors:
            if tensor in self._aliases:
                return True
        if call.func is primitives.apply_function or draws.is_draw(call):
            return True
        if call.func in inner_tracing.MARKS:
            return True
        if self._strong_zero and call.name not in _VIEWS:
            return any(tensor.requires_grad for tensor in call.tensors)
        return False

    def _answer(self, call: TorchCall) -> object:
        """Make a call that reads no values, though its answer may depend on a layout."""
        answer = call.run()
        if call.name == "is_contiguous":
            self.builder.note_read(answer)
            if self.layout_query is None and call.tensors[0] in self._aliases:
                self.layout_query = sites.find(call.callee, sys._getframe(3))
        return answer

    # Calls on constants

    def _hoist(self, call: TorchCall) -> Any:
        if self._inference_mode and call.in_place:
            raise Unsupported(
                "it works in place under inference_mode, which hides what changes",
                "use torch.no_grad instead",
            )
        had_grad = torch.is_grad_enabled()
        result = self._run_unrecorded(call)
        # `no_grad` switches gradients off by a call. A custom Function does so unseen.
        if self._can_detach and torch.is_grad_enabled() != had_grad:
            self._in_no_grad = had_grad
        self._aliases.note_hoisted(call.name, call.tensors, result)
        return result

    def _run_unrecorded(self, call: TorchCall) -> Any:
        """Run a call, and note what would make running it only once differ from the plain loop."""
        result = self._run_observed(call)
        if call.args and isinstance(call.args[0], Tensor):
            if call.name in hoisting.HOOKS:
                self._note_hook(call)
            elif call.name in hoisting.UNVERSIONED_ACCESS:
                self._note_unversioned_access(call)
        # Under torch.func a Function is applied by this call, and not found in the graph.
        is_function = call.name == "custom_function_call" and hoisting.is_custom(call.args[0])
        if is_function and any(map(functorch.needs_grad, call.tensors)):
            name = call.args[0].__name__
            self._refuse(hoisting.nonlinear_backward(f"the custom Function {name}"))
        if isinstance(result, _PYTHON_VALUES) and not tensors_in(result):
            self.builder.note_read(result)
        return result

    def _run_observed(self, call: TorchCall) -> Any:
        digest = self.before_call(call.func, call.args, call.kwargs)
        result = self.functions.run(call) if call.func is primitives.apply_function else call.run()
        self.after_call(call.func, call.args, call.kwargs, result, digest)
        return result

    def _note_hook(self, call: TorchCall) -> None:
        if call.name != "grad_fn" and self.is_captured(call.args[0]):
            self.effect = "a tensor's hooks"
        if call.result is not None:
            self._refuse(hoisting.nonlinear_backward(f"`{call.name}`"))

    def _note_unversioned_access(self, call: TorchCall) -> None:
        tensor = call.args[0]
        if self._aliases.is_fresh(tensor) or tensor in self._aliases:
            return
        if call.name == "__set__":  # as in `tensor.data = ...`
            self.effect = "a tensor"
        elif call.name in hoisting.EXPORTS:
            self.builder.unversioned.watch_memory(tensor)
        elif isinstance(call.result, Tensor):
            self.builder.unversioned.watch_alias(call.result)

    # Calls that vary

    def _record(self, call: TorchCall) -> Any:
        builder = self.builder
        limits.check_calls(len(builder.code.instructions) + 1)
        builder.code.site = sites.find(call.callee, sys._getframe(3))
        call_checks.check_function(builder, call)
        call_checks.check_classes(builder, call)
        self._check_context()
        self._check_for_unseen_writes(call.tensors)
        if call.in_place:
            self._prepare_write(call)
        rule = None if call.gives_values_and_indices() else self._rules.get(call.func)
        allocates = rule is not None and not rule.may_alias  # so a placeholder can stand for it
        pointwise = allocates and rule is not None and rule.pointwise
        selects = self._selections.takes(call)
        if self._verifying and allocates and not call.in_place and not selects:
            return builder.placeholder(call, pointwise=pointwise)
        if call.func in inner_tracing.MARKS:
            real, defers = self._results_are_real, self._can_defer_check()
            self.bodies.record(call, on_real_values=real, defers_checks=defers)
        elif selects:
            if self._in_no_grad:
                raise self._selections.refusal("it is under no_grad")
            real = self._results_are_real
            self._selections.record(call, pointwise=pointwise, on_real_values=real)
        elif draws.is_draw(call):
            self._record_draw(call)
        elif pointwise:
            call.run()
            emission.record_pointwise(builder, call)
        elif indexing.is_slicing(call):
            call.run()
            emission.record_slicing(builder, call)
        elif call.func is primitives.apply_function:
            self.functions.record(call, self._run_checked)
        elif call.func is primitives.call_script:
            self._run_checked(call)
            emission.record_script(builder, call)
        else:
            self._run_checked(call)
            emission.record_general(builder, call)
        if not self._verifying:
            self._aliases.note_versions(call.tensors + tensors_in(call.result))
        return call.result

    def _can_defer_check(self) -> bool:
        return self._defers_checks and self.bodies.can_pass_checks_on

    def _passing_value(self, call: TorchCall) -> bool | None:
        """What a call must give, if it is a check that can wait for the end of the loop."""
        if not self._can_defer_check() or not assertions.reads_a_truth_value(call):
            return None
        return None if self._selections.takes(call) else assertions.passing_value(sys._getframe())

    def _record_check(self, call: TorchCall, passing: bool) -> bool:
        self.builder.code.site = sites.find(call.callee, sys._getframe(3))
        self._check_for_unseen_writes(call.tensors)
        if self._results_are_real and self.may_count and call.run() != passing:
            call_checks.checked_results(self.builder, call)  # which refuses it
        self.assertions.record(call, passing)
        return passing

    def _check_for_unseen_writes(self, tensors: Iterable[Tensor]) -> None:
        if not self._verifying and any(map(self._aliases.has_unseen_write, tensors)):
            raise Unsupported(
                "it writes in place outside PyTorch's own calls, as a scripted module does",
                "write that part in plain PyTorch",
            )

    def _record_detached(self, call: TorchCall) -> Any:
        """Record a call under `no_grad`, whose results are as if they had been detached."""
        aliases = self._aliases
        with_history = [tensor for tensor in call.tensors if not aliases.is_detached(tensor)]
        result = self._record(call)
        for tensor in tensors_in(call.args[:1] if call.in_place else result):
            if any(tensor is other for other in with_history):
                raise self.builder.unsupported(
                    "under no_grad",
                    why="it writes or returns a tensor that may have a history",
                    hint="apply it to a detach().clone()",
                )
            if tensor in aliases and not aliases.is_detached(tensor):
                aliases.detach(tensor, with_aliases=call.in_place)
        return result

    def _check_context(self) -> None:
        """Refuse a call that means something else here than its instruction would."""
        expected = (False, *self._context[1:]) if self._in_no_grad else self._context
        if expected != call_context(self._device_type):
            raise self.builder.unsupported(
                "under the step's own autocast or grad mode, or inside a Function of PyTorch's or "
                "one under another mode",
                hint="use detach() for no_grad, and open autocast around the loop",
            )

    def _prepare_write(self, call: TorchCall) -> None:
        if call.args and self._aliases.prepare_write(call.args[0], self.builder.copy_as_parameter):
            return
        if self._inference_mode:  # no version will show the write
            self.effect = self.effect or "a tensor"
        raise self.builder.unsupported(
            "in place on x, or on a tensor that outlives the step or is shared",
            hint="write into a clone()",
        )

    def _record_draw(self, call: TorchCall) -> None:
        if self._verifying:  # no cached trace has a draw
            raise TraceMismatch
        if self.bodies.is_open:
            raise self.builder.unsupported(
                "inside an inner loop", hint="draw the numbers before it, and pass them as its xs"
            )
        if self.layout_query is None and any(tensor in self._aliases for tensor in call.tensors):
            self.layout_query = self.builder.code.site
        self.draws.record(call, self._run_observed)

    def _run_checked(self, call: TorchCall) -> None:
        """Run a call that is not pointwise, and refuse any write that its name does not show."""
        before = [TensorVersion.of(tensor) for tensor in call.tensors]
        if not self._results_are_real:
            indexing.zero_indices(self.builder, call)
        self._run_observed(call)
        if not call.in_place and any(seen.changed() is not None for seen in before):
            raise self.builder.unsupported("in place", hint="use a form that returns its result")


def open_tracers() -> list[Tracer]:
    """Those of the steps that the caller is inside."""
    if not torch_private.function_mode_count():
        return []
    return [mode for mode in torch_private.function_modes() if isinstance(mode, Tracer)]
