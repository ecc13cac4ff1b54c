"""Finds the rule of a PyTorch call."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from revstep.compiler.frontend.rules import (
    activations,
    cells,
    complex_values,
    convolution,
    extrema,
    indexed,
    integers,
    losses,
    movement,
    normalization,
    pointwise,
    pooling,
    products,
    reductions,
    sampling,
    views,
)
from revstep.compiler.frontend.rules.rule import Rule
from revstep.core import torch_private

_FUNCTIONS = "numel is_floating_point is_complex is_signed is_same_size get_device result_type"
_METHODS = """size dim ndimension numel nelement __len__ element_size is_floating_point is_complex
    is_signed is_same_size get_device"""
_PROPERTIES = """shape ndim dtype itemsize nbytes device is_cuda is_cpu is_mps is_xpu is_meta layout
    is_nested is_sparse is_sparse_csr is_mkldnn is_quantized"""

# The calls that read no values. They need no rule, as their answers are the same at every step.
METADATA = frozenset(
    [getattr(torch, name) for name in _FUNCTIONS.split()]
    + [getattr(Tensor, name) for name in _METHODS.split()]
    + [getattr(Tensor, name).__get__ for name in _PROPERTIES.split()]
)

# Their reflected operators, such as `__radd__`, mean the same.
_COMMUTATIVE = ("add", "mul", "and", "or", "xor")


@functools.cache
def rules() -> dict[object, Rule]:
    """Each rule, by every function that a `TorchFunctionMode` may be handed for its calls."""
    every_rule = [*pointwise.RULES, *movement.RULES, *convolution.RULES, *reductions.RULES]
    every_rule += [*extrema.RULES, *views.RULES, *pooling.RULES, *indexed.RULES, *sampling.RULES]
    every_rule += [*activations.RULES, *losses.RULES, *normalization.RULES, *products.RULES]
    every_rule += cells.RULES
    return _by_function(every_rule)


@functools.cache
def integer_rules() -> dict[object, Rule]:
    """The same, for calls that compute in an integer dtype."""
    shared = {function: rule for function, rule in rules().items() if rule.on_integers}
    return shared | _by_function(integers.RULES)


@functools.cache
def complex_rules() -> dict[object, Rule]:
    """The same, for calls that take or give complex values."""
    shared = {function: rule for function, rule in rules().items() if rule.on_complex}
    return shared | _by_function(complex_values.RULES)


def has_rule(function: object) -> bool:
    """Whether a call has a rule in any dtype."""
    return function in rules() or function in integer_rules() or function in complex_rules()


def _by_function(listed: Sequence[Rule]) -> dict[object, Rule]:
    by_name = {f: rule for rule in listed for name in rule.calls for f in functions_named(name)}
    return by_name | {function: rule for rule in listed for function in rule.functions}


def functions_named(name: str) -> list[Callable[..., object]]:
    """The functions, methods and operators of this name, with their in-place forms."""
    forms = [name, f"__{name}__", f"{name}_", f"__i{name}__"]
    if name in _COMMUTATIVE:
        forms.append(f"__r{name}__")
    owners = (torch, Tensor, torch_private.TensorBase, torch.nn.functional, torch.special)
    found = (vars(owner).get(form) for owner in owners for form in forms)
    return [function for function in found if callable(function)]
