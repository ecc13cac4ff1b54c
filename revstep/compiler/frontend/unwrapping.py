"""Records a step under `torch.func`, whose wrapped tensors have no memory to reason about.

Calls on constants run under the transforms, as they would in a plain loop. Recorded calls run
beneath them, on plain samples, and the wrapped originals become the trace's parameters.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from revstep.compiler.frontend import torch_calls
from revstep.compiler.frontend.instructions import Trace
from revstep.compiler.frontend.ledger import OffScript
from revstep.compiler.frontend.trace import Recorder, call_name
from revstep.compiler.frontend.values import tensors_in
from revstep.core import functorch, torch_private
from revstep.core.errors import Unsupported
from revstep.core.specs import Leaves
from revstep.core.tensors import is_differentiable

_BLANKS = ("zeros", "ones", "empty")


class UnwrappingRecorder(Recorder):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._samples: dict[int, Tensor] = {}
        self._originals: dict[int, Tensor] = {}

    def parameters(self) -> list[Tensor]:
        return [self._originals.get(id(param), param) for param in self.ledger.params]

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if self.failure is not None:
            raise OffScript(self.failure)
        if func in torch_calls.METADATA:
            return func(*args, **(kwargs or {}))
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        tensors = tensors_in((*args, *kwargs.values()))
        blank = name.removeprefix("new_").removesuffix("_like") in _BLANKS
        plain = bool(tensors) and not any(map(torch_private.is_wrapped, tensors))
        if not (blank or plain or any(map(self._values.__contains__, tensors))):
            if self.strong_zero and any(map(functorch.needs_grad, tensors)):
                raise OffScript("under a transform it cannot guard work on parameters alone")
            return self._hoist(func, call_name(func), types, args, kwargs)
        args, kwargs = self._plain(args), {key: self._plain(v) for key, v in kwargs.items()}
        with functorch.outside_transforms():
            result = super().__torch_function__(func, types, args, kwargs)
        # A call such as p.to(u) can hand back p, or a view of it that no transform has seen.
        for made in tensors_in((result,)) if not blank else ():
            if made not in self._values and any(id(t) in self._originals for t in tensors_in(args)):
                if id(made) not in self._originals:
                    raise OffScript(f"under a transform, `{name}` gives a view of a parameter")
                return self._originals[id(made)]
        return result

    def finish(self, results: Leaves) -> Trace:
        if any(functorch.is_batched(self._originals.get(id(t), t)) for t in self.ledger.indices):
            raise Unsupported("it indexes by a mask that vmap maps over")
        return super().finish(self._plain(results))

    def _plain(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._plain, value))
        if not isinstance(value, Tensor) or not torch_private.is_wrapped(value):
            return value
        if id(value) not in self._samples:
            if (
                not is_differentiable(value)
                and value.dtype.itemsize > 1
                and functorch.is_batched(value)
            ):
                raise OffScript("it uses integers that vmap maps over")
            sample = self._samples[id(value)] = functorch.example_value(value)
            self._originals[id(sample)] = value
            self.equate(sample, value)
        return self._samples[id(value)]
