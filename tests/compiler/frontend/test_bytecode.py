"""How much of each value a function's bytecode can get at."""

import pytest

from revstep.eager.python_state import bytecode
from revstep.eager.python_state.bytecode import Attribute, End, Variable


def uses(body):
    scope = {}
    exec(f"def function(i):\n    {body}", scope)
    return bytecode.uses(scope["function"].__code__)


@pytest.mark.parametrize(
    ("body", "path"),
    [
        ("return rows", ()),
        ("return rows['dt'][0]", ("dt", 0)),
        ("return rows[i]", (Variable("i"),)),
        ("return rows[i + 1]", ()),
        ("i = 0; return rows[i]", ()),
        ("return rows.first + 1", (Attribute("first"),)),
        ("return len(rows)", (End.SIZE,)),
        ("return rows[0].shape", (0, End.SIZE)),
        ("global rows; rows = 1", (End.REBOUND,)),
        ("return lambda: rows[2]", (2,)),
    ],
)
def test_paths(body, path):
    assert uses(body).globals["rows"] == {path}


@pytest.mark.parametrize("call", ["getattr(i, 'rate')", "getattr(i.model, 'rate', None)"])
def test_getattr_of_a_constant_is_no_reflection(call):
    found = uses(f"return {call}")
    assert "rate" in found.attributes
    assert "getattr" not in found.globals


def test_a_variable_subscript_is_resolved():
    assert bytecode.resolved(uses("return rows[i]"), {"i": 7}).globals["rows"] == {(7,)}
