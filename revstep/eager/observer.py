"""Observes the PyTorch calls of a step. That costs microseconds a call, so few steps are observed.

An observer gives each tensor a digest: a hash of the call that made it, and of the digests of that
call's arguments. Two runs of a step that end in equal digests computed the same thing.
"""

import contextlib
import threading
import weakref
import zlib
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from revstep.core import devices, functorch, torch_private
from revstep.core.specs import Leaves
from revstep.core.tensors import version
from revstep.eager.implicit_state.tally import Tally

# Their `repr` tells their value.
_PLAIN = (int, float, complex, str, slice, range, torch.dtype, np.generic)

# About this many values of a larger tensor or array are read for its digest.
_SAMPLE = 2**20

# The digest of a captured tensor whose values are not read.
_UNREAD = -2

# No tensor has this version, so one that is listed with it counts as changed.
_CHANGED = -1

# The names of the calls that give a tensor, and may have an effect too.
_NOTED = frozenset({"batch_norm", "__get__"})

# These may return their tensor as it is. It then keeps its digest, however often that happens.
_MAY_DO_NOTHING = frozenset({"contiguous", "to"})

# Their first parameters.
_BATCH_NORMS: dict[object, tuple[str, ...]] = {
    torch.nn.functional.batch_norm: ("input", "running_mean"),  # it hands on `training` by name
    **dict.fromkeys(
        (torch.batch_norm, torch.native_batch_norm),
        ("input", "weight", "bias", "running_mean", "running_var", "training"),
    ),
}

_GET_DATA = vars(torch_private.TensorBase)["data"].__get__


class TensorVersion(NamedTuple):
    """A tensor, held weakly, and the count of writes to it at some moment."""

    tensor: weakref.ref[Tensor]
    version: int

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorVersion":
        """`tensor` as it is at this moment."""
        return cls(weakref.ref(tensor), version(tensor))

    def changed(self) -> Tensor | None:
        """The tensor, if it is alive and has been written since."""
        tensor = self.tensor()
        return tensor if tensor is not None and version(tensor) != self.version else None


class CallObserver(TorchFunctionMode):
    """A mode that lists the tensors and generators which a step captures, and digests its results.

    Args:
        inputs: The tensors that the step is given. Their digests are their positions.
        contents: Whether digests cover the values of captured tensors.
        grad_mode: Whether they cover each call's grad mode.

    Attributes:
        captured_versions: The tensors that the step used and did not make, as it first found them.
        generators: Those that it passed to a call, with their states before that.
        effect: What it has changed where no version would show it, as a noun phrase.
        aliases: The `.data` of captured tensors. Each has its own version, which dies with it.
        calls: How many of its calls gave a tensor.
        result_bytes: The size of those that gave just one, views included.
    """

    def __init__(self, inputs: Leaves, *, contents: bool = False, grad_mode: bool = False) -> None:
        super().__init__()
        self._contents = contents
        self._grad_mode = grad_mode
        self.captured_versions: list[TensorVersion] = []
        self.generators: dict[torch.Generator, Tensor] = {}
        self.effect: str | None = None
        self.aliases: list[Tensor] = []
        self.calls = 0
        self.result_bytes = 0
        self._digests = {id(leaf): (weakref.ref(leaf), i) for i, leaf in enumerate(inputs)}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Container[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Make a call as it is, and observe it. A tally makes it again, with a tensor."""
        if Tally in types:
            return NotImplemented
        kwargs = kwargs or {}
        digest = self.before_call(func, args, kwargs)
        result = func(*args, **kwargs)
        self.after_call(func, args, kwargs, result, digest)
        if type(result) is Tensor:
            self.result_bytes += result.numel() * result.element_size()
        return result

    def before_call(self, func: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """Note what a call is about to use, and return the call's digest."""
        name = getattr(func, "__name__", "")
        with_grad = self._grad_mode and torch.is_grad_enabled()
        keywords = self.digest(tuple(kwargs.items())) if kwargs else 0
        return hash((name, with_grad, keywords, *map(self.digest, args)))

    def after_call(
        self, func: object, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, digest: int
    ) -> None:
        """Note what the call with this `digest` has made or changed."""
        name = getattr(func, "__name__", "")
        if name in _MAY_DO_NOTHING and result is args[0]:
            self.calls += 1
            return
        if type(result) is Tensor and name not in _NOTED:  # most calls
            self._digests[id(result)] = (weakref.ref(result), digest)
            self.calls += 1
            return
        if (mean := updated_running_mean(func, args, kwargs)) is not None:
            self.captured_versions.append(TensorVersion(weakref.ref(mean), _CHANGED))
        elif name == "backward":
            self.effect = "the .grad of tensors, by calling backward,"
        elif name == "register_hook" and self.is_captured(args[0]):
            self.effect = "the hooks of a captured tensor"
        elif func == _GET_DATA and self.is_captured(args[0]):
            self.aliases.append(result)
            self.captured_versions.append(TensorVersion.of(result))

        self.digest_results(args[0] if name == "__setitem__" else result, digest)

    def digest_results(self, made: object, digest: int) -> None:
        """Note the tensor or tensors that the call with this `digest` has made."""
        for i, tensor in enumerate(made if isinstance(made, (tuple, list)) else (made,)):
            if isinstance(tensor, Tensor):
                self._digests[id(tensor)] = (weakref.ref(tensor), hash((digest, i)))
                if i == 0:
                    self.calls += 1

    def digest(self, value: object) -> int:
        """Equal for values computed by the same calls, with the same constants, from the inputs."""
        known = self._digests.get(id(value))
        if known is not None and known[0]() is value:
            return known[1]
        if type(value) in (int, float):
            return hash(repr(value))
        if isinstance(value, Tensor) and not is_lazy(value):  # a lazy module is about to fill it
            return self._capture(value)
        if isinstance(value, (tuple, list)):
            return hash(tuple(map(self.digest, value)))
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            sample = np.asarray(value).flat[:: 1 + value.size // _SAMPLE]
            return hash((value.shape, zlib.crc32(sample.tobytes())))
        if isinstance(value, torch.Generator) and value not in self.generators:
            self.generators[value] = value.get_state()
        return hash(repr(value)) if isinstance(value, _PLAIN) else 0

    def equate(self, copy: Tensor, original: Tensor) -> None:
        """Give `copy`, which the step did not make, the digest of `original`."""
        self._digests[id(copy)] = (weakref.ref(copy), self.digest(original))

    def is_captured(self, tensor: object) -> bool:
        """Whether the step has used `tensor` without making it or being given it."""
        return any(seen.tensor() is tensor for seen in self.captured_versions)

    def _capture(self, tensor: Tensor) -> int:
        self.captured_versions.append(TensorVersion.of(tensor))
        digest = digest_of_values(tensor) if self._contents else _UNREAD
        self._digests[id(tensor)] = (weakref.ref(tensor), digest)
        return digest


def digest_as_one_call(results: Leaves, inputs: Leaves, steps: int) -> None:
    """Have the open observers take a fused loop's results to come straight from its inputs.

    The calls that they have seen are revstep's own, which differ with what it has cached.
    """
    if not torch_private.function_mode_count():
        return
    for mode in torch_private.function_modes():
        if type(mode) is CallObserver:
            mode.digest_results(results, hash((steps, mode.digest(inputs))))


def updated_running_mean(
    func: object, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor | None:
    """The running mean that a call updates, if it is a batch norm. That counts no new version."""
    if not getattr(func, "__name__", "").endswith("batch_norm") or func not in _BATCH_NORMS:
        return None
    given = dict(zip(_BATCH_NORMS[func], args, strict=False)) | kwargs
    return given.get("running_mean") if given.get("training") else None


def digest_of_values(tensor: Tensor) -> int:
    """A checksum of a plain constant's values, or of an even sample of a large one's."""
    plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized
    if not plain or tensor.requires_grad or not tensor.numel() or torch_private.is_wrapped(tensor):
        return _UNREAD
    if devices.is_capturing(tensor.device):  # no step is replayed then
        return _UNREAD
    with functorch.outside_transforms():
        sample = tensor.flatten()[:: 1 + tensor.numel() // _SAMPLE]
        copy = torch.empty(sample.shape, dtype=sample.dtype, device="cpu").copy_(sample)
        return zlib.crc32(copy.view(torch.uint8).numpy().data)


class _Uncompiled:
    """Makes torch.compile stand aside, or it would compile a mode into the user's step.

    The stance is the whole process's, so the last thread to leave puts it back.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._stance = contextlib.ExitStack()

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


uncompiled = _Uncompiled()


@contextlib.contextmanager
def under(*modes: TorchFunctionMode | None) -> Iterator[None]:
    """Open those of `modes` that are not None, outermost first, out of torch.compile's sight."""
    with contextlib.ExitStack() as stack:
        for mode in filter(None, modes):
            stack.enter_context(uncompiled)
            stack.enter_context(mode)
        yield
