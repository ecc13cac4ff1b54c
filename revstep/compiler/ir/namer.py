"""Identifiers and comments for dumps and generated code, made safely from the user's labels."""

import os
import re

from revstep.compiler.ir.arrays import Access, Array, Kind
from revstep.compiler.ir.labels import Labels
from revstep.compiler.ir.leaves import Scalar
from revstep.compiler.ir.node import Node
from revstep.compiler.ir.origins import Origins, Role

# For each kind of array that the user can have named: the kind that its label is listed under, and
# what is added to that name.
_DERIVED_NAMES = {
    Kind.STATE: ("state", ""),
    Kind.NEXT: ("state", "_next"),
    Kind.STATE_GRAD: ("state", "_grad"),
    Kind.NEXT_GRAD: ("state", "_next_grad"),
    Kind.TAPE: ("state", "_tape"),
    Kind.X: ("x", ""),
    Kind.X_GRAD: ("x", "_grad"),
    Kind.Y: ("y", ""),
    Kind.Y_GRAD: ("y", "_grad"),
    Kind.PARAM: ("param", ""),
    Kind.PARAM_GRAD: ("param", "_grad"),
    Kind.SORTED_PARAM: ("param", "_sorted"),
}
_VALUE_SUFFIXES = {Role.VALUE: "", Role.TANGENT: "_tangent", Role.COTANGENT: "_grad"}
_COMMENT_PREFIXES = {Role.VALUE: "", Role.TANGENT: "tangent of ", Role.COTANGENT: "adjoint of "}

_LONGEST_NAME = 32
_LONGEST_COMMENT = 120


class Namer:
    """Names the arrays and values of one dump or one file.

    A name has only ASCII letters, digits and underscores. An emitter ends each with a suffix of its
    own, so that none can be a keyword or one of its helpers.
    """

    def __init__(self, labels: Labels | None = None) -> None:
        self._labels = labels or Labels()
        self._arrays: dict[Array | Scalar, str] = {}

    def array(self, array: Array) -> str:
        """A name that no other array or scalar has."""
        if array not in self._arrays:
            kind, suffix = _DERIVED_NAMES.get(array.kind, ("", ""))
            label = _identifier(self._labels.arrays.get((kind, array.number)))
            self._arrays[array] = self._unused(label + suffix if label else str(array))
        return self._arrays[array]

    def scalar(self, scalar: Scalar) -> str:
        """A name that no other array or scalar has."""
        if scalar not in self._arrays:
            label = _identifier(self._labels.arrays.get(("scalar", scalar.number)))
            self._arrays[scalar] = self._unused(label or f"scalar{scalar.number}")
        return self._arrays[scalar]

    def value_prefix(self, node: Node, origins: Origins) -> str:
        """The start of a value's name, which a number then ends: "flux_v", or just "v"."""
        result = origins.results.get(node) if self._labels.lines else None
        if result is not None and result.instruction in self._labels.lines:
            variable = _identifier(self._labels.lines[result.instruction].variable)
            if variable:
                return f"{variable}{_VALUE_SUFFIXES[result.role]}_v"
        if isinstance(node.attrs, Scalar):
            return f"{self.scalar(node.attrs)}_v"
        if isinstance(node.attrs, Access) and node.attrs.array.kind is not Kind.SCRATCH:
            return f"{self.array(node.attrs.array)}_v"
        return "v"

    def comment(self, node: Node, origins: Origins) -> str | None:
        """The user's line that a node comes from, as text that can follow `//` or `#`."""
        origin = origins.calls.get(node)
        if origin is None or node.op in ("constant", "scalar"):  # many lines share those
            return None
        line = self._labels.lines.get(origin.instruction)
        if line is None:
            return None
        place = f"{_COMMENT_PREFIXES[origin.role]}{os.path.basename(line.file)}:{line.number}"
        return _single_line(f"{place}: {line.text.strip()}" if line.text.strip() else place)

    def _unused(self, name: str) -> str:
        while name in self._arrays.values():
            name += "_"
        return name


def _identifier(label: str | None) -> str:
    """As "state_u" for "state['u']". It is empty if the label has no letter to start with."""
    words = "_".join(re.findall(r"[A-Za-z0-9]+", label or ""))
    return words.lstrip("0123456789_")[:_LONGEST_NAME]


def _single_line(text: str) -> str:
    """Text that cannot end its comment, nor in C join the next line to it by `\\` or `??/`."""
    printable = "".join(char if char.isprintable() else " " for char in text[:_LONGEST_COMMENT])
    return printable.replace("\\", " ").replace("??", "? ?").rstrip("/ ")
