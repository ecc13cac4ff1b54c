"""The function mode that replaces some of the tensors that a step uses."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor
from torch.overrides import TorchFunctionMode

from revstep.core import functorch, nested, torch_private
from revstep.core.specs import Leaves


class Substitution(TorchFunctionMode):
    """Hands each PyTorch call substitutes for some tensors.

    Args:
        substitutes: By the id of the tensor that each replaces.
        inputs: If given, the step must be closed: a function of these alone, as far as derivatives
            go. Its use of any other tensor that carries a derivative is then refused, since that
            derivative would be lost.
    """

    def __init__(self, substitutes: dict[int, Tensor], inputs: Leaves | None = None) -> None:
        super().__init__()
        self._substitutes = substitutes
        self._is_closed = inputs is not None
        # The inputs and all that the step has made. They are held, so that no id is reused.
        self._own = {id(leaf): leaf for leaf in inputs or ()}
        self._had_forward_ad = torch_private.is_forward_ad_enabled()
        self._level = functorch.current_level()

    @staticmethod
    def is_lifting() -> bool:
        """Whether the caller is inside a closed step whose captured tensors have substitutes."""
        if not torch_private.function_mode_count():
            return False
        return any(
            isinstance(mode, Substitution) and mode._is_closed and mode._substitutes
            for mode in torch_private.function_modes()
        )

    def substitute(self, value: Any) -> Any:
        """What a call gets in the place of one argument that is no container."""
        if not self._is_closed:
            return self._substitutes.get(id(value), value)
        if not isinstance(value, Tensor) or id(value) in self._own:
            return value
        inner = functorch.unwrap_to_level(value, self._level)
        if inner is not value:
            # The step has opened a transform of its own, inside whose wrappers nothing is replaced.
            if id(inner) not in self._own and self._matters(inner):
                _refuse()
            return value
        if id(value) in self._substitutes and not self._is_inside_custom_function():
            return self._substitutes[id(value)]
        if self._matters(value):
            _refuse()
        return value

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        args, kwargs = nested.map_call(self.substitute, args, kwargs)
        result = func(*args, **kwargs)
        if self._is_closed:
            for made in nested.tensors_in(result):
                self._own |= {id(layer): layer for layer in functorch.wrapper_chain(made)}
        return result

    def _matters(self, outside: Tensor) -> bool:
        return id(outside) in self._substitutes or carries_derivative(outside)

    def _is_inside_custom_function(self) -> bool:
        """Its `forward` runs with forward mode off, after its `apply` has seen the original."""
        return self._had_forward_ad and not torch_private.is_forward_ad_enabled()


def carries_derivative(tensor: Tensor) -> bool:
    """Whether `tensor` requires a gradient, has a tangent, or belongs to a transform."""
    return torch_private.is_wrapped(tensor) or tensor.requires_grad or functorch.has_tangent(tensor)


def _refuse() -> NoReturn:
    raise NotImplementedError(
        "this step cannot be transformed or differentiated twice: it uses a differentiable "
        "tensor that its first call did not, or that goes through a custom Function or "
        "TorchScript. Pass that tensor to the loop as an argument."
    )
