"""The reference page matches the package."""

import inspect
import operator
import re

import pytest

import revstep
from revstep import __main__
from tests.support import ROOT

PAGE = (ROOT / "docs" / "reference.md").read_text()

# By name, the text of each call's parameters.
CALLS = dict(re.findall(r"^revstep\.([\w.]+)\(([^)]*)\)$", PAGE, re.M))


def test_it_has_every_public_name():
    assert {name for name in CALLS if "." not in name} == set(revstep.__all__)


@pytest.mark.parametrize("name", CALLS)
def test_each_signature(name):
    """A private marker for "not given" is shown as `...`."""

    def described(function):
        parameters = inspect.signature(function).parameters.values()
        return [
            (p.name, p.kind, ... if type(p.default) is object else p.default) for p in parameters
        ]

    documented = eval(f"lambda {' '.join(CALLS[name].split())}: None")
    assert described(documented) == described(operator.attrgetter(name)(revstep))


def test_it_has_every_variable_of_the_environment():
    source = "".join(path.read_text() for path in (ROOT / "revstep").rglob("*.py"))
    variables = set(re.findall(r'"(REVSTEP_\w+)"', source))
    assert set(re.findall(r"^\| `(REVSTEP_\w+)`", PAGE, re.M)) == variables


def test_it_has_every_flag(capsys):
    with pytest.raises(SystemExit):
        __main__.main(["--help"])
    flags = set(re.findall(r"--\w+", capsys.readouterr().out)) - {"--help"}
    assert set(re.findall(r"`(--\w+)`", PAGE)) == flags
