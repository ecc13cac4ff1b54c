"""Runs the samples of PyTorch's operator database as steps, and holds those that fuse to PyTorch.

A step's schedules are evaluated, so no C compiler is needed. A sample that fuses is also tried in
the call's other spellings, and on values that have ties, zeros and large magnitudes.

    python -m tests.compiler.opinfo            writes docs/operators.md
    python -m tests.compiler.opinfo sin add    checks those two, as test_opinfo.py does them all

REVSTEP_ALL_SAMPLES=1 lifts the limits on the samples of one operator.
"""

import functools
import itertools
import math
import os
import sys
import textwrap
import warnings
from collections import defaultdict

import torch
from torch.utils import _pytree as pytree

from revstep.compiler.frontend.rules.registry import complex_rules, functions_named
from revstep.core import errors
from revstep.core.tensors import is_differentiable
from tests.compiler.single_calls import VALUES, check_call, tensors_of, with_values
from tests.support import ROOT

PAGE = ROOT / "docs" / "operators.md"

# Of an operator's first `_DRAWN` samples, this many are run, evenly spaced.
_DRAWN = 48
_RUN = {torch.float64: 6, torch.float32: 2, torch.int64: 2, torch.complex128: 4, torch.complex64: 1}
_VARIED = 1  # how many of those that fuse in double precision are also tried in other ways
_MOST_CELLS = 5000  # in a sample

_UNINITIALISED = ("empty", "new_empty")


def all_samples():
    return os.environ.get("REVSTEP_ALL_SAMPLES") == "1"


@functools.cache
def operators():
    """The database, which takes seconds to import. That freezes some of PyTorch's settings."""
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return [op for op in op_db if not op.name.startswith(_UNINITIALISED)]


def fusing(op):
    """Whether each float64 sample fuses. It evaluates nothing."""
    with warnings.catch_warnings(action="ignore"):
        samples = _samples(op, torch.float64)
        found = [check_call(op.op, _arguments(sample), torch.float64) for _, sample in samples]
    return [fused for fused in found if fused is not None]


def faults_of(op):
    """What goes wrong in an operator's samples, a line for each fault."""
    faults = []
    with warnings.catch_warnings(action="ignore"):
        for dtype in _RUN:
            fused = _check_samples(op, dtype, faults)
            is_hopeless = fused and not any(fused) and not _has_complex_rule(op)
            if dtype == torch.float64 and is_hopeless and not all_samples():
                break
    return faults


def _has_complex_rule(op):
    return any(function in complex_rules() for function in functions_named(op.name))


def _check_samples(op, dtype, faults):
    """As `fusing`, in any dtype, and it adds to `faults`."""
    found, varied = [], 0
    for number, sample in _samples(op, dtype):
        label = f"{op.full_name}, {dtype}, sample {number}"
        arguments = _arguments(sample)
        found.append(check_call(op.op, arguments, dtype, label, faults))
        can_vary = found[-1] and dtype.to_real() == torch.float64 and _cells(arguments) > 4
        if can_vary and (varied < _VARIED or all_samples()):
            varied += 1
            for how, function, others in _variations(op, sample, arguments):
                check_call(function, others, dtype, f"{label}, {how}", faults)
    return [fused for fused in found if fused is not None]


def _arguments(sample):
    return (sample.input, *sample.args), sample.kwargs


def _samples(op, dtype):
    if dtype not in op.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    drawn = itertools.islice(op.sample_inputs("cpu", dtype), None if all_samples() else _DRAWN)
    samples = []
    for number, sample in enumerate(drawn):
        cells = _cells((sample.input, sample.args, sample.kwargs))
        if cells <= _MOST_CELLS:
            samples.append((number, sample))
        elif not all_samples():  # the next may take seconds to draw
            break
    return samples[:: 1 if all_samples() else max(1, math.ceil(len(samples) / _RUN[dtype]))]


def _cells(tree):
    return sum(tensor.numel() for tensor in tensors_of(tree))


def _variations(op, sample, arguments):
    for how in VALUES:
        change = functools.partial(with_values, how)
        yield how, op.op, pytree.tree_map_only(_has_gradient, change, arguments)
    for alias in op.aliases:
        yield alias.name, alias.op, arguments
    if op.method_variant and isinstance(sample.input, torch.Tensor):
        yield "as a method", op.method_variant, arguments
    if op.inplace_variant and not sample.broadcasts_input:
        yield "in place", functools.partial(_on_a_copy, op.inplace_variant), arguments


def _has_gradient(value):
    return isinstance(value, torch.Tensor) and is_differentiable(value)


def _on_a_copy(function, first, *args, **kwargs):
    return function(first.clone(), *args, **kwargs)


def page():
    """The text of the manual's list."""
    fused = defaultdict(list)
    for op in operators():
        fused[op.name] += fusing(op)
    fused = {name: samples for name, samples in fused.items() if samples and name[0] != "_"}
    always = [name for name, samples in fused.items() if all(samples)]
    sometimes = [name for name, samples in fused.items() if any(samples) and not all(samples)]
    introduction = (
        f"Of the {len(fused)} operators in the test database of PyTorch {release()} that take and "
        f"return tensors, {len(always) + len(sometimes)} fuse on float64 samples. "
        "`F` is `torch.nn.functional`. [What fuses](fusion.md) gives the "
        "conditions. `python -m tests.compiler.opinfo` writes this page."
    )
    blocks = ["# Operators that fuse", introduction]
    for heading, names in (("In every sample", always), ("In some forms or sizes", sometimes)):
        short = sorted((name.replace("nn.functional.", "F.") for name in names), key=_by_module)
        blocks.append(f"## {heading}")
        for _, group in itertools.groupby(short, key=lambda name: _by_module(name)[0]):
            blocks.append(", ".join(f"`{name}`" for name in group))
    return "\n\n".join(textwrap.fill(block, 100) for block in blocks) + "\n"


def release():
    return ".".join(torch.__version__.split(".")[:2])


def _by_module(name):
    module, _, function = name.rpartition(".")
    return module, function.lower()


def main(names):
    os.environ[errors.STRICT_VARIABLE] = "1"
    if not names:
        PAGE.write_text(page())
    faults = []
    for op in operators():
        if op.name.rpartition(".")[2] in names:
            fused = fusing(op)
            print(f"{op.full_name}: {sum(fused)} of {len(fused)} samples fuse")
            faults += faults_of(op)
    return "\n".join(faults) or None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
