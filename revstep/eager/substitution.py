"""The function mode that replaces some of the tensors that a step uses."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class Substitution(TorchFunctionMode):
    """Hands each call stand-ins for some tensors, which are named by id."""

    def __init__(self, stand_ins: dict[int, Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def _swap(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._swap, value))
        return self._stand_ins.get(id(value), value)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return func(*self._swap(args), **{k: self._swap(v) for k, v in (kwargs or {}).items()})
