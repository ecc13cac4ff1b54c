"""Reading MFEM mesh files."""

import gzip

import pytest

from fem import mfem_file

TEXT = """MFEM mesh v1.0

dimension
2

elements
2
1 3 0 1 4 3
1 3 1 2 5 4

boundary
1
1 1 0 1

vertices
6
2
0 0
1 0
2.5 0
0 1
1 1
2.5 1
"""
NODES = "6\nnodes\nFiniteElementSpace\nFiniteElementCollection: {}\nVDim: 2\nOrdering: {}\n"
HEAD, _, COORDINATES = TEXT.partition("6\n2\n")


def read(folder, content):
    (folder / "a.mesh").write_bytes(content if isinstance(content, bytes) else content.encode())
    return mfem_file.read(folder / "a.mesh")


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.rstrip(),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace(" ", " \t").replace("\n", " \n\n"),
        "# first\n" + TEXT.replace("\n", " # 1 2\f3\n# alone\n"),
        b"# \xe9\n" + TEXT.encode(),
        TEXT.replace("2.5", "+.25E1"),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        HEAD + NODES.format("H1_2D_P1", 1) + COORDINATES,
        HEAD + NODES.format("Linear", 0) + "0 1 2.5 0 1 2.5 0 0 0 1 1 1",
    ],
    ids=lambda _: "",
)
def test_spellings_of_one_mesh(tmp_path, content):
    mesh = read(tmp_path, content)
    assert mesh.elements.tolist() == [[0, 1, 3, 4], [1, 2, 4, 5]]
    assert mesh.vertices.tolist() == [[0, 0], [1, 0], [2.5, 0], [0, 1], [1, 1], [2.5, 1]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "ends where the header"),
        (gzip.compress(TEXT.encode()), "gunzip"),
        (TEXT.replace("v1.0", "v1.2"), "line 1: .*only 'MFEM mesh v1.0'"),
        (TEXT.replace("dimension\n2", "dimension\n1"), "line 4: expected the dimension, from 2"),
        (TEXT.replace("1 3 1 2 5 4", "1 2 1 2 5"), "line 9: found a triangle"),
        (TEXT.replace("elements\n2", "elements\n3"), "line 11: .*found 'boundary'"),
        (TEXT.replace("elements\n2", "elements\n1"), "line 9: expected 'boundary'"),
        (TEXT.replace("2\n1 3 0 1 4 3\n1 3 1 2 5 4", "0"), "no elements"),
        (TEXT.replace("2 5 4", "2 6 4"), "element 1 names vertex 6"),
        (TEXT.replace("2 5 4", "2 -1 4"), "line 9: expected a vertex number"),
        (TEXT.replace("2 5 4", "2 4 5"), "element 1 is flat, twisted"),
        (TEXT.replace("2.5 0", "2,5 0"), "line 20: expected a coordinate"),
        (TEXT.replace("2.5 0", "nan 0"), "line 20: expected a coordinate"),
        (TEXT[:-4], "ends where a coordinate"),
        (TEXT + "7\n", "line 24: unexpected '7'"),
        (HEAD + NODES.format("H1_2D_P3", 1), "curved or periodic"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) or "\n" in value else value,
)
def test_anything_else_gets_its_cause(tmp_path, content, message):
    with pytest.raises(mfem_file.MeshError, match=rf"a\.mesh: .*{message}"):
        read(tmp_path, content)
