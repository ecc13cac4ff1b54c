"""Arithmetic on complex values, each of which is a pair of real nodes.

Derivatives follow from the real operations'. That gives PyTorch's convention, in which a complex
cotangent is the pair of its parts' cotangents. So no formula here may have a kink where the complex
function has none: `abs` of a part would lose the derivative where that part is zero.
"""

import math
from dataclasses import dataclass

from revstep.compiler.ir.node import Node, apply, constant, is_zero
from revstep.compiler.ir.pointwise import equal, where


@dataclass(frozen=True)
class Complex:
    """A complex value. A real one has the constant 0 for `imag`, as PyTorch promotes it."""

    real: Node
    imag: Node

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(
            apply("strict_add", self.real, other.real), apply("strict_add", self.imag, other.imag)
        )

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def __neg__(self) -> "Complex":
        return Complex(-self.real, -self.imag)

    def __mul__(self, other: "Complex") -> "Complex":
        """Products with zero stay, since the sign that they give decides `angle` and `sqrt`."""
        real = self.real * other.real - self.imag * other.imag
        return Complex(real, self.real * other.imag + self.imag * other.real)

    def __truediv__(self, other: "Complex") -> "Complex":
        """Smith's method, which scales by the divisor's larger part so that nothing overflows."""
        if is_zero(other.imag):
            zero = other.imag / where(equal(other.real, 0), 1, apply("detach", other.real))
            scale = 1 / other.real
            real, imag = self.real + self.imag * zero, self.imag - self.real * zero
            return Complex(real * scale, imag * scale)
        real_is_larger = apply("abs", other.real) >= apply("abs", other.imag)
        larger, smaller = _swapped_unless(real_is_larger, other)
        first, second = _swapped_unless(real_is_larger, self)
        ratio = smaller / where(equal(larger, 0), 1, larger)
        scale = 1 / (larger + smaller * ratio)
        imag = where(real_is_larger, second - first * ratio, first * ratio - second)
        return Complex((first + second * ratio) * scale, imag * scale)


def _swapped_unless(condition: Node, z: Complex) -> tuple[Node, Node]:
    return where(condition, z.real, z.imag), where(condition, z.imag, z.real)


def from_real(value: Node) -> Complex:
    """A real value as a complex one."""
    return Complex(value, constant(0, value.dtype))


def one_part(kept: Node, dropped: Node) -> Node:
    """A part of a complex value. As in PyTorch, the other has a gradient, which is zero."""
    return kept - apply("zero_grad", dropped, 0)


def conjugate(z: Complex) -> Complex:
    """Its mirror image in the real axis."""
    return Complex(z.real, -z.imag)


def detached(z: Complex) -> Complex:
    """The same value, with no derivative."""
    return Complex(apply("detach", z.real), apply("detach", z.imag))


def choose(condition: Node, a: Complex, b: Complex) -> Complex:
    """`a` where the condition holds, and otherwise `b`."""
    return Complex(where(condition, a.real, b.real), where(condition, a.imag, b.imag))


def are_equal(a: Complex, b: Complex) -> Node:
    """Whether both parts are."""
    return equal(a.real, b.real) & equal(a.imag, b.imag)


def _is_origin(z: Complex) -> Node:
    return equal(z.real, 0) & equal(z.imag, 0)


def _magnitude_or_one(z: Complex) -> Node:
    """|z|, or 1 with no derivative where that is 0."""
    return apply("hypot", where(_is_origin(z), 1, z.real), z.imag)


def magnitude(z: Complex) -> Node:
    """|z|, whose derivative at 0 is 0."""
    return where(_is_origin(z), 0, _magnitude_or_one(z))


def direction(z: Complex) -> Complex:
    """z / |z|. At 0 it is 0, and so is its derivative."""
    size = _magnitude_or_one(z)
    return Complex(*(where(_is_origin(z), 0, part / size) for part in (z.real, z.imag)))


def polar(radius: Node, angle: Node) -> Complex:
    """The value at this distance and angle."""
    return Complex(radius * apply("cos", angle), radius * apply("sin", angle))


def reciprocal(z: Complex) -> Complex:
    """1 / z."""
    return from_real(constant(1, z.real.dtype)) / z


def integer_power(z: Complex, exponent: int) -> Complex:
    """z ** exponent, by repeated squaring."""
    if exponent < 0:
        return reciprocal(integer_power(z, -exponent))
    if exponent == 0:
        return Complex(apply("zero_grad", z.real, 1), apply("zero_grad", z.imag, 0))
    if exponent == 1:
        return z
    root = integer_power(z, exponent // 2)
    return root * root * z if exponent % 2 else root * root


def exp(z: Complex) -> Complex:
    """e ** z. At −∞ it is 0, even if the angle is not finite."""
    return polar(apply("exp", z.real), where(equal(z.real, -math.inf), 0, z.imag))


def log(z: Complex) -> Complex:
    """The principal logarithm. Its angle is that of z / |z|, whose derivative cannot overflow."""
    size = apply("hypot", z.real, z.imag)
    scale = where((size > 0) & (size < math.inf), apply("detach", size), 1)
    return Complex(apply("log", size), apply("atan2", z.imag / scale, z.real / scale))


def sqrt(z: Complex) -> Complex:
    """The principal root. Its larger part is found first, by a sum that cannot cancel."""
    on_the_right = z.real >= 0
    size = apply("hypot", z.real, z.imag)
    larger = apply("sqrt", size * 0.5 + where(on_the_right, z.real, -z.real) * 0.5)
    smaller = z.imag / where(equal(larger, 0), 1, larger + larger)
    below = (z.imag < 0) | (1 / z.imag < 0)  # −0 is below the branch cut
    on_the_left = Complex(where(below, -smaller, smaller), where(below, -larger, larger))
    return choose(on_the_right, Complex(larger, smaller), on_the_left)


def sin(z: Complex) -> Complex:
    """sin(a + bi) = sin a cosh b + i cos a sinh b."""
    a, b = z.real, z.imag
    return Complex(apply("sin", a) * apply("cosh", b), apply("cos", a) * apply("sinh", b))


def cos(z: Complex) -> Complex:
    """cos(a + bi) = cos a cosh b − i sin a sinh b."""
    a, b = z.real, z.imag
    return Complex(apply("cos", a) * apply("cosh", b), -(apply("sin", a) * apply("sinh", b)))
