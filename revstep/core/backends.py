"""Choosing among Triton, C and PyTorch.

A named back end runs or raises. "auto" takes the fastest that can run, and warns if it falls back.
"""

from collections.abc import Callable
from typing import Literal, TypeAlias, TypeVar, cast, get_args

import torch

from revstep.core import torch_private
from revstep.core.errors import BackendUnavailableError, warn_once

Backend: TypeAlias = Literal["auto", "triton", "c", "torch"]
BACKENDS: tuple[Backend, ...] = get_args(Backend)

_FASTEST: dict[str, Backend] = {"cpu": "c", "cuda": "triton"}

_UNTRACEABLE = (
    "revstep runs this outside the graph. For one graph, decorate the function that calls loop or "
    "scan with revstep.custom_op, pass it plain values, and apply torch.func outside the compiler"
)

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., object])


def untraced(function: _F) -> _F:
    """Keep Dynamo out of launch code. Asking only when it runs spares eager users its import.

    It also runs while it watches for new frames, as it does after a graph break.
    """
    if torch.compiler.is_dynamo_compiling():
        torch_private.graph_break(_UNTRACEABLE)
    if torch.compiler.is_compiling() or torch_private.dynamo_frame_callback():
        return cast(_F, torch.compiler.disable(function))
    return function


def check_name(backend: object) -> None:
    """Raise ValueError unless the user's `backend` is one of `BACKENDS`."""
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, got {backend!r}")


def resolve(backend: Backend, device: torch.device) -> Backend:
    """The back end that `backend` means on `device`.

    Raises BackendUnavailableError, with the bare reason, if that one cannot run there.
    """
    name = _FASTEST.get(device.type) if backend == "auto" else backend
    if name is None:
        raise BackendUnavailableError(f"there are no fused kernels for {device.type} tensors")
    _check_device(name, device)
    return name


def select(backend: Backend, device: torch.device, load: Callable[[Backend], _T]) -> _T:
    """Return `load(name)` for the back end that is to run tensors on `device`.

    `load` may raise BackendUnavailableError too. "auto" then warns, and returns `load("torch")`.
    """
    check_name(backend)
    try:
        return load(resolve(backend, device))
    except BackendUnavailableError as error:
        fall_back(backend, str(error))
    return load("torch")


def fall_back(backend: Backend, reason: str) -> None:
    """Say that PyTorch is to run in the place of kernels: an error, if they were named."""
    if backend != "auto":
        raise BackendUnavailableError(f"backend={backend!r} cannot run: {reason}") from None
    warn_once(
        f"running in plain PyTorch, which is many times slower (backend='torch' asks for that "
        f"without this warning), because {reason}"
    )


def unroll(backend: Backend, device: torch.device) -> None:
    """Say that a tracer is to see every step in PyTorch: an error, if kernels were named."""

    def load(name: Backend) -> None:
        if name != "torch":
            raise BackendUnavailableError(
                "a tracer such as make_fx, export or linearize cannot see kernels, and gets every "
                "step with no tape; revstep.custom_op makes a loop one operator"
            )

    select(backend, device, load)


def _check_device(name: Backend, device: torch.device) -> None:
    if name == "c" and device.type != "cpu":
        raise BackendUnavailableError(
            f"it takes CPU tensors and these are on {device}; use backend='auto'"
        )
    if name == "triton":
        try:
            import triton
        except ImportError as error:
            raise BackendUnavailableError(
                f"Triton cannot be imported ({error}); install triton>=3.6"
            ) from None
        if device.type != "cuda" and not (device.type == "cpu" and triton.knobs.runtime.interpret):
            raise BackendUnavailableError(
                f"it takes CUDA tensors and these are on {device}; move them to a GPU, use "
                "backend='auto', or start Python with TRITON_INTERPRET=1"
            )
