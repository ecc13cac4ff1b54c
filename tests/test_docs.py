"""The manual's Python examples run."""

import re

import pytest

from tests.support import ROOT

EXAMPLES = {
    page.name: blocks
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run_and_print_finite_numbers(page, capsys):
    exec(compile("\n".join(EXAMPLES[page]), page, "exec"), {"__name__": __name__})
    printed = capsys.readouterr().out
    assert re.search(r"\d", printed)
    assert not re.search(r"\b(nan|inf|None)\b", printed)
