"""Defining `torch.library` operators that have their own autograd kernels.

`torch.library.custom_op` has no forward mode, and drops a tangent without a word.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from revstep.core import torch_private, tracing
from revstep.core.backends import untraced

# An overload from `torch.ops`, or a function that is called like one.
Operator: TypeAlias = Callable[..., Any]

# By the name of its one operator, which lasts as long as the library does.
_libraries: dict[str, torch.library.Library] = {}


class LevelFunction(torch_private.SingleLevelFunction):  # type: ignore[misc]
    """A Function for an autograd kernel, which runs once for each level of `torch.func`."""

    @classmethod
    def apply(cls, *args: Any) -> Any:
        """Apply it at the current level only, since the dispatcher handles the transforms."""
        for arg in args:
            if isinstance(arg, torch.Tensor):
                tracing.refuse_transformed_jit_trace("an operator's argument", arg)
        base: Any = LevelFunction.__base__
        with torch_private.single_level_autograd_function():
            return super(base, cls).apply(*args)


def define(
    name: str,
    schema: str,
    *,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    autograd: Callable[..., Any],
    vmap: Callable[..., Any] | None = None,
    transformed: Callable[..., Any] | None = None,
) -> Operator:
    """Define the operator `name`, in the place of any earlier one.

    Args:
        name: As in "namespace::name".
        schema: Its arguments and results, in `torch.library`'s notation.
        kernel: What it computes, on plain tensors.
        fake: Gives empty tensors like the kernel's results.
        autograd: Called with a function that runs the operator below autograd, then the arguments.
        vmap: Its batching rule.
        transformed: Called instead of the operator, under `torch.func` and `torch.jit.trace`.
    """
    namespace, short = name.split("::")
    if name in _libraries:
        torch_private.destroy_library(_libraries.pop(name))
    library = _libraries[name] = torch.library.Library(namespace, "FRAGMENT")
    # Each keeps state in Python, a tape or a checked pattern, that a graph's replay would skip.
    library.define(short + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe))
    operator: Operator = getattr(getattr(torch.ops, namespace), short).default

    def with_autograd(keys: Any, *args: Any) -> Any:
        grad_enabled = torch.is_grad_enabled()
        forward_ad_enabled = torch_private.is_forward_ad_enabled()

        def redispatch(*args: Any) -> Any:
            # A Function turns both modes of differentiation off, and outer transforms need them.
            with (
                torch.set_grad_enabled(grad_enabled),
                torch_private.set_forward_ad_enabled(forward_ad_enabled),
            ):
                return torch_private.redispatch_below_autograd(operator, keys, *args)

        return autograd(redispatch, *args)

    # `untraced` must ask at each call whether Dynamo is running.
    library.impl(short, lambda *args: untraced(kernel)(*args), "CompositeExplicitAutograd")
    library.impl(short, lambda *args: untraced(with_autograd)(*args), "Autograd", with_keyset=True)
    torch.library.register_fake(name, fake, lib=library)
    if vmap is not None:
        torch.library.register_vmap(name, vmap, lib=library)
    if transformed is not None:
        library.impl(short, transformed, "FuncTorchDynamicLayerFrontMode")
        library.impl(short, transformed, "Tracer")
    return operator
