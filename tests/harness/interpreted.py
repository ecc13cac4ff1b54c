"""Runs kernels in Triton's interpreter and fails on what a GPU would get wrong.

The interpreter runs programs one after another on host memory, so it hides races and stray
accesses. Here every pointer argument carries its own number in the top bits of its address, which
ties each access to the one tensor it must stay within. All accesses of a launch are logged by
program, and compared when the launch ends. Addresses in a step's row are numbered in the same way.
"""

import contextlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter
from triton.runtime.errors import InterpreterError

from revstep.core import host_memory
from revstep.kernels import step_table
from revstep.kernels.triton import routine as step_launcher
from tests.harness import KernelFaultError, quick_interpreter

TAG_SHIFT = 52
MAX_GRID = (2**31 - 1, 65535, 65535)


@dataclass
class Access:
    program: tuple
    store: bool
    itemsize: int
    interval: int  # how many barriers its program had passed
    addresses: np.ndarray  # of the unmasked lanes, in lane order
    atomic: bool = False


@dataclass
class Launch:
    kernel: str
    tensors: list  # by tag
    accesses: list = field(default_factory=list)
    barriers: Counter = field(default_factory=Counter)  # by program: how many it has passed

    def traffic(self):
        """Bytes read plus bytes written, each address once: what device memory has to move."""
        touched = defaultdict(set)
        for access in self.accesses:
            touched[access.store, access.itemsize].update(access.addresses.tolist())
        return sum(itemsize * len(addresses) for (_, itemsize), addresses in touched.items())

    def fault(self, message):
        return KernelFaultError(f"{self.kernel}: {message}")

    def tag(self, tensor, pointer):
        self.tensors.append(tensor)
        pointer.handle.data += np.uint64(len(self.tensors) << TAG_SHIFT)

    def record(self, pointers, mask, store):
        """Check one load or store, and return its pointers without their tags."""
        tags = pointers.data >> np.uint64(TAG_SHIFT)
        plain = pointers.data - (tags << np.uint64(TAG_SHIFT))
        active = np.empty(plain.shape, bool)
        active[...] = mask.data
        itemsize = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        used_tags, used = tags[active], plain[active]
        for tag in set(used_tags.tolist()):
            addresses = used[used_tags == tag].astype(np.int64)
            known = 1 <= tag <= len(self.tensors)
            if not known or not _within(self.tensors[tag - 1], addresses, itemsize):
                raise self.fault(f"{'store' if store else 'load'} out of bounds of pointer {tag}")
        program = interpreter.interpreter_builder.grid_idx
        self.accesses.append(Access(program, store, itemsize, self.barriers[program], used))
        return interpreter.TensorHandle(plain, pointers.dtype)

    def check_races(self):
        """No program touches what another writes, and between two barriers no lane does."""
        if not self.barriers:
            return self._check_lanes(self.accesses)
        self._check_programs()
        intervals = defaultdict(list)
        for access in self.accesses:
            intervals[access.program, access.interval].append(access)
        for accesses in intervals.values():
            self._check_lanes(accesses)

    def _check_programs(self):
        writers = {}
        for access in sorted(self.accesses, key=lambda access: not access.store):
            for address in access.addresses.tolist() if len(self.barriers) > 1 else ():
                if access.store:
                    writers.setdefault(address, access.program)
                if writers.get(address, access.program) != access.program:
                    other = writers[address]
                    raise self.fault(f"race: program {access.program} touches what {other} writes")

    def _check_atomics(self, accesses):
        added = [access.addresses for access in accesses if access.atomic]
        plain = [access.addresses for access in accesses if not access.atomic]
        if added and plain and np.isin(np.concatenate(plain), np.concatenate(added)).any():
            raise self.fault("race: an atomic meets a plain access")

    def _check_lanes(self, accesses):
        """One lane alone may write an address, and read it, and it must read it first."""
        self._check_atomics(accesses)
        stores = {}
        for index, access in enumerate(accesses):
            if access.store:  # a kernel that takes several steps repeats its stores
                stores.setdefault((access.program, access.addresses.tobytes()), index)
        if not stores:
            return
        addresses = [accesses[index].addresses for index in stores.values()]
        written, counts = np.unique(np.concatenate(addresses), return_counts=True)
        if (counts > 1).any():
            raise self.fault("race: an address is written twice")
        if not written.size:
            return
        writer = np.empty(written.size, int)
        for index in stores.values():
            writer[np.searchsorted(written, accesses[index].addresses)] = index
        for index, load in enumerate(accesses):
            if load.store:
                continue
            slots = np.searchsorted(written, load.addresses).clip(max=written.size - 1)
            for other in np.unique(writer[slots[written[slots] == load.addresses]]):
                store = accesses[other]
                if store.program != load.program:
                    raise self.fault(
                        f"race: program {load.program} reads what program {store.program} writes"
                    )
                if other < index or not np.array_equal(store.addresses, load.addresses):
                    raise self.fault(f"race: program {load.program} reads what its lanes write")


def _within(tensor, addresses, itemsize):
    if tensor.numel() == 0:
        return False
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    offsets = addresses - tensor.data_ptr()
    return offsets.min() >= 0 and offsets.max() + itemsize <= (last + 1) * tensor.element_size()


@contextlib.contextmanager
def poisoned():
    """Unwritten buffers hold NaN, or the largest integer, so that reading one spoils the result."""
    take, before = host_memory.allocate, torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)  # which makes torch.empty and its kin fill
    try:
        with mock.patch.object(host_memory, "allocate", lambda size: take(size).fill_(0xFF)):
            yield
    finally:
        torch.use_deterministic_algorithms(before)


@contextlib.contextmanager
def watch(atomics=False):
    """Check every launch in the block, on poisoned buffers. Yields the list of launches."""
    with quick_interpreter.enabled(), _checked(atomics) as launches:
        yield launches


@contextlib.contextmanager
def _checked(atomics):
    launches, bound = [], []
    executor, builder = interpreter.GridExecutor, interpreter.InterpreterBuilder
    run, convert = executor.__call__, interpreter._implicit_cvt
    load, store = builder.create_masked_load, builder.create_masked_store
    atomic = builder.create_atomic_rmw
    run_table, inside_table = step_launcher.Launcher.__call__, []

    def checked_run(self, *args, **kwargs):
        launch = Launch(self.fn.__name__, list(bound))
        launches.append(launch)
        if any(size > limit for size, limit in zip(self.grid, MAX_GRID, strict=False)):
            raise launch.fault(f"the grid {self.grid} is larger than a GPU allows")
        try:
            run(self, *args, **kwargs)
        except InterpreterError as error:
            cause = error
            while isinstance(cause, InterpreterError) and cause.__cause__:
                cause = cause.__cause__
            raise (cause if isinstance(cause, KernelFaultError) else error) from None
        launch.check_races()
        launch.tensors.clear()

    def tagging_convert(argument):
        converted = convert(argument)
        if isinstance(argument, torch.Tensor):
            launches[-1].tag(argument, converted)
        return converted

    def tagged_address(tensor):
        if not inside_table:
            return tensor.data_ptr()
        bound.append(tensor)
        return tensor.data_ptr() + (len(bound) << TAG_SHIFT)

    def tagging_run(self, rows):
        inside_table.append(self)
        try:
            run_table(self, rows)
        finally:
            inside_table.clear()
            bound.clear()

    def checked_load(self, pointers, mask, other, *rest):
        if other is None and not mask.data.all():
            raise launches[-1].fault("a masked load has no other=, so a GPU leaves lanes undefined")
        return load(self, launches[-1].record(pointers, mask, store=False), mask, other, *rest)

    def checked_store(self, pointers, value, mask, *rest):
        return store(self, launches[-1].record(pointers, mask, store=True), value, mask, *rest)

    def counted_barrier(self):
        launches[-1].barriers[self.grid_idx] += 1

    def refuse_atomic(*_):
        raise launches[-1].fault("an atomic makes the order of a sum vary from run to run")

    def checked_atomic(self, operation, pointers, value, mask, *rest):
        """It may meet its like, but no load or store."""
        pointers = launches[-1].record(pointers, mask, store=False)
        launches[-1].accesses[-1].atomic = True
        return atomic(self, operation, pointers, value, mask, *rest)

    with (
        poisoned(),
        mock.patch.object(executor, "__call__", checked_run),
        mock.patch.object(step_table, "address", tagged_address),
        mock.patch.object(step_launcher.Launcher, "__call__", tagging_run),
        mock.patch.object(interpreter, "_implicit_cvt", tagging_convert),
        mock.patch.multiple(
            builder,
            create_barrier=counted_barrier,
            create_masked_load=checked_load,
            create_masked_store=checked_store,
            create_atomic_rmw=checked_atomic if atomics else refuse_atomic,
            create_atomic_cas=refuse_atomic,
        ),
    ):
        yield launches
