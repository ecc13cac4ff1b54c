"""Every row of the table of operations, read from the table. A new pointwise row needs no test."""

import itertools
import math

import pytest
import torch

from revstep.compiler.debug.passes import check_passes, run_kernel
from revstep.compiler.frontend.rules.registry import rules
from revstep.compiler.ir import index_map, indexed, leaves, movement
from revstep.compiler.ir.arrays import COMPUTE_DTYPES, Kind
from revstep.compiler.ir.cumulative import cumsum
from revstep.compiler.ir.custom_gradient import Custom
from revstep.compiler.ir.environment import Environment
from revstep.compiler.ir.evaluate import evaluate
from revstep.compiler.ir.maxima import reduce_max
from revstep.compiler.ir.movement import CsrGather, Gather, Scatter
from revstep.compiler.ir.node import (
    OPERATIONS,
    Movement,
    Nonlinear,
    Pointwise,
    evaluate_nodes,
    make,
)
from revstep.compiler.ir.tables import Table
from revstep.compiler.pipeline import CompiledStep
from revstep.compiler.targets import TARGETS
from tests.compiler import graphs
from tests.compiler.graphs import F64, by_name, param, random_inputs, state, step
from tests.harness.compiled import compile_launches

POINTWISE = {name: row for name, row in OPERATIONS.items() if isinstance(row, Pointwise)}
ORDINARY = [-2.3, -0.6, 0.3, 0.8, 1.7]
SPECIAL = [-0.0, 0.0, 1.0, math.inf, math.nan]
INTEGERS = [-(2**31), -7, -1, 0, 1, 3, 2**31 - 1]

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in")


def operands(row, values, dtype=F64):
    """Every combination of `values`, as far as the row's own assumptions allow."""
    if dtype not in row.dtypes:
        dtype = torch.int64
    if not dtype.is_floating_point:
        values = INTEGERS
    choices = [[False, True]] * row.conditions + [values] * (row.arity - row.conditions)
    columns = torch.tensor(list(itertools.product(*choices)), dtype=dtype).T.contiguous()
    tensors = [c.bool() if i < row.conditions else c for i, c in enumerate(columns)]
    if row.name == "pow_decremented":
        tensors[2] = tensors[0] ** tensors[1]
    if row.name == "disjoint_add":
        first = torch.arange(len(tensors[0])) % 2 == 0
        tensors = [tensors[0].where(first, 0), tensors[1].where(~first, 0)]
    return tensors


def applied(row, tensors, first=0):
    """The row's node on leaves of the state that are numbered from `first`, and their values."""
    args = [state(len(t), number=first + i, dtype=t.dtype) for i, t in enumerate(tensors)]
    attrs = torch.float32 if row.name == "cast" else None
    named = {arg.attrs.name: tensor for arg, tensor in zip(args, tensors, strict=True)}
    return make(row.name, tuple(args), attrs), named


@pytest.mark.parametrize("name", [name for name, row in POINTWISE.items() if row.derivative])
def test_a_derivative_is_autograds_of_the_meaning(name):
    row = POINTWISE[name]
    tensors = operands(row, ORDINARY)
    if name in ("clamp", "clamp_split_ties"):  # at equal bounds, PyTorch's rule is its own
        tensors[2] = tensors[2] + 0.01
    for tensor in tensors[row.conditions :]:
        tensor.requires_grad_()
    node, named = applied(row, tensors)
    g = graphs.x(len(tensors[0]), dtype=node.dtype)
    inputs = Environment(named | {g.attrs.name: torch.randn(g.shape, dtype=node.dtype)})
    result = evaluate_nodes([node], inputs)[node]
    defined = result.isfinite()
    assert defined.any()
    terms = row.derivative(g, node, *node.args)
    assert len(terms) == row.arity
    for position in range(row.conditions, row.arity):
        expected = torch.zeros_like(tensors[position])
        if result.requires_grad:
            arguments = (result, tensors[position], inputs.array(g.attrs))
            expected = torch.autograd.grad(*arguments, True, materialize_grads=True)[0]
        term = terms[position]
        actual = 0 * expected if term is None else evaluate_nodes([term], inputs)[term]
        # The part that `update_slice` writes is masked wherever it is not chosen.
        counts = defined & tensors[0] if (name, position) == ("update_slice", 1) else defined
        actual = actual.expand_as(expected)
        torch.testing.assert_close(actual[counts], expected[counts], equal_nan=True)


@pytest.mark.parametrize("name", POINTWISE)
def test_a_rows_flags_are_true(name):
    row = POINTWISE[name]
    tensors = operands(row, ORDINARY + SPECIAL)
    node, named = applied(row, tensors)
    if row.keeps_zero:
        zeros = Environment({name: torch.zeros_like(t) for name, t in named.items()})
        result = evaluate_nodes([node], zeros)[node]
        assert not result.any()
        assert not result.signbit().any()
    if row.routes_cotangent:
        g = graphs.x(len(tensors[0]), dtype=node.dtype)
        inputs = Environment(named | {g.attrs.name: torch.zeros(g.shape)})
        terms = [term for term in row.derivative(g, node, *node.args) if term is not None]
        values = evaluate_nodes(terms, inputs)
        assert not any(values[term].any() for term in terms)


@pytest.mark.parametrize("name", [name for name, row in POINTWISE.items() if row.calls])
def test_a_rows_calls_are_its_meaning(name):
    row = POINTWISE[name]
    tensors = operands(row, ORDINARY + SPECIAL)
    node, named = applied(row, tensors)
    expected = evaluate_nodes([node], Environment(named))[node]
    for call in row.calls:
        function = getattr(torch, call, None) or getattr(torch.Tensor, f"__{call}__")
        assert rules()[function].calls == row.calls
        torch.testing.assert_close(function(*tensors), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", COMPUTE_DTYPES, ids=str)
@pytest.mark.parametrize("working", [F64, torch.float32], ids=str)
def test_kernels_compute_each_meaning(fused, working, dtype):
    """The rows share a step, since building it takes most of the time."""
    nodes, tensors = {}, {}
    for name, row in POINTWISE.items():
        if dtype in row.dtypes and (row.any_dtype or dtype == working):
            given = operands(
                row, ORDINARY + SPECIAL if row.arity < 3 else ORDINARY[1:] + SPECIAL[3:], dtype
            )
            padded = [t[torch.arange(229) % len(t)] for t in given]
            nodes[name], named = applied(row, padded, first=len(tensors))
            tensors |= named
    assert len(nodes) > 20
    code = CompiledStep(step(ys=nodes.values()), working, fused.backend, strong_zero=False)
    inputs = Environment(tensors)
    actual = run_kernel(code, code.forward(True), inputs, torch.device(fused.device))
    expected = by_name(evaluate(code.graph, inputs))
    for number, name in enumerate(nodes):
        pair = actual[Kind.Y, number], expected[Kind.Y, number]
        is_float = pair[1].is_floating_point()
        tolerance = 50 * torch.finfo(pair[1].dtype).eps if is_float else 0
        torch.testing.assert_close(*pair, rtol=tolerance, atol=tolerance, equal_nan=True, msg=name)


def run_every_row(dtype):
    nodes, tensors = [], {}
    for row in POINTWISE.values():
        node, named = applied(row, [t[:2] for t in operands(row, ORDINARY, dtype)], len(tensors))
        nodes.append(node)
        tensors |= named
    code = CompiledStep(step(ys=nodes), dtype, "triton", strong_zero=False)
    run_kernel(code, code.forward(True), Environment(tensors), torch.device("cpu"))


@pytest.mark.compiles
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(F64, marks=pytest.mark.long)], ids=str
)
@pytest.mark.parametrize("gpu", ["sm_90", pytest.param("gfx942", marks=pytest.mark.long)])
def test_every_spelling_compiles_for_a_gpu(gpu, dtype):
    """The interpreter has functions that a GPU's library lacks."""
    assert compile_launches(run_every_row, dtype, targets=[gpu], lean=False)


def csr(field, *weights, transposed=False):
    shape = (*field.shape[:-1], 5 if transposed else 3)
    return make("csr_gather", (field, *weights), CsrGather(1, transposed, len(shape) - 1, shape))


OBJECTS = (
    graphs.points([7, 0, 7, 14], (3, 5)),
    graphs.pattern([[4, 0, 4], [], [1, 2, 3, 0]], 5),
    graphs.points([7, 0, 7, 14], (17,)),
    graphs.points([1, 0, 1, 2], (3,)),
)
U = state(3, 5)
COMPUTED = indexed.iota(4, torch.int64) * 7 - 7  # the first is out of range

# For each row that is not pointwise, steps that use it, and what PyTorch makes of their inputs.
INDEX = OBJECTS[0].index
MATRIX = torch.tensor([[1.0, 0, 0, 0, 2], [0, 0, 0, 0, 0], [1, 1, 1, 1, 0]], dtype=F64)


def weighted_matrix(w):
    rows, columns = torch.tensor([[0, 0, 0, 2, 2, 2, 2], [4, 0, 4, 1, 2, 3, 0]])
    return torch.zeros(3, 5, dtype=F64).index_put((rows, columns), w, accumulate=True)


MOVEMENTS = {
    "roll": (graphs.roll(U, 2, 1), lambda u: u.roll(2, 1)),
    "pad": (graphs.window(U, -1, 5), lambda u: torch.nn.functional.pad(u, (0, 0, 1, 1))),
    "broadcast": (graphs.broadcast(param(5), 3, 5), lambda p: p.expand(3, 5)),
    "mask and scalar": (
        movement.reindex(leaves.scalar(0, F64), index_map.window((2, 5), {0: (0, 3)})) * U,
        lambda u: u * torch.tensor([[0.3], [0.3], [0]], dtype=F64),
    ),
    "sum": (movement.reduce_sum(state(11, 70), (11, 70), [0, 1]), torch.sum),
    "sum of a number": (
        movement.reduce_sum(leaves.scalar(0, F64), (3, 11), [1]) * state(3),
        lambda u: 11 * 0.3 * u,
    ),
    "cumsum": (cumsum(state(3, 11), (3, 11), 1), lambda u: u.cumsum(1)),
    "reshape": (movement.reshape(U * U, (5, 3)), lambda u: (u * u).view(5, 3)),
    "step": (
        movement.reindex(U, index_map.window(U.shape, {1: (1, 2)}, {1: 2})),
        lambda u: u[:, 1::2],
    ),
    "max": (reduce_max(state(11, 70), (11, 70), [0, 1], nan_attains=True), torch.max),
    "amax": (reduce_max(U, U.shape, [1], nan_attains=False), lambda u: u.amax(1)),
    "gather": (
        movement.gather(U, U.shape, Gather(Table.POINTS, 0, 0, (4,))),
        lambda u: u.flatten()[INDEX],
    ),
    "sparse gather": (
        movement.gather(state(17) * 2, (17,), Gather(Table.POINTS, 2, 0, (4,))),
        lambda u: 2 * u[INDEX],
    ),
    "scatter": (
        movement.scatter(state(4), (4,), Scatter(0, True, 0, (3, 5))),
        lambda u: u.new_zeros(15).index_add(0, INDEX, u).view(3, 5),
    ),
    "dense scatter": (
        movement.scatter(state(4), (4,), Scatter(3, True, 0, (3,))),
        lambda u: u.new_zeros(3).index_add(0, INDEX % 3, u),
    ),
    "stack": (
        graphs.stack(*movement.slices(state(11, 3), (11, 3), 0)[::-1]) * 2,
        lambda u: 2 * u.flip(0),
    ),
    "take": (
        indexed.take(U, U.shape, COMPUTED, (4,)),
        lambda u, _: torch.cat([u.new_zeros(1), u.flatten()[::7]]),
    ),
    "scatter_add": (
        indexed.scatter_add(state(4), COMPUTED, (4,), (3, 5)),
        lambda u, _: u.new_zeros(15).index_add(0, torch.arange(0, 15, 7), u[1:]).view(3, 5),
    ),
    "csr": (csr(U), lambda u: u @ MATRIX.T),
    "weighted csr": (csr(U, param(7)), lambda u, w: u @ weighted_matrix(w).T),
    "transposed csr": (
        csr(state(3), graphs.x(7), transposed=True),
        lambda u, w: u @ weighted_matrix(w),
    ),
}


@pytest.mark.parametrize("name", MOVEMENTS)
def test_a_movement_means_what_pytorch_does(name):
    node, function = MOVEMENTS[name]
    inputs = random_inputs(step(ys=[node]), objects=OBJECTS)
    actual = evaluate_nodes([node], inputs)[node]
    torch.testing.assert_close(actual, function(*inputs.tensors.values()))


@pytest.mark.parametrize("backend", TARGETS)
@pytest.mark.parametrize("size", [1, 2], ids=["single", "batch"])
@pytest.mark.parametrize("name", MOVEMENTS)
def test_a_movement_and_its_transpose_survive_every_pass(name, size, backend):
    graph = step(ys=[MOVEMENTS[name][0]])
    if size > 1:
        code = CompiledStep(graph, F64, backend, strong_zero=False)
        graph = code.vmap(
            frozenset(a.name for a in graph.inputs() if a.kind is not Kind.IOTA), size
        ).graph
    assert check_passes(graph, random_inputs(graph, objects=OBJECTS), F64, backend) is None


def test_an_assigning_scatter_keeps_the_last_point():
    node = movement.scatter(state(4), (4,), Scatter(0, False, 0, (3, 5)))
    inputs = Environment({(Kind.STATE, 0): torch.tensor([1.0, 2, 3, 4])}, objects=OBJECTS)
    for backend in TARGETS:
        schedule = CompiledStep(step(ys=[node]), F64, backend, False).forward(True).schedule
        for ir in (step(ys=[node]), schedule):
            (field,) = evaluate(ir, inputs).values()
            assert field.flatten().tolist() == [2, *[0] * 6, 3, *[0] * 6, 4]


def test_the_movements_above_use_every_other_row():
    used = set()

    def observe(name, ir):
        if hasattr(ir, "outputs"):
            used.update(graphs.operations(ir))
        for body in ir.bodies() if hasattr(ir, "phases") else ():
            used.update(graphs.operations(body))

    for (node, _), backend in itertools.product(MOVEMENTS.values(), TARGETS):
        CompiledStep(step(ys=[node]), F64, backend, False, observe).forward(True)
    custom = {name for name, row in OPERATIONS.items() if isinstance(row, Custom)}
    assert set(OPERATIONS) - set(POINTWISE) - custom - {"inner_loop"} <= used


def test_a_movement_that_a_step_can_hold_has_its_rules():
    held = {op for node, _ in MOVEMENTS.values() for op in graphs.operations(step(ys=[node]))}
    for row in (OPERATIONS[op] for op in held - {"materialize"}):
        if isinstance(row, Movement):
            assert row.transpose or isinstance(row, Nonlinear), row.name
            assert row.batch, row.name
