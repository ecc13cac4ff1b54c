"""The memory of a compiled step, for one pass of a loop: parameters, tables, scratch and sums."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from revstep.compiler.ir import tables
from revstep.compiler.ir.arrays import Array, Kind, Name
from revstep.compiler.ir.indexed import BAD_INDEX
from revstep.compiler.passes.accumulators import Accumulator, parameter_gradient
from revstep.compiler.pipeline import CompiledStep, Kernel
from revstep.core import cache, profiling, torch_private
from revstep.core.host_memory import with_huge_pages
from revstep.core.specs import Leaves
from revstep.core.tensors import aligned, as_real, dense
from revstep.kernels import routine
from revstep.kernels.accumulators import Accumulators
from revstep.kernels.routine import Job, Launcher, Pauses
from revstep.kernels.step_table import Binding, Rows
from revstep.kernels.transfer import upload
from revstep.runtime import replay

_OUT_OF_RANGE = (
    "index out of range: the step computed it from the state or xs, and no memory was touched. "
    "Clamp or wrap it; backend='torch' shows the line and the value"
)

_COTANGENTS = (Kind.NEXT_GRAD, Kind.Y_GRAD)


class Constants(NamedTuple):
    """What a trace leaves to run time, apart from tensors."""

    scalars: Sequence[float]
    objects: Sequence[object]


class Workspace:
    """Runs a step's kernels. It binds the arrays that are the same at every step, when first used.

    The caller binds the rest by name: the state, x and y, and their cotangents.
    """

    def __init__(
        self, code: CompiledStep, params: Leaves, constants: Constants, device: torch.device
    ) -> None:
        self.code = code
        self._params = params
        self._constants = constants
        self._device = device
        self._sums = Accumulators()
        self._fixed: dict[Array, Binding] = {}
        self._scratch: dict[Kernel, Binding] = {}

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """An unwritten tensor that kernels can use."""
        return with_huge_pages(torch.empty(shape, dtype=dtype, device=self._device))

    def copy(self, tensor: Tensor) -> Tensor:
        """A new tensor that kernels can use, with the same values."""
        return self.empty(tensor.shape, tensor.dtype).copy_(tensor)

    def native(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """A tensor as kernels read it: contiguous, aligned, on their device and in this dtype.

        A complex one is viewed as real, unless `dtype` is complex too.
        """
        if not dtype.is_complex:
            tensor = as_real(tensor)
        return aligned(dense(upload(tensor, self._device).to(dtype)))

    def native_input(self, name: Name, tensor: Tensor) -> Tensor:
        """`native`, in the dtype in which the step reads the input of this name."""
        return self.native(tensor, self.code.input_dtypes.get(name, tensor.dtype))

    def work(self, kernel: Kernel) -> int:
        """About how many additions one step of a kernel is worth."""
        return kernel.work.total(lambda table: self._fixed_binding(table).tensors()[0].numel())

    def launcher(self, kernel: Kernel, names: Sequence[Name]) -> Launcher:
        """A function that runs a kernel once, given a tensor for each of these arguments."""
        arguments = [array.name for array in kernel.arguments]
        bindings = [
            Binding(None) if array.name in names else self._own_binding(array, kernel)
            for array in kernel.arguments
        ]
        job = Job(kernel.load(), bindings, self.work(kernel))
        launch = job.routine.launcher(job, list(map(arguments.index, names)), self._device)
        accumulates = any(kind is Kind.PARAM_GRAD for kind, _ in arguments)
        name = _name(kernel)
        has_indices = BAD_INDEX in kernel.arguments

        def step(tensors: Sequence[Tensor]) -> None:
            if accumulates:
                self._sums.before_step()
            with profiling.span(name):
                launch(tensors)
            if has_indices:
                self.check_indices()

        return step

    def execute(
        self,
        kernels: Mapping[int, Kernel],
        arrays: Mapping[Name, Binding],
        rows: Rows,
        reverses: NDArray[np.bool_],
        other_jobs: Mapping[int, Job],
        condition: Binding | None = None,
        pauses: Pauses | None = None,
    ) -> None:
        """Run a step table whose codes stand for `kernels` and `other_jobs`.

        `reverses` marks its reverse steps. With a `condition`, which is that of `Job`, it is for
        the caller to `check_indices`, as some of the steps may not count.
        """
        jobs = dict(other_jobs)
        for code, kernel in kernels.items():
            bindings = [
                arrays.get(a.name) or self._own_binding(a, kernel) for a in kernel.arguments
            ]
            jobs[code] = Job(kernel.load(), bindings, self.work(kernel), condition, _name(kernel))
        routine.execute(jobs, rows, self._sums.flushes(reverses), self._device, pauses)
        if condition is None:
            self.check_indices()

    def check_indices(self) -> None:
        """Raise if a step has computed an index that is out of range."""
        if BAD_INDEX not in self._fixed:
            return
        flag = self._fixed[BAD_INDEX].tensors()[0]
        if flag.is_cuda:  # as PyTorch's own kernels do, so that the host does not wait
            torch_private.assert_async(flag == 0, _OUT_OF_RANGE)
        elif flag:
            raise IndexError(_OUT_OF_RANGE)

    def forget_bad_indices(self) -> None:
        """Pass over those of the steps since the last check."""
        if BAD_INDEX in self._fixed:
            self._fixed[BAD_INDEX].tensors()[0].zero_()

    def gradients(self) -> dict[int, Tensor]:
        """The gradient of each parameter that a reverse step has added to, by its number."""
        totals: dict[int, list[tuple[Accumulator, Tensor]]] = defaultdict(list)
        for accumulator in self.code.accumulators.values():
            total = self._sums.total(accumulator.array)
            if total is not None:
                totals[accumulator.array.number].append((accumulator, total))
        gradients = {}
        for number, sums in totals.items():
            param = self._params[number]
            gradient = parameter_gradient(sums)
            if param.is_complex():
                gradient = torch.complex(gradient[..., 0], gradient[..., 1])
            if gradient.shape != param.shape:
                gradient = gradient.reshape(param.shape)
            gradients[number] = gradient.to(param)
        return gradients

    def _own_binding(self, array: Array, kernel: Kernel) -> Binding:
        if array.kind is Kind.TAPE:  # the caller does not want this leaf streamed
            return Binding(None)
        if array.kind is Kind.WORKSPACE:
            if kernel not in self._scratch:
                self._scratch[kernel] = Binding(self._new_scratch(kernel))
            return self._scratch[kernel]
        return self._fixed_binding(array)

    def _fixed_binding(self, array: Array) -> Binding:
        if array not in self._fixed:
            self._fixed[array] = Binding(self._new_fixed(array))
        return self._fixed[array]

    def _new_fixed(self, array: Array) -> Tensor:
        scalars, objects = self._constants
        match array:
            case Array(kind=Kind.SCALARS):
                if not array.dtype.is_floating_point:  # kernels read only the integers from it
                    scalars = [s if isinstance(s, int) and abs(s) < 2**63 else 0 for s in scalars]
                return upload(torch.tensor(scalars, dtype=array.dtype, device="cpu"), self._device)
            case Array(kind=Kind.IOTA):
                return torch.arange(array.number, dtype=array.dtype, device=self._device)
            case Array(kind=Kind.BAD_INDEX):
                return torch.zeros(1, dtype=array.dtype, device=self._device)
            case Array(kind=Kind.PARAM):
                return self.native(self._params[array.number], array.dtype)
            case Array(kind=Kind.PARAM_GRAD):
                zeros = torch.zeros(array.shape, dtype=array.dtype, device=self._device)
                return self._sums.add(array, zeros)
            case Array(kind=Kind.SORTED_PARAM, table=tables.Table() as order, variant=int(pattern)):
                weights = self.native(self._params[array.number], array.dtype)
                find = functools.partial(tables.find, objects, order, pattern)
                return tables.in_order(weights, replay.constant(find))
            case Array(table=tables.Table() as table):
                find = functools.partial(tables.find, objects, table, array.number)
                return aligned(upload(replay.constant(find), self._device))
        raise AssertionError(f"no tensor was bound to {array}")

    def _new_scratch(self, kernel: Kernel) -> Tensor:
        buffers = kernel.schedule.buffers
        block = self.empty([buffers.size + 1], torch.uint8)  # never empty, so it has an address
        for array in buffers.zeroed:
            block.narrow(0, buffers.offsets[array], array.nbytes).zero_()
        return block


@cache.memoized(256)
def _name(kernel: Kernel) -> str:
    """What a profile calls a kernel."""
    is_reverse = any(array.kind in _COTANGENTS for array in kernel.arguments)
    return "reverse_kernel" if is_reverse else "forward_kernel"
