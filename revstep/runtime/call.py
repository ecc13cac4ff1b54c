"""A user's step with its arguments, as a function of flat tuples of tensors."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from revstep.core import checks, torch_private
from revstep.core.specs import Leaves, Spec


class Tree:
    """The structure of nested containers, with the shape, dtype and device of each tensor."""

    def __init__(self, name: str, value: object) -> None:
        paths, self.spec = torch_private.tree_flatten_with_path(value)
        self._bare = isinstance(value, Tensor)
        self._present = [leaf is not None for _, leaf in paths]
        found = [
            (name + torch_private.keystr(path), leaf) for path, leaf in paths if leaf is not None
        ]
        self.name, self.names = name, [name for name, _ in found]
        self.specs = tuple(Spec.of(checks.dense_tensor(*pair)) for pair in found)

    def build(self, leaves: Leaves) -> Any:
        if self._bare:
            return leaves[0]
        tensors = iter(leaves)
        return self.spec.unflatten([next(tensors) if there else None for there in self._present])

    def leaves(self, value: object, step: int = 0) -> Leaves:
        """The tensors of a value that must be like the first."""
        try:
            found: list[Any] = [value] if self._bare else self.spec.flatten_up_to(value)
            if [leaf is not None for leaf in found] != self._present:
                raise ValueError("None took a tensor's place, or a tensor None's")
        except ValueError as error:
            names = [
                self.name + torch_private.keystr(p)
                for p, _ in torch_private.tree_leaves_with_path(value)
            ]
            raise ValueError(
                f"{self.name} changed structure at step {step}, from {self.names} to {names} "
                f"({error}); return the same containers and keys at every step"
            ) from None
        leaves = tuple(itertools.compress(found, self._present))
        for name, spec, leaf in zip(self.names, self.specs, leaves, strict=True):
            dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided
            if not dense or Spec.of(leaf) != spec:
                checks.refuse_proxy(name, leaf)
                now = describe(Spec.of(leaf)) if dense else f"a {type(leaf).__name__}"
                raise ValueError(
                    f"{name} changed at step {step}, from {describe(spec)} to {now}; give it "
                    "from the start the form that the step returns, or convert it in the step"
                )
        return leaves


def describe(spec: Spec) -> str:
    return f"{str(spec.dtype).removeprefix('torch.')}{list(spec.shape)} on {spec.device}"


class Call:
    """It keeps no tensor of the state or `xs`: `bind` hands those to the caller."""

    def __init__(self, step: Callable[..., Any], scanning: bool, every: int) -> None:
        if not callable(step):
            raise TypeError(f"step must be callable, got {type(step).__name__}; it comes first")
        self.step, self.scanning = step, scanning
        self.every = every
        self.y: Tree | None = None
        self._reordered: torch_private.TreeSpec | None = None

    def bind(
        self, state: object, xs: object, args: tuple[object, ...], steps: int | None
    ) -> tuple[Leaves, Leaves, Leaves]:
        """Return the tensors of `state`, `xs` and `args`."""
        self.state, self.xs = Tree("state", state), Tree("xs", xs)
        self.steps = self._count(steps)
        self.args = list(args)
        self.arg_names: list[str] = []
        self._args: list[tuple[torch_private.TreeSpec | None, list[object]]] = []
        tensors: list[Tensor] = []
        for index, arg in enumerate(args):
            paths, spec = torch_private.tree_flatten_with_path(arg)
            if not any(isinstance(leaf, Tensor) for _, leaf in paths):
                self._args.append((None, [arg]))
                continue
            self._args.append((spec, [_TENSOR if isinstance(v, Tensor) else v for _, v in paths]))
            for path, leaf in paths:
                if isinstance(leaf, Tensor):
                    self.arg_names.append(f"args[{index}]{torch_private.keystr(path)}")
                    tensors.append(leaf)
        return self.state.leaves(state), self.xs.leaves(xs), tuple(tensors)

    @property
    def device(self) -> torch.device:
        """Where kernels run: with the state's largest float32 or float64 leaf, as the trace has it.

        Other leaves, `xs` and `args` may be elsewhere. Kernels get copies of those that they read.
        """
        floats = [spec for spec in self.state.specs if spec.dtype in checks.FLOATS]
        candidates = floats or self.state.specs
        if not candidates:
            return torch.device("cpu")
        return max(candidates, key=lambda spec: math.prod(spec.shape)).device

    def arguments(self, tensors: Leaves) -> list[object]:
        """`args`, with these tensors in the place of its own."""
        rest = iter(tensors)
        return [
            leaves[0]
            if spec is None
            else spec.unflatten([next(rest) if leaf is _TENSOR else leaf for leaf in leaves])
            for spec, leaves in self._args
        ]

    def objects(self) -> list[object]:
        """What `args` holds besides its tensors."""
        return [leaf for _, leaves in self._args for leaf in leaves if leaf is not _TENSOR]

    def __call__(
        self, t: int, state: Leaves, x: Leaves, args: list[object], keep: bool = False
    ) -> tuple[Leaves, Leaves]:
        """Step t's next state, and its outputs if they are kept."""
        if not self.scanning:
            return self._next(t, self.step(self._built(t, state), *args)), ()
        result = self.step(self._built(t, state), self.xs.build(x), *args)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"step must return a pair (state, y), got {type(result).__name__}; return "
                "(state, None) for no output, or use revstep.loop"
            )
        kept = keep or (t + 1) % self.every == 0
        if (kept and t < self.every) or self.y is None:
            self.y = Tree("y", result[1])
        return self._next(t, result[0]), self.y.leaves(result[1], t) if kept else ()

    def empty_outputs(self) -> Leaves:
        specs = self.y.specs if self.y else ()
        return tuple(spec.stack(self.steps // self.every) for spec in specs)

    def result(self, state: Leaves, ys: Leaves) -> Any:
        if not self.scanning:
            return self._built(self.steps, state)
        return self._built(self.steps, state), self.y.build(ys) if self.y else None

    def _next(self, t: int, state: object) -> Leaves:
        leaves = self.state.leaves(state, t)
        if t == 0 and (spec := torch_private.tree_structure(state)) != self.state.spec:
            self._reordered = spec
        return leaves

    def _built(self, t: int, state: Leaves) -> Any:
        """After the first step, dicts have their keys in the order that the step gives them."""
        built, spec = self.state.build(state), self._reordered
        return spec.unflatten(spec.flatten_up_to(built)) if t and spec is not None else built

    def _count(self, steps: int | None) -> int:
        source = "steps is"
        count = None if steps is None else checks.step_count(steps)
        for name, spec in zip(self.xs.names, self.xs.specs, strict=True):
            if not spec.shape:
                raise ValueError(f"{name} has no axis of steps; pass what is constant after xs")
            if count is None:
                source, count = f"{name} has", spec.shape[0]
            if spec.shape[0] != count:
                raise ValueError(
                    f"{name} has {spec.shape[0]} entries along its first axis but {source} "
                    f"{count}; each leaf of xs needs one entry per step"
                )
        if count is None:
            raise ValueError("steps is needed when there is no xs to count; pass steps=")
        return count


_TENSOR = object()
