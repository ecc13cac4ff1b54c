"""Imports go one way, so that each part can be read knowing only the parts below it.

Every import counts, also one inside a function or under TYPE_CHECKING.
"""

import ast
import functools
import graphlib
from pathlib import Path

import pytest

import revstep

PACKAGE = Path(revstep.__file__).parent

# From the top down. A part may import from itself and from those after it.
LAYERS = (
    "revstep.__main__",
    "revstep.check",
    "revstep._gather",  # only old pickles name it
    "revstep",
    "revstep.api",
    "revstep.monitor",
    "revstep.distributed",
    "revstep.compiler.debug",
    "revstep.compiler.executor",
    "revstep.compiler.pipeline",
    "revstep.compiler.targets",
    "revstep.compiler.frontend",
    "revstep.compiler.passes",
    "revstep.compiler.codegen",
    "revstep.compiler.ir",
    "revstep.compiler",
    "revstep.eager",
    "revstep.kernels",
    "revstep.runtime",
    "revstep.tape",
    "revstep.core",
    "revstep.reference",
)


def module_name(file):
    parts = file.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


FILES = {module_name(file): file for file in sorted(PACKAGE.rglob("*.py"))}


def imported_modules(source):
    """The modules of the package that `source` imports."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                found.add(submodule if submodule in FILES else node.module)
    return found & FILES.keys()


@functools.cache
def import_graph():
    return {name: imported_modules(file.read_text()) for name, file in FILES.items()}


def layer_of(module):
    """The innermost layer that holds `module`. One that holds other layers has no more modules."""
    layer = max((name for name in LAYERS if f"{module}.".startswith(f"{name}.")), key=len)
    holds_layers = any(name.startswith(f"{layer}.") for name in LAYERS)
    assert module == layer or not holds_layers, f"give {module} a place in LAYERS"
    return layer


def test_imports_go_down():
    upward = [
        f"{module} imports {other}"
        for module, imported in import_graph().items()
        for other in sorted(imported)
        if LAYERS.index(layer_of(other)) < LAYERS.index(layer_of(module))
    ]
    assert not upward


def test_the_references_share_no_code_with_the_rest():
    for module, imported in import_graph().items():
        if layer_of(module) == "revstep.reference":
            assert {layer_of(other) for other in imported} <= {"revstep.reference"}


def test_no_modules_import_each_other_in_a_cycle():
    graphlib.TopologicalSorter(import_graph()).prepare()


@pytest.mark.parametrize(
    "source",
    [
        "import revstep.core.specs",
        "from revstep.core import specs",
        "from revstep.core.specs import Spec",
        "def f():\n    from revstep.core import specs",
        "if TYPE_CHECKING:\n    from revstep.core.specs import Spec",
    ],
)
def test_every_form_of_import_is_seen(source):
    assert imported_modules(source) == {"revstep.core.specs"}
