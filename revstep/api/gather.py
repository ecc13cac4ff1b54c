"""The public CSR gathers."""

from collections.abc import Callable
from typing import Any, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.fx import Proxy

from revstep.core import functorch, pickling, torch_private, tracing
from revstep.core.backends import Backend, untraced
from revstep.kernels.csr import function, operators
from revstep.kernels.csr import pickling as pattern_pickling
from revstep.kernels.csr.checks import checked_pattern, checked_weights, checked_x
from revstep.kernels.csr.pattern import Pattern


def csr_gather(
    x: Tensor,
    offsets: Tensor | ArrayLike,
    indices: Tensor | ArrayLike,
    weights: Tensor | None = None,
    signed: bool = False,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """y[..., i] = sum of weights[j] * x[..., indices[j]] for offsets[i] <= j < offsets[i + 1].

    Each call checks and copies `offsets` and `indices`. To use them more than once, make a `CSR`.
    The result is differentiable, to any order, in `x` and `weights`.

    Args:
        x: float32 or float64, of shape (..., size), with any strides.
        offsets: int32 or int64, rising from 0 to len(indices); one more than there are rows.
        indices: int32 or int64, in any order, repeats allowed.
        weights: One for each index, of x's dtype. None stands for ones.
        signed: Whether a negative index s stands for −x[..., −1 − s].
        backend: "triton", "c" or "torch" runs that back end or raises. "auto" takes Triton on a
            GPU and C on a CPU, and warns once if it must use PyTorch instead.
    """
    if _is_traced(x, weights):
        if not torch.compiler.is_dynamo_compiling():
            tracing.refuse_transformed_jit_trace("x", x)
        arrays = (_as_tensor(offsets), _as_tensor(indices), x.shape[-1])
        transposed = False
        y: Tensor = operators.gather(x, weights, *arrays, signed, transposed, backend)
        return y
    return untraced(_gather_once)(x, offsets, indices, weights, signed, backend)


class CSR(torch_private.DeviceAwareModule):
    """A `csr_gather` whose rows are copied, checked and prepared once. `size` is x.shape[-1].

    It starts on the device of `indices` and moves with `.to()`. Its arrays are constants: they are
    pickled and deep-copied, but are no part of a `state_dict`.
    """

    __module__ = "revstep"  # the name that pickles use

    def __init__(
        self,
        offsets: Tensor | ArrayLike,
        indices: Tensor | ArrayLike,
        size: int,
        signed: bool = False,
    ) -> None:
        super().__init__()
        self._pattern = operators.register(
            checked_pattern(offsets, indices, size, signed=signed, reused=True)
        )
        self._signed = signed

    @classmethod
    def from_matrix(cls, matrix: Any) -> Self:
        """The product with a SciPy or PyTorch CSR matrix. Its values are the default weights."""
        if isinstance(matrix, Tensor) and matrix.layout == torch.sparse_csr:
            if matrix.requires_grad:
                raise ValueError(
                    "matrix requires a gradient, which a copy of its values would not pass on; use "
                    "CSR.from_matrix(matrix.detach()) and call it with weights=matrix.values()"
                )
            offsets, indices, values = matrix.crow_indices(), matrix.col_indices(), matrix.values()
        elif getattr(matrix, "format", None) == "csr":
            offsets, indices, values = matrix.indptr, matrix.indices, torch.tensor(matrix.data)
        else:
            raise TypeError(
                f"matrix must be a SciPy or PyTorch CSR matrix, got {type(matrix).__name__}; "
                "convert it with matrix.tocsr() or matrix.to_sparse_csr()"
            )
        if len(matrix.shape) != 2 or values.is_complex() or values.shape != (len(indices),):
            raise ValueError(
                f"matrix must be 2-D with one real value per index, got shape "
                f"{tuple(matrix.shape)} with {tuple(values.shape)} values of {values.dtype}"
            )
        gather = cls(offsets, indices, matrix.shape[1])
        gather._pattern.values = values.to(gather._pattern.device, copy=True)
        return gather

    def forward(
        self, x: Tensor, weights: Tensor | None = None, *, backend: Backend = "auto"
    ) -> Tensor:
        """Gather from the last axis of `x`, as `csr_gather` does.

        `weights` has one for each index. It takes the place of any values from `from_matrix`.
        """
        pattern = self._pattern
        if not _is_traced(x, weights):
            return untraced(_gather)(x, pattern, weights, backend, signed=self._signed)
        if self._signed and weights is not None and pattern.values is not None:
            weights = weights * tracing.lift_constant(pattern.values)  # they are the signs
        return function.Matrix(pattern, backend).traced_gather(x, weights)

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_pattern": pattern_pickling.save(self._pattern)}
        return pickling.with_format(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        number, state = pickling.split_format(state, "CSR")
        saved = state["_pattern"]
        if number == 1:  # it holds a Pattern
            pattern = pattern_pickling.load(saved.offsets, saved.indices, saved.size, saved.values)
        else:
            pattern = pattern_pickling.load(**saved)
        super().__setstate__({**state, "_pattern": operators.register(pattern)})

    def extra_repr(self) -> str:
        """The sizes, for the module's `repr`."""
        pattern = self._pattern
        sizes = f"rows={pattern.rows}, size={pattern.size}, entries={pattern.entries}"
        return f"{sizes}, signed={self._signed}"

    def _convert(self, convert: Callable[[Tensor], Tensor]) -> None:
        # As buffers, checked indices could be replaced by to_empty, type or a DDP broadcast.
        device = convert(torch.empty(0, dtype=torch.int32, device=self._pattern.device)).device
        if device.type != "meta":
            self._pattern = operators.register(self._pattern.to(device))


def _is_traced(x: object, weights: object) -> bool:
    """Whether a tracer is to see the call as one operator. `torch.fx` shows only in its proxies."""
    return tracing.is_tracing() or isinstance(x, Proxy) or isinstance(weights, Proxy)


def _as_tensor(array: Any) -> Any:
    """Offsets or indices as an operator's argument. An empty list would become float32."""
    if isinstance(array, Tensor | Proxy):
        return array
    dtype = None if len(array) else torch.int64
    if torch.compiler.is_dynamo_compiling():
        return torch.as_tensor(array, dtype=dtype)
    with functorch.outside_transforms():  # a graph would keep a transform's wrapper as its constant
        return torch.as_tensor(array, dtype=dtype)


def _gather_once(
    x: Tensor,
    offsets: Tensor | ArrayLike,
    indices: Tensor | ArrayLike,
    weights: Tensor | None,
    signed: bool,
    backend: Backend,
) -> Tensor:
    size = checked_x(x).shape[-1]
    with tracing.outside_selective_checkpoints():
        pattern = checked_pattern(offsets, indices, size, signed=signed, reused=False)
        return _gather(x, pattern.to(x.device), weights, backend, signed=signed)


def _gather(
    x: Tensor, pattern: Pattern, weights: Tensor | None, backend: Backend, *, signed: bool
) -> Tensor:
    weights = checked_weights(x, weights, pattern)
    if signed and weights is not None and pattern.values is not None:
        weights = weights * pattern.values  # they are the signs
    if not torch_private.dispatch_mode_count():  # then there is no selective checkpoint
        return function.csr(x, weights, pattern, backend)
    with tracing.outside_selective_checkpoints():
        return function.csr(x, weights, pattern, backend)
