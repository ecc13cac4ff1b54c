"""PyTorch's private names behave as revstep assumes, and only `torch_private` names them."""

import ast
import re
from pathlib import Path

import pytest
import torch

import revstep
from revstep.core import lookup, torch_private
from tests.core import private_names

PACKAGE = Path(revstep.__file__).parent
OWNER = Path(torch_private.__file__)


@pytest.mark.parametrize("check", private_names.CHECKS, ids=lambda check: check.__name__)
def test_behaviour(check):
    check()


def test_what_a_fallback_may_overstate():
    assert not private_names.seen_in_backward(lambda _: torch_private.backward_retains_graph())
    assert not torch_private.dynamo_frame_callback()
    node = private_names.Doubling.apply(private_names.leaf(1)).grad_fn
    assert torch_private.function_of(node) is private_names.Doubling


@pytest.mark.skipif(not torch_private.APPLY_CALLS_BASE, reason="it is a method in C")
def test_an_apply_that_was_bound_before_is_wrapped_for_a_while():
    apply, x = private_names.Doubling.apply, private_names.leaf(1)
    with torch_private.wrapping_function_apply(lambda _, *args: args):
        assert apply(x) == (private_names.Doubling, x)
    assert isinstance(apply(x), torch.Tensor)


def test_dynamo_traces_the_probes_and_reports_a_graph_break():
    def probes(x):
        return x + torch_private.in_transform() + torch_private.in_dual_level()

    def broken(x):
        torch_private.graph_break("our own words")
        return x + 1

    assert torch.compile(probes, backend="eager", fullgraph=True)(torch.zeros(())) == 0
    with pytest.raises(Exception, match="our own words"):
        torch.compile(broken, backend="eager", fullgraph=True)(torch.zeros(()))


def test_this_release_has_every_name():
    missing = {path for path, present in lookup.found.items() if not present}
    if not torch.backends.cuda.is_built():
        missing.discard("torch._C._host_emptyCache")
    assert not missing


def test_every_definition_has_a_check():
    source = OWNER.read_text()
    defined = set(re.findall(r"^(?:(?:    )?def|class) ([^\W_]\w*)", source, re.M))
    assert "in_dual_level" in defined
    assert defined - private_names.COVERED == {"graph_break"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_attributes():
    """Those of the objects that PyTorch hands us, on which no import would give them away."""
    owners = (torch.Tensor, torch.nn.Module(), torch.library.Library)
    owners += (private_names.Doubling.apply(private_names.leaf(1)).grad_fn,)
    return {name for owner in owners for name in dir(owner) if is_private(name)}


def private_uses(source, attributes):
    """The lines of `source` that name something private of PyTorch's."""
    nodes = list(ast.walk(ast.parse(source)))
    from_torch, lines = {"torch"}, set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if parts[0] == "torch":
                    from_torch.add(alias.asname or alias.name)
                    if any(map(is_private, parts)):
                        lines.add(node.lineno)
    for node in nodes:
        match node:
            case (
                ast.Attribute(owner, name)
                | ast.Call(ast.Name("getattr" | "hasattr"), [owner, ast.Constant(str(name)), *_])
                | ast.Subscript(ast.Call(ast.Name("vars"), [owner]), ast.Constant(str(name)))
            ):
                text = ast.unparse(owner)
                of_torch = text.partition(".")[0] in from_torch
                if is_private(name) and (of_torch or (name in attributes and text != "self")):
                    lines.add(node.lineno)
            case ast.Constant(str(text)) if re.match(r"torch\._\w", text):
                lines.add(node.lineno)
    return sorted(lines)


def test_no_other_module_names_one():
    attributes = private_attributes()
    uses = [
        f"{file.relative_to(PACKAGE)}:{line}"
        for file in sorted(PACKAGE.rglob("*.py"))
        if file != OWNER
        for line in private_uses(file.read_text(), attributes)
    ]
    assert not uses


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree as pytree",
        "from torch._C import DisableTorchFunction",
        "from torch.autograd import forward_ad as ad; ad._current_level",
        "torch._C.anything",
        "x._version",
        "x.grad_fn._sequence_nr()",
        "getattr(node, '_forward_cls', None)",
        "vars(module)['_parameters']",
        "'torch._dynamo' in sys.modules",
    ],
)
def test_the_scan_finds(source):
    assert private_uses(source, private_attributes()) == [1]
