"""The form of a solve's vectors, and the checks of the user's values against it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from revstep.api import promises
from revstep.compiler.executor.solves.closures import UserFunction
from revstep.compiler.frontend.inner_calls import Closure
from revstep.core import checks, trees
from revstep.core.specs import Leaves, Spec, Specs
from revstep.core.tensors import as_real
from revstep.runtime.call import describe


class Form(NamedTuple):
    """The form of the user's vectors. The solver has tuples of real tensors in their place.

    Attributes:
        name: That of the argument which has this form.
        structure: Its containers.
        paths: To each of its tensors.
        specs: Of those.
    """

    name: str
    structure: trees.Structure
    paths: tuple[str, ...]
    specs: Specs

    @classmethod
    def of(cls, name: str, value: object) -> "Form":
        """The form of the argument of this name."""
        found, structure = trees.flatten(value)
        if not found:
            raise ValueError(f"{name} holds no tensors; pass a tensor, or a container of some")
        paths = tuple(path for path, _ in found)
        specs = tuple(Spec.of(checks.dense_tensor(name + path, leaf)) for path, leaf in found)
        for path, spec in zip(paths, specs, strict=True):
            _check_leaf(name + path, spec, name + paths[0], specs[0])
        return cls(name, structure, paths, specs)

    @property
    def dtype(self) -> torch.dtype:
        """That of the real tensors."""
        return self.specs[0].dtype.to_real()

    def flatten(self, what: str, value: Any) -> Leaves:
        """The real tensors of a value that must have this form. Messages call it `what`."""
        cure = f"it must have the containers, shapes and dtypes of {self.name}"
        try:
            leaves = [value] if self.paths == ("",) else self.structure.flatten_up_to(value)
        except ValueError as error:
            raise ValueError(f"{what} has another structure ({error}); {cure}") from None
        for path, spec, leaf in zip(self.paths, self.specs, leaves, strict=True):
            is_dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided
            if not is_dense or Spec.of(leaf) != spec:
                found = describe(Spec.of(leaf)) if is_dense else f"a {type(leaf).__name__}"
                raise ValueError(
                    f"{what} has {found} where {self.name}{path} is {describe(spec)}; {cure}"
                )
        return tuple(map(as_real, leaves))

    def unflatten(self, leaves: Leaves) -> Any:
        """The value of this form that has these real tensors."""
        pairs = zip(leaves, self.specs, strict=True)
        return self.structure.unflatten(
            [torch.complex(*t.unbind(-1)) if spec.dtype.is_complex else t for t, spec in pairs]
        )

    def closure(self, name: str, function: Any, args: tuple[object, ...]) -> Closure:
        """The user's function, as one of real tensors."""
        function, promise = promises.unwrap(function)
        if promise is not None:
            promise = promise._replace(variant=(promise.variant, self.paths, self.specs))
        flat = UserFunction(_call_flat, self, f"the result of {name}", function)
        flat.promise = promise
        return Closure(flat, args)


def _call_flat(form: Form, what: str, function: Any, leaves: Leaves, *args: object) -> Leaves:
    return form.flatten(what, function(form.unflatten(leaves), *args))


def _check_leaf(name: str, spec: Spec, first_name: str, first: Spec) -> None:
    if spec.dtype not in checks.FLOATS_AND_COMPLEX:
        raise TypeError(
            f"{name} must be float32, float64 or complex, got {spec.dtype}; convert it with "
            f"{name}.float() or {name}.double()"
        )
    if (spec.dtype.to_real(), spec.device) != (first.dtype.to_real(), first.device):
        raise ValueError(
            f"{name} is {describe(spec)} but {first_name} is {describe(first)}; give all the "
            "unknowns one precision and one device"
        )
    if not spec.nbytes:
        raise ValueError(f"{name} is empty, with shape {tuple(spec.shape)}; leave it out")
