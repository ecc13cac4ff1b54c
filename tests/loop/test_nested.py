"""The walks over a call's nested arguments."""

import torch

from revstep.core.nested import map_args, map_call, tensors_in


def test_containers_keep_their_types_and_others_are_leaves():
    size, memo = torch.Size([2]), {"a": 1}
    mapped = map_args(lambda v: v + 1 if type(v) is int else v, (1, [2, (3,)], size, memo))
    assert mapped == (2, [3, (4,)], size, memo)
    assert mapped[2] is size
    assert mapped[3] is memo


def test_a_call_is_visited_in_the_order_it_is_written():
    seen = []
    args, kwargs = map_call(lambda v: seen.append(v) or -v, (1, [2]), {"out": (3,)})
    assert (seen, args, kwargs) == ([1, 2, 3], (-1, [-2]), {"out": (-3,)})
    assert map_call(abs, (-1,), None) == ((1,), {})


def test_tensors_are_found_in_named_tuples_too():
    x = torch.rand(3)
    top = x.max(0)
    assert list(map(id, tensors_in((1, [x, top], "a")))) == [id(x), id(top[0]), id(top[1])]
    assert tensors_in(x)[0] is x
    assert tensors_in(None) == []
