"""A field: one value of the state, and the variables that hold it."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from revstep.core import trees
from revstep.core.specs import Spec
from revstep.eager.implicit_state.scopes import Variable
from revstep.eager.python_state.readers import UNSET
from revstep.runtime.call import describe


class Contents(NamedTuple):
    """A nested value as it was at some moment, whatever has since been done to its containers."""

    paths: list[str]
    leaves: list[Any]
    specs: list[Spec | None]  # a step that asked its tensors would seem to capture them
    structure: trees.Structure

    @classmethod
    def of(cls, value: object) -> "Contents":
        """`value` as it is at this moment."""
        found, structure = trees.flatten(value)
        leaves = [leaf for _, leaf in found]
        specs = [Spec.of(leaf) if isinstance(leaf, Tensor) else None for leaf in leaves]
        return cls([path for path, _ in found], leaves, specs, structure)

    def tensors(self) -> list[Tensor]:
        """Those of its leaves that are tensors."""
        return [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]

    def filled(self, tensors: Iterator[Tensor]) -> object:
        """A new value like this, with the next of `tensors` in the place of each of its own."""
        leaves = [next(tensors) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        return self.structure.unflatten(leaves)

    def tensors_of(self, value: object) -> list[Tensor] | None:
        """Those of `value`, in this order. None if anything but their values differs."""
        try:
            leaves = self.structure.flatten_up_to(value)
        except ValueError:
            return None
        tensors = []
        for old, spec, new in zip(self.leaves, self.specs, leaves, strict=True):
            if isinstance(new, Tensor) and Spec.of(new) == spec:
                tensors.append(new)
            elif not trees.is_same(old, new):
                return None
        return tensors


class Field(NamedTuple):
    """A tensor that the callable writes in place, or a nested value that it rebinds.

    Attributes:
        variables: Several only for a tensor that is written and never rebound.
        contents: Of its value before the loop.
        written: For each of its tensors, whether the callable writes it in place.
        is_rebound: Whether the variable is given another object at each step.
    """

    variables: list[Variable]
    contents: Contents
    written: list[bool]
    is_rebound: bool

    def names(self) -> list[str]:
        """What messages call its tensors."""
        label = self.variables[0].label
        pairs = zip(self.contents.paths, self.contents.leaves, strict=True)
        return [label + path for path, leaf in pairs if isinstance(leaf, Tensor)]


def containers_in(value: object) -> list[object]:
    """`value` if it is a container or a dataclass, and all such that are nested in it."""
    items: list[object]
    if isinstance(value, dict):
        items = list(value.values())
    elif isinstance(value, tuple | list):
        items = list(value)
    elif dataclasses.is_dataclass(type(value)):
        items = [getattr(value, field.name, None) for field in dataclasses.fields(value)]  # type: ignore[arg-type]
    else:
        return []
    return [value, *(inner for item in items for inner in containers_in(item))]


def describe_change(variable: Variable, old: object, new: object) -> str:
    """As in "changes `self.n` from 0 to 1"."""
    return f"changes `{variable.label}` from {_describe(old)} to {_describe(new)}"


def _describe(value: object) -> str:
    if value is UNSET:
        return "having no value"
    if isinstance(value, Tensor):
        return describe(Spec.of(value))
    if value is None or isinstance(value, int | float | complex | str):
        return f"{value!r:.30}"
    return f"a {type(value).__name__}"
