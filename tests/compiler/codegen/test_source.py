"""Generated code as people read it: one snapshot for each target, and the user's names and lines.

After a change to an emitter, rerun with REVSTEP_UPDATE_SNAPSHOTS=1, and read the difference.
"""

import ast
import os
import re
from pathlib import Path

import pytest
import torch

import revstep
from revstep.compiler.debug import dump_passes
from revstep.compiler.frontend import tracing
from revstep.compiler.frontend.partition import partition
from revstep.compiler.pipeline import CompiledStep
from revstep.compiler.targets import TARGETS
from revstep.kernels.c import build
from tests.compiler.codegen import example
from tests.compiler.moves import MOVES
from tests.loop.support import leaf
from tests.support import ROOT

SNAPSHOTS = {"c": "example.c", "triton": "example.triton"}


def kernels(step, state, *args, backend):
    """The forward and the reverse kernel, and the labels."""
    traced = tracing.trace(step, state, *args)
    graph = partition(traced.trace, strong_zero=False).whole
    code = CompiledStep(graph, traced.trace.dtype, backend, strong_zero=False)
    needs_grad = code.active(frozenset(array.name for array in graph.inputs()))
    reverse = code.reverse(needs_grad, frozenset(code.results))
    return [code.forward(with_y=True), reverse.kernel], traced.labels()


@pytest.mark.parametrize("backend", TARGETS)
def test_the_snapshot(backend):
    both, labels = kernels(example.step, *example.inputs(), backend=backend)
    source = "\n".join(kernel.source(labels) for kernel in both)
    snapshot = Path(__file__).parent / "snapshots" / SNAPSHOTS[backend]
    if os.environ.get("REVSTEP_UPDATE_SNAPSHOTS"):
        snapshot.write_text(source)
    assert source == snapshot.read_text()


def test_the_manual_shows_the_compilers_own_dumps():
    page = (ROOT / "docs/architecture.md").read_text()
    blocks = re.findall(r"```text\n(== .*?)\n```", page, re.DOTALL)
    assert len(blocks) >= 6
    dumps = dump_passes(example.step, *example.inputs())
    for block in blocks:
        pattern = ".*?".join(re.escape(part.strip()) for part in block.split("…"))
        assert re.search(pattern, dumps, re.DOTALL), block


def test_explain_shows_the_names_and_lines_of_this_call():
    def first(height, depth):
        surplus = (height - depth).exp()
        return surplus.roll(1) * surplus

    def second(salt, fresh):
        mixed = (salt - fresh).exp()
        return mixed.roll(1) * mixed

    u, v = leaf(5), leaf(5)
    sources = [revstep.explain(step, u, v, steps=2).source for step in (first, second)]
    line = second.__code__.co_firstlineno + 1
    assert f"// test_source.py:{line}: mixed = (salt - fresh).exp()" in sources[1]
    assert f"// adjoint of test_source.py:{line}" in sources[1]
    assert all(f"{name}_" in sources[1] for name in ("salt_next", "fresh_grad", "mixed_grad"))
    assert "surplus_v" in sources[0]
    assert "surplus" not in sources[1]


def test_each_field_of_a_stack_keeps_the_line_that_computes_it():
    def step(s):
        both = torch.stack([s[0] * s[1], -s[0]])
        bent = both.tanh()
        return s + bent

    (forward, _), labels = kernels(step, leaf(2, 11), backend="c")
    blocks = re.split(r"// test_source.py:\d+: ", forward.source(labels))[1:]
    assert [block.split("\n")[0] for block in blocks if "vec_tanh" in block] == [
        "bent = both.tanh()"
    ] * 2


def hostile(state):
    vec, y, M_PI = state["*/ #error\n"], state["row"], state["κ"]  # ??/ */ \
    tl = vec * y + M_PI.roll(1)  # """ \
    return {"*/ #error\n": tl.sin().roll(1), "row": tl, "κ": vec}


def renamed(source):
    """Code without its comments, and with each identifier numbered by its first use."""
    numbers = {}
    text = re.sub(r"^ *(//|# ).*\n", "", source, flags=re.MULTILINE)
    return re.sub(r"[A-Za-z_]\w*", lambda m: f"n{numbers.setdefault(m[0], len(numbers))}", text)


@pytest.mark.parametrize("backend", TARGETS)
def test_what_is_built_has_no_text_of_the_users_and_what_is_shown_is_still_code(backend):
    state = {key: leaf(5) for key in ("*/ #error\n", "row", "κ")}
    both, labels = kernels(hostile, state, backend=backend)
    for kernel in both:
        assert "error" not in kernel.source()
        assert "state_error_n_ptr" in both[0].source(labels)
        if backend == "c":
            build.load(kernel.source(labels), {"REAL_BYTES": 8})
        else:
            ast.parse(kernel.source(labels))


@pytest.mark.parametrize("backend", TARGETS)
@pytest.mark.parametrize("name", ["interior", "stacked", "sources", "sums"])
def test_labels_change_only_names_and_comments(name, backend):
    both, labels = kernels(MOVES[name], leaf(2, 5, 7), leaf(5, 7), backend=backend)
    for kernel in both:
        # A name such as `v3` is used again in each function, and with labels may not be.
        texts = (kernel.source(given).partition("\n// stage")[0] for given in (labels, None))
        shown, built = (re.split(r"\n\n+", text) for text in texts)
        assert list(map(renamed, shown)) == list(map(renamed, built))
