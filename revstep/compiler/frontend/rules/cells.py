"""The rules of `nn.RNNCell` and `nn.GRUCell`, which fuse if their products are small enough."""

from collections.abc import Callable

from revstep.compiler.frontend.rules.products import linear
from revstep.compiler.frontend.rules.rule import Field, Result, Rule
from revstep.compiler.ir.node import Node, apply


def _plain_cell(activation: str) -> Callable[..., Node]:
    def build(
        result: Result,
        input: Field,
        hx: Field,
        w_ih: Field,
        w_hh: Field,
        b_ih: Field | None = None,
        b_hh: Field | None = None,
    ) -> Node:
        total = linear(result, hx, w_hh, b_hh) + linear(result, input, w_ih, b_ih)
        return apply(activation, total)

    return build


def _gru_cell(
    result: Result,
    input: Field,
    hx: Field,
    w_ih: Field,
    w_hh: Field,
    b_ih: Field | None = None,
    b_hh: Field | None = None,
) -> Node:
    size = result.shape[-1]

    def rows(whole: Field, gate: int) -> Field:
        return Field(whole.window({0: (gate * size, size)}), (size, *whole.shape[1:]))

    def gates(source: Field, weight: Field, bias: Field | None) -> list[Node]:
        return [linear(result, source, rows(weight, i), bias and rows(bias, i)) for i in range(3)]

    given, held = gates(input, w_ih, b_ih), gates(hx, w_hh, b_hh)
    reset, update = (apply("sigmoid", held[i] + given[i]) for i in (0, 1))
    candidate = apply("tanh", given[2] + held[2] * reset)
    return (hx.node - candidate) * update + candidate


RULES = [
    Rule(_plain_cell("tanh"), ("rnn_tanh_cell",), may_alias=False, only_whole=True),
    Rule(_plain_cell("relu"), ("rnn_relu_cell",), may_alias=False, only_whole=True),
    Rule(_gru_cell, ("gru_cell",), may_alias=False, only_whole=True),
]
