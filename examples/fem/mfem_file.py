"""Reads straight-sided quadrilateral and hexahedral meshes in MFEM's v1.0 text format."""

import codecs
import io
import math
from pathlib import Path

import numpy as np

from fem.mesh import Array, Mesh

HEADER = "MFEM mesh v1.0"
SHAPES = ("point", "segment", "triangle", "square", "tetrahedron", "cube", "prism", "pyramid")

# By dimension: the shape codes of an element and of a boundary element.
_CODES = {2: (3, 1), 3: (5, 3)}

# MFEM goes around each face; this permutation, its own inverse, gives lattice order.
CORNERS = (0, 1, 3, 2, 4, 5, 7, 6)


class MeshError(ValueError):
    pass


class _Words:
    """The file's words, without comments. As in MFEM, any white space separates them."""

    def __init__(self, text: str) -> None:
        lines = enumerate(io.StringIO(text, newline=None), 1)
        self._rest = [(n, word) for n, line in lines for word in line.partition("#")[0].split()]
        self._rest.reverse()
        self.line = 1

    def peek(self) -> str | None:
        return self._rest[-1][1] if self._rest else None

    def error(self, message: str) -> MeshError:
        return MeshError(f"line {self.line}: {message}")

    def take(self, what: str) -> str:
        if not self._rest:
            raise self.error(f"the file ends where {what} should be")
        self.line, word = self._rest.pop()
        return word

    def expect(self, keyword: str) -> None:
        if (word := self.take(repr(keyword))) != keyword:
            raise self.error(
                f"expected {keyword!r}, found {word[:30]!r}; check the count before it"
            )

    def integer(self, what: str, least: int = 0, most: int = 2**31 - 1) -> int:
        word = self.take(what)
        if not (word.isdecimal() and len(word) < 20 and least <= int(word) <= most):
            raise self.error(f"expected {what}, from {least} to {most}, found {word[:30]!r}")
        return int(word)

    def coordinate(self) -> float:
        word = self.take("a coordinate")
        try:
            if math.isfinite(value := float(word)):
                return value
        except ValueError:
            pass
        raise self.error(f"expected a coordinate such as -1.5, found {word[:30]!r}")


def read(path: Path) -> Mesh:
    """Raises MeshError, naming the cause, for any file that is not such a mesh."""
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            raise MeshError("the file is compressed; run gunzip on it")
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return _parse(_Words(data.decode("utf-16" if wide else "utf-8-sig", errors="replace")))
    except OSError as error:
        raise MeshError(f"{path}: {error.strerror}") from None
    except MeshError as error:
        raise MeshError(f"{path}: {error}") from None


def _parse(words: _Words) -> Mesh:
    header = " ".join(words.take(f"the header {HEADER!r}") for _ in HEADER.split())
    if header != HEADER:
        raise words.error(f"the file starts {header[:40]!r}, and only {HEADER!r} is supported")
    words.expect("dimension")
    dimension = words.integer("the dimension", 2, 3)
    element_code, boundary_code = _CODES[dimension]
    elements = _cells(words, "elements", element_code, 2**dimension)
    boundary = _cells(words, "boundary", boundary_code, 2 ** (dimension - 1))
    vertices = _vertices(words, dimension)
    if words.peek() is not None:
        raise words.error(f"unexpected {words.take('')[:30]!r} after the last vertex")
    if not len(elements):
        raise MeshError("the mesh has no elements")
    for name, cells in (("element", elements), ("boundary element", boundary)):
        for cell, corner in np.argwhere(cells >= len(vertices))[:1]:
            raise MeshError(
                f"{name} {cell} names vertex {cells[cell, corner]}, but there are "
                f"{len(vertices)} vertices, numbered from 0"
            )
    mesh = Mesh(vertices, elements[:, CORNERS[: 2**dimension]])
    _check_shapes(mesh)
    return mesh


def _cells(words: _Words, section: str, code: int, corners: int) -> Array:
    words.expect(section)
    cells = []
    for _ in range(words.integer(f"the count of {section}")):
        words.integer("an attribute")
        if (found := words.integer("a shape code", 0, len(SHAPES) - 1)) != code:
            raise words.error(
                f"found a {SHAPES[found]} in {section!r}, where only the {SHAPES[code]} "
                f"(code {code}) is supported"
            )
        cells.append([words.integer("a vertex number") for _ in range(corners)])
    return np.array(cells, dtype=np.int64).reshape(-1, corners)


def _vertices(words: _Words, dimension: int) -> Array:
    words.expect("vertices")
    count = words.integer("the count of vertices")
    as_nodes = words.peek() == "nodes"
    if as_nodes:
        for keyword in ("nodes", "FiniteElementSpace", "FiniteElementCollection:"):
            words.expect(keyword)
        if (basis := words.take("a basis")) not in ("Linear", f"H1_{dimension}D_P1"):
            raise words.error(
                f"nodes in {basis[:30]!r} describe a curved or periodic mesh, and only "
                "straight-sided ones are supported"
            )
        words.expect("VDim:")
    width = words.integer("the count of coordinates per vertex", dimension, 3)
    by_vertex = True
    if as_nodes:
        words.expect("Ordering:")
        by_vertex = bool(words.integer("the ordering", 0, 1))
    flat = np.array([words.coordinate() for _ in range(count * width)])
    return flat.reshape(count, width) if by_vertex else flat.reshape(width, count).T


def _check_shapes(mesh: Mesh) -> None:
    """Each element must keep one orientation, either one, at all its corners."""
    jacobians = mesh.jacobians(np.array([0.0, 1.0]))
    agreement = np.linalg.det(jacobians.swapaxes(2, 3) @ jacobians.mean(axis=1, keepdims=True))
    for element in np.flatnonzero((agreement <= 0).any(axis=1))[:1]:
        raise MeshError(f"element {element} is flat, twisted or not convex; check its vertex order")
