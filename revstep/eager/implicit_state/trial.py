"""Finds a callable's state, by calling it once on copies and then undoing what it did.

Each variable that holds a tensor in use gets a *stand-in*: its own view of a copy. So identity
shows which variables are rebound, even to a tensor that they shared. Versions show the writes.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from revstep.core import functorch, torch_private, tracing, trees
from revstep.core.overlap import overlap
from revstep.eager.implicit_state import scopes
from revstep.eager.implicit_state.fields import Contents, Field, containers_in, describe_change
from revstep.eager.implicit_state.logs import Log
from revstep.eager.implicit_state.scopes import Scope, Scopes, Values, Variable
from revstep.eager.implicit_state.tally import NUMBERS
from revstep.eager.observer import CallObserver, under
from revstep.eager.python_state.libraries import is_sharded_tensor
from revstep.eager.python_state.snapshot import Snapshot, objects_in_reach
from revstep.runtime import rng
from revstep.runtime.state_writes import writable_copy, write_count

HINT = (
    "between steps only the tensors and numbers in its variables may change, so keep a counter in "
    "an attribute, return what you would keep, and pass what varies as xs"
)


class ImplicitState(NamedTuple):
    """What a trial has found.

    Attributes:
        scopes: Where the callable's variables are.
        fields: The state.
        constants: The other tensors that it can name, each after its label.
        counters: The variables whose Python numbers it changes, with their values.
        logs: The lists that it appends tensors to.
        generators: Those that it may draw from.
        unsettled: What this step does that a loop cannot repeat, though later ones may not.
    """

    scopes: Scopes
    fields: list[Field]
    constants: list[tuple[str, Tensor]]
    counters: dict[Variable, Any]
    logs: list[Log]
    generators: rng.Generators
    unsettled: str | None = None


class _StandIn(NamedTuple):
    variable: Variable
    original: Tensor
    copy: Tensor
    start: Tensor  # the copy's memory, which setting its `.data` would replace
    writes: int  # to the copy, before the call


def refuse(what: str, hint: str = HINT) -> NoReturn:
    """Raise for a callable that does `what`, a clause."""
    raise RuntimeError(f"repeat cannot run a step that {what}; {hint}")


def find_state(
    step: Callable[..., Any], x: Sequence[object], arguments: list[object]
) -> ImplicitState:
    """The state of `step(*x, *arguments)`. No variable, tensor or generator is left changed."""
    reached = objects_in_reach(step, *arguments)
    found = Scopes(step, arguments, reached)
    with found.preserved() as originals:
        stand_ins = _bind_stand_ins(originals, reached)
        snapshot = Snapshot.of((step, *arguments))
        observer = CallObserver(())
        generators = rng.Generators(stand_in.copy.device for stand_in in stand_ins)
        with found.preserved() as before, generators.preserved():
            try:
                with under(observer), snapshot.watching():
                    step(*x, *arguments)
            finally:
                with functorch.outside_transforms():
                    for generator, state in observer.generators.items():
                        generator.set_state(state)
            changes = _changes(before, found.read())
        if snapshot.consumes:
            refuse(f"uses up {snapshot.opaque}")
        if (changed := snapshot.change(caches=False, tensors=False)) is not None:
            refuse(f"changes `{changed}`")
        written = _written(stand_ins, observer)
    trial = _Trial(found, stand_ins, written, observer)
    generators.adopt(observer.generators, ())
    return trial.state(originals, changes, generators)


def _bind_stand_ins(readings: dict[Scope, Values], reached: dict[int, object]) -> list[_StandIn]:
    copies: dict[int, Tensor] = {}  # by the id of the original
    stand_ins = []
    for scope, values in readings.items():
        for variable, tensor in scopes.tensor_variables(scope, values):
            if id(tensor) not in reached or not _is_dense(tensor):
                continue
            if is_sharded_tensor(type(tensor)):
                refuse("uses a DTensor", "pass the state to loop or scan instead")
            if id(tensor) in copies:
                copy = copies[id(tensor)].view_as(tensor)
            else:
                copy = copies[id(tensor)] = writable_copy(tensor)
            variable.set(copy)
            stand_ins.append(_StandIn(variable, tensor, copy, copy.detach(), write_count(copy)))
    return stand_ins


def _is_dense(tensor: Tensor) -> bool:
    return not is_lazy(tensor) and tensor.layout == torch.strided and not tensor.is_nested


def _changes(before: dict[Scope, Values], after: dict[Scope, Values]) -> dict[Variable, object]:
    """The variables that were rebound, each with a copy of its new value's containers."""
    changes = {}
    for scope, values in after.items():
        for key in scopes.rebound(before[scope], values):
            variable = Variable(scope, key)
            new = variable.value_in(values)
            if not trees.is_same(variable.value_in(before[scope]), new):
                contents = Contents.of(new)
                changes[variable] = contents.structure.unflatten(contents.leaves)
    return changes


def _written(stand_ins: list[_StandIn], observer: CallObserver) -> set[int]:
    """The ids of the originals whose copies were written, with a new version or without one."""
    written = {id(stand_in.original) for stand_in in stand_ins if _has_changed(stand_in)}
    for alias in observer.aliases:
        if write_count(alias):
            written |= {id(s.original) for s in stand_ins if overlap(alias, s.copy)}
    return written


def _has_changed(stand_in: _StandIn) -> bool:
    _, original, copy, start, count = stand_in
    if write_count(copy) != count:
        return True
    if tracing.is_recording() or not copy.numel():
        return False
    if not overlap(copy, start):
        return True
    # A batch norm updates its statistics without counting a new version.
    now, before = map(functorch.example_value, (copy, original))
    with functorch.outside_transforms():
        return not torch.equal(now, before) and not torch.allclose(now, before, 0, 0, True)


class _Trial:
    """Turns what one call changed into fields. All variables have their own values again."""

    def __init__(
        self, found: Scopes, stand_ins: list[_StandIn], written: set[int], observer: CallObserver
    ) -> None:
        self._scopes = found
        self._stand_ins = stand_ins
        self._written = written
        self._observer = observer

    def state(
        self,
        originals: dict[Scope, Values],
        changes: dict[Variable, object],
        generators: rng.Generators,
    ) -> ImplicitState:
        if self._observer.effect is not None:
            refuse(f"changes {self._observer.effect.rstrip(',')}", "do that outside the loop")
        old = {variable: variable.value_in(originals[variable.scope]) for variable in changes}
        # A container that is replaced goes whole into the field of the variable that held it.
        replaced = {id(inner) for value in old.values() for inner in containers_in(value)}

        logs = self._logs(originals, changes, replaced)
        logged = {id(log.items) for log in logs}

        fields = []
        counters = {}
        results: list[Tensor] = []
        unsettled = None
        for variable, new in changes.items():
            if self._is_replaced(variable, replaced) or id(variable.scope.owner) in logged:
                continue
            if type(new) is type(old[variable]) and type(new) in NUMBERS:
                counters[variable] = old[variable]
                continue
            contents = Contents.of(old[variable])
            tensors = contents.tensors_of(new)
            if tensors is None:
                unsettled = unsettled or describe_change(variable, old[variable], new)
                continue
            written = [id(tensor) in self._written for tensor in contents.tensors()]
            fields.append(Field([variable], contents, written, is_rebound=True))
            results += tensors

        in_place: dict[int, Field] = {}  # by the id of the tensor
        constants = []
        for stand_in in self._stand_ins:
            variable, original = stand_in.variable, stand_in.original
            is_written = id(original) in self._written
            if variable._replace(path=()) in changes:
                continue
            if not is_written:
                constants.append(stand_in)
            elif self._is_replaced(variable, replaced):
                continue
            elif id(original) in in_place:
                in_place[id(original)].variables.append(variable)
            else:
                _check_writable(variable, original)
                in_place[id(original)] = Field([variable], Contents.of(original), [True], False)
                results.append(stand_in.copy)
        fields += in_place.values()

        constants = [s for s in constants if id(s.variable.scope.owner) not in replaced]
        named = [(s.variable.label, s.original) for s in constants]
        copies = [(s.variable.label, s.copy) for s in constants]
        self._check_other_tensors(fields)
        if sharing := _sharing(list(in_place.values()), _tensors(in_place.values()), named):
            refuse(sharing, "keep that memory in one tensor, and take views of it in the step")
        unsettled = unsettled or _sharing(fields, _tensors(fields), named)
        unsettled = unsettled or _sharing(fields, results, copies)
        unsettled = unsettled or _overwriting(fields, results, logs)
        return ImplicitState(self._scopes, fields, named, counters, logs, generators, unsettled)

    def _logs(
        self, originals: dict[Scope, Values], changes: dict[Variable, object], replaced: set[int]
    ) -> list[Log]:
        """The lists whose only change is that tensors were appended, and that have one holder."""
        by_scope: dict[Scope, dict[int, object]] = {}
        for variable, new in changes.items():
            owner = variable.scope.owner
            if type(owner) is list and id(owner) not in self._scopes.shared | replaced:
                by_scope.setdefault(variable.scope, {})[variable.key] = new
        logs = []
        for scope, items in by_scope.items():
            appended = Contents.of([items[key] for key in sorted(items)])
            only_grew = min(items) >= len(originals[scope])
            if not only_grew or not 0 < len(appended.tensors()) == len(appended.leaves):
                continue
            for holder, values in originals.items():
                keys = [key for key, value in values.items() if value is scope.owner]
                logs += [Log(scope.owner, Variable(holder, key), appended) for key in keys]
        return logs

    def _is_replaced(self, variable: Variable, replaced: set[int]) -> bool:
        """Whether a variable that has changed lies in one of the containers `replaced`."""
        owner = id(variable.scope.owner)
        if owner in replaced and owner in self._scopes.shared:
            refuse(
                f"changes `{variable.label}`, and replaces `{variable.scope.name}` while another "
                "variable holds it too",
                "give that variable a copy",
            )
        return owner in replaced

    def _check_other_tensors(self, fields: list[Field]) -> None:
        """The call has used tensors that are in no variable, such as default arguments."""
        flags = [flag for field in fields for flag in field.written]
        written = list(itertools.compress(_tensors(fields), flags))
        copies = {id(stand_in.copy) for stand_in in self._stand_ins}
        for seen in self._observer.captured_versions:
            tensor = seen.tensor()
            if tensor is None or id(tensor) in copies:
                continue
            if any(overlap(tensor, s.copy) for s in self._stand_ins):
                continue
            if seen.changed() is not None or any(overlap(tensor, other) for other in written):
                refuse(
                    "writes in place into a tensor which it reaches by no variable that can be "
                    "rebound, but as a default, in a partial, or through a class",
                    "keep it in an attribute, or pass it as an argument",
                )


def _check_writable(variable: Variable, tensor: Tensor) -> None:
    is_parameter = tensor.requires_grad and tensor.is_leaf and not torch_private.is_wrapped(tensor)
    if is_parameter and torch.is_grad_enabled():
        refuse(
            f"writes in place into `{variable.label}`, a leaf that requires a gradient",
            "start from a clone() of it",
        )


def _tensors(fields: Iterable[Field]) -> list[Tensor]:
    return [tensor for field in fields for tensor in field.contents.tensors()]


def _overwriting(fields: list[Field], results: list[Tensor], logs: list[Log]) -> str | None:
    """Describe a log whose entries later steps could overwrite. `results` are the fields' next."""
    # A tensor can pass from one rebound field to another, and be written there.
    any_moves = any(field.is_rebound and any(field.written) for field in fields)
    at_risk = [flag or any_moves for field in fields for flag in field.written]
    for log, tensor in itertools.product(logs, itertools.compress(results, at_risk)):
        if any(overlap(tensor, entry) for entry in log.appended.tensors()):
            return f"appends to `{log.variable.label}` cells that it writes in place, not a clone"
    return None


def _sharing(
    fields: list[Field], tensors: list[Tensor], constants: list[tuple[str, Tensor]]
) -> str | None:
    """Describe one of the fields' `tensors` that is written, and shares cells with another."""
    names = [name for field in fields for name in field.names()]
    written = [flag for field in fields for flag in field.written]
    named = [*zip(names, tensors, strict=True), *constants]
    for i in itertools.compress(range(len(tensors)), written):
        for j, (name, other) in enumerate(named):
            if i != j and overlap(tensors[i], other):
                return f"writes in place into `{names[i]}`, whose memory `{name}` shares"
    return None
