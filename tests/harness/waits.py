"""Has the CPU pass for a GPU, and lists the operators that would make the host wait for one.

Every tensor counts as on the device, except for a generator's state, what is made from Python's or
NumPy's values, and what is computed from those alone. `upload` gives such a tensor to the device.
"""

import contextlib
import sys
import traceback
import weakref

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from revstep.core import devices, torch_private
from revstep.kernels import transfer
from tests.support import ROOT

aten = torch.ops.aten

PACKAGE = str(ROOT / "revstep")

# They give the host a value, or a shape that depends on values.
READS = {aten._local_scalar_dense, aten.equal, aten.allclose, aten.is_nonzero, aten.nonzero}
READS |= {aten.bincount, aten.masked_select, aten._unique2, aten.unique_consecutive}
INDEXING = {aten.index, aten.index_put, aten.index_put_}

RNG_STATE = torch.get_rng_state().shape

# These ask a tensor itself where it is, and on a GPU take another way, which does not wait.
ONLY_ON_A_CPU = {"check_indices", "_members"}


class Waits(TorchDispatchMode):
    """`seen` has each wait's operator, and the innermost function of ours that led to it."""

    def __init__(self, *, fatal):
        super().__init__()
        self._fatal = fatal
        self.seen = []
        self._on_host = weakref.WeakSet()  # storages

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        operator = func.overloadpacket
        operands = _tensors((args, kwargs))
        on_host = [tensor for tensor in operands if self._is_on_host(tensor)]
        is_on_device = len(on_host) < len(operands) and operator is not aten.lift_fresh
        if is_on_device and (
            operator in READS
            or any(tensor.ndim or operator is aten.copy_ for tensor in on_host)
            or (operator in INDEXING and _has_mask(args))
        ):
            self.note(operator.__name__)
        result = func(*args, **(kwargs or {}))
        if operands and not is_on_device and _our_function() is not None:
            made = (tensor for tensor in _tensors(result) if tensor.dtype != torch.uint8)  # a tape
            self._on_host.update(tensor.untyped_storage() for tensor in made)
        return result

    def note(self, name):
        if (function := _our_function()) is not None:
            self.seen.append(f"{name} in {function}")
            if self._fatal:
                raise RuntimeError("operation not permitted when stream is capturing")

    def upload(self, tensor, device):
        if not self._is_on_host(tensor):
            return tensor
        with _disable_current_modes():
            return tensor.clone()

    def _is_on_host(self, tensor):
        is_generator_state = tensor.dtype == torch.uint8 and tensor.shape[-1:] == RNG_STATE
        return is_generator_state or tensor.untyped_storage() in self._on_host


def _our_function():
    """The innermost one of the package. None in code that a GPU would not run."""
    stack = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
    is_interpreters = any("/triton/runtime/" in code.co_filename for code in stack)
    ours = (code.co_name for code in stack if code.co_filename.startswith(PACKAGE))
    function = next(ours, "the test")
    return None if is_interpreters or function in ONLY_ON_A_CPU else function


def _tensors(value):
    leaves = pytree.tree_leaves(value)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and _has_storage(leaf)]


def _has_storage(tensor):
    return tensor.layout == torch.strided and not torch_private.is_wrapped(tensor)


def _has_mask(args):
    return any(index is not None and index.dtype == torch.bool for index in args[1])


@contextlib.contextmanager
def as_on_a_gpu(*, capturing=False):
    """Take the paths for a GPU. With `capturing`, as inside a caller's CUDA graph."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "is_asynchronous", lambda device: True)
        patch.setattr(devices, "is_capturing", lambda device: capturing)
        yield


@contextlib.contextmanager
def counted(*, fatal=False):
    """Gives the list of the waits inside it. A mode would change our paths, so it is hidden."""
    mode = Waits(fatal=fatal)
    count, modes = torch_private.dispatch_mode_count, torch_private.dispatch_modes
    upload, tolist, numpy = transfer.upload, torch.Tensor.tolist, torch.Tensor.numpy

    def noted(method):
        def read(tensor, *args, **kwargs):
            if not mode._is_on_host(tensor):
                mode.note(method.__name__)
            return method(tensor, *args, **kwargs)

        return read

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_private, "dispatch_mode_count", lambda: count() - (mode in modes()))
        patch.setattr(torch.Tensor, "tolist", noted(tolist), raising=False)
        patch.setattr(torch.Tensor, "numpy", noted(numpy), raising=False)
        for name, module in list(sys.modules.items()):
            if name.startswith("revstep.") and vars(module).get("upload") is upload:
                patch.setattr(module, "upload", mode.upload)
        with mode:
            yield mode.seen


@contextlib.contextmanager
def as_in_a_capture():
    """Kernels still run, but a wait is an error, even one that something has caught."""
    with as_on_a_gpu(capturing=True), counted(fatal=True) as seen:
        yield
    assert not seen
