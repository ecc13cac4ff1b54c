"""Watching the PyTorch calls of a step. It costs microseconds a call, so few steps are watched."""

import contextlib
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from revstep.core import functorch, torch_private
from revstep.core.specs import Leaves
from revstep.core.tensors import version

_PLAIN = (int, float, complex, str, slice, range, torch.dtype, np.generic)
_SAMPLE = 2**20
_DATA = vars(torch_private.TensorBase)["data"].__get__


class _Uncompiled:
    """Makes torch.compile stand aside, or it would compile a mode into the user's step.

    The stance is the whole process's, so the last thread to leave puts it back.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._stance = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users and torch_private.dynamo_is_imported():
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stance.close()


_uncompiled = _Uncompiled()


class TensorVersion(NamedTuple):
    """A tensor that the step did not make, as it was when the step first used it."""

    tensor: weakref.ref[Tensor]
    version: int

    def changed(self) -> Tensor | None:
        tensor = self.tensor()
        return tensor if tensor is not None and version(tensor) != self.version else None


def _checksum(tensor: Tensor) -> int:
    """Of a constant's values, or of an even sample of a large one's."""
    plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized
    if not plain or tensor.requires_grad or not tensor.numel() or torch_private.is_wrapped(tensor):
        return -2
    with functorch.outside_transforms():
        sample = tensor.flatten()[:: 1 + tensor.numel() // _SAMPLE]
        copy = torch.empty(sample.shape, dtype=sample.dtype, device="cpu").copy_(sample)
        return zlib.crc32(copy.view(torch.uint8).numpy().data)


class CallObserver(TorchFunctionMode):
    """Lists the outside tensors and generators used, and digests how each result was computed."""

    def __init__(self, inputs: Leaves, contents: bool = False, grad_mode: bool = False) -> None:
        """Digests can also cover the `contents` of outside tensors, and each call's `grad_mode`."""
        super().__init__()
        self._contents, self._grad_mode = contents, grad_mode
        self.effect: str | None = None  # what it changed, where no version would show it
        self.aliases: list[Tensor] = []
        self.calls = 0
        self.captured_versions: list[TensorVersion] = []
        self.generators: dict[torch.Generator, Tensor] = {}  # with their states before use
        self._digests = {id(leaf): (weakref.ref(leaf), i) for i, leaf in enumerate(inputs)}

    def digest(self, value: object) -> int:
        """Equal for values computed by the same calls, with the same constants, from the inputs."""
        if isinstance(value, Tensor) and not is_lazy(value):  # a lazy module is about to fill it
            known = self._digests.get(id(value))
            if known is not None and known[0]() is value:
                return known[1]
            self.captured_versions.append(TensorVersion(weakref.ref(value), version(value)))
            digest = _checksum(value) if self._contents else -2
            self._digests[id(value)] = (weakref.ref(value), digest)
            return digest
        if isinstance(value, tuple | list):
            return hash(tuple(map(self.digest, value)))
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            sample = np.asarray(value).flat[:: 1 + value.size // _SAMPLE]
            return hash((value.shape, zlib.crc32(sample.tobytes())))
        if isinstance(value, torch.Generator) and value not in self.generators:
            self.generators[value] = value.get_state()
        return hash(repr(value)) if isinstance(value, _PLAIN) else 0

    def equate(self, copy: Tensor, original: Tensor) -> None:
        self._digests[id(copy)] = (weakref.ref(copy), self.digest(original))

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        recording = self._grad_mode and torch.is_grad_enabled()
        digest = self.digest((name, args, tuple(kwargs.items()), recording))
        result = func(*args, **kwargs)
        if name == "batch_norm" and kwargs.get("training") and args[1] is not None:
            # It updates its running statistics without counting a new version.
            self.captured_versions.append(TensorVersion(weakref.ref(args[1]), -1))
        if name == "backward":
            self.effect = "the .grad of tensors, by calling backward,"
        if name == "register_hook" and any(
            seen.tensor() is args[0] for seen in self.captured_versions
        ):
            self.effect = "the hooks of a captured tensor"
        if func == _DATA and any(seen.tensor() is args[0] for seen in self.captured_versions):
            self.aliases.append(result)  # it has a version of its own, which must outlive the step
            self.captured_versions.append(TensorVersion(weakref.ref(result), version(result)))
        made = args[0] if name == "__setitem__" else result
        for i, tensor in enumerate(made if isinstance(made, tuple | list) else (made,)):
            if isinstance(tensor, Tensor):
                self.calls += not i
                self._digests[id(tensor)] = (weakref.ref(tensor), hash((digest, i)))
        return result


@contextlib.contextmanager
def under(*modes: TorchFunctionMode | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for mode in filter(None, modes):
            stack.enter_context(_uncompiled)
            stack.enter_context(mode)
        yield
