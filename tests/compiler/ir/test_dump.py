"""How graphs are printed, and how the user's text is made safe. Whole dumps are in the manual."""

import pytest

from revstep.compiler.ir import index_map, movement
from revstep.compiler.ir.dump import dump
from revstep.compiler.ir.index_map import AxisMap, Segment
from revstep.compiler.ir.labels import Labels, SourceLine
from revstep.compiler.ir.namer import Namer
from revstep.compiler.ir.origins import Origin, Origins
from tests.compiler.graphs import broadcast, param, roll, state, step, window

U = state(3, 5)
SWAPPED = [AxisMap(1, (Segment(0, 5, 4, -1),)), AxisMap(0, (Segment(0, 3, 0, 1),))]
EDGE = [Segment(0, 2), Segment(2, 5, 0, 1)]


@pytest.mark.parametrize(
    ("node", "text"),
    [
        (roll(U, 1, 1), "[:, 4 0..3]"),
        (window(U, -2, 6), "[masked*2 0..2 masked, :]"),
        (window(U, 2, 1), "[:; axis0=2]"),
        (broadcast(U, 2, 3, 5), "[new*2, :, :]"),
        (movement.reindex(U, index_map.along_axes(U.shape, {0: (5, EDGE)})), "[0*2 0..2, :]"),
        (
            movement.reindex(U, index_map.normalized(U.shape, (5, 3), SWAPPED)),
            "[axis1=4..0, axis0=:]",
        ),
    ],
    ids=str,
)
def test_an_index_map_shows_what_it_reads(node, text):
    assert dump(step(node)).splitlines()[0].endswith(f"reindex(state0, {text})")


def test_a_graph_shows_each_type():
    assert dump(step(U * 2, ys=[U > 0])).splitlines() == [
        "v0: float64[3,5] = mul(state0, 2.0)",
        "v1: bool[3,5] = gt(state0, 0.0)",
        "next0 = v0",
        "y0 = v1",
    ]


def test_names_are_identifiers_and_distinct():
    texts = ["s['a b']", "s.a_b", "2*κ", "scratch0", "x" * 99, "int; /* \n"]
    namer = Namer(Labels({("param", i): text for i, text in enumerate(texts)}))
    names = [namer.array(param(number=i).attrs) for i in range(len(texts))]
    assert names == ["s_a_b", "s_a_b_", "param2", "scratch0", "x" * 32, "int"]


@pytest.mark.parametrize("text", ["a \\", "a ??/", "a\rb\nc\x00\x0c\u2028d", "a ???/", "a\\ "])
def test_a_comment_cannot_reach_another_line(text):
    labels = Labels(lines={0: SourceLine("/folder/a\nb.py", 7, text)})
    comment = Namer(labels).comment(-U, Origins({-U: Origin(0)}))
    assert comment.startswith("a b.py:7: a")
    assert comment.isprintable()
    assert "\\" not in comment
    assert "??/" not in comment
