"""Making, moving and misusing a CSR."""

import copy
import io

import numpy as np
import pytest
import torch

import revstep
from revstep.kernels.c import build

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

GOOD = {"x": torch.ones(4), "offsets": [0, 2, 3], "indices": [3, 0, 1]}
DENSE = torch.tensor([[0.0, 2, 0, -1], [0, 0, 0, 0], [3, 0, 0, 5]], dtype=torch.float64)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"offsets": [0, 2, 0]}, ValueError, r"offsets\[2\] is 0, after 2"),
        ({"offsets": [0, 2, 1, 0, 3]}, ValueError, r"offsets\[2\] is 1"),
        ({"offsets": [1, 2, 3]}, ValueError, r"offsets\[0\] is 1"),
        ({"offsets": [0, 9, 3]}, ValueError, r"offsets\[1\] is 9"),
        ({"offsets": [0, 2**32 + 1, 3]}, ValueError, r"offsets\[1\] is 4294967297"),
        ({"offsets": [0, 1, 2]}, ValueError, r"offsets\[2\] is 2.*len\(indices\) = 3"),
        ({"offsets": [0]}, ValueError, r"offsets\[0\] is 0"),
        ({"offsets": []}, ValueError, r"offsets is empty.*\[0\]"),
        ({"offsets": [0.0, 3.0]}, TypeError, r"offsets must be int32 or int64.*long"),
        ({"offsets": None}, TypeError, "offsets must be a tensor, array or list"),
        ({"indices": [0, 4, 5]}, ValueError, r"indices\[1\] is 4.*from 0 to 3"),
        ({"indices": [0, 1, 2**32]}, ValueError, r"indices\[2\] is 4294967296"),
        ({"indices": [0, 1, -1]}, ValueError, r"indices\[2\] is -1.*signed=True"),
        ({"indices": [-4, -5, 0], "signed": True}, ValueError, r"indices\[1\] is -5"),
        ({"indices": [[3, 0, 1]]}, ValueError, "indices must have one axis"),
        ({"indices": torch.ones(3, dtype=torch.bool)}, TypeError, "indices must be int32"),
        ({"x": torch.ones(4).long()}, TypeError, "x must be float32 or float64"),
        ({"x": torch.tensor(1.0)}, ValueError, r"x must have shape"),
        ({"weights": torch.ones(2)}, ValueError, r"weights must have shape \(3,\)"),
        ({"weights": torch.ones(3).double()}, TypeError, r"weights is .*weights\.to"),
        ({"weights": [1, 2, 3]}, TypeError, "weights must be a torch.Tensor"),
        ({"signed": "no"}, TypeError, "signed must be True or False"),
        ({"backend": "gpu"}, ValueError, "backend must be one of"),
    ],
)
def test_bad_input_is_named_before_any_kernel_runs(monkeypatch, change, error, message):
    monkeypatch.delattr(build, "load")
    with pytest.raises(error, match=f"^{message}"):
        revstep.csr_gather(**{**GOOD, **change})


def test_x_must_have_the_size_that_was_checked():
    with pytest.raises(ValueError, match=r"^x has shape \(4, 3\).*size 4.*movedim"):
        revstep.CSR([0, 1], [3], 4)(torch.ones(4, 3))
    with pytest.raises(ValueError, match=r"^size must be from 0"):
        revstep.CSR([0], [], -1)


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_later_changes_to_the_callers_arrays_have_no_effect(convert, dtype):
    offsets, indices = (convert(np.array(GOOD[name], dtype)) for name in ("offsets", "indices"))
    x = torch.arange(4.0, requires_grad=True)
    gather, once = revstep.CSR(offsets, indices, 4), revstep.csr_gather(x, offsets, indices)
    offsets[:], indices[:] = 2**30, -(2**30)
    for y in (gather(x), once):
        assert y.tolist() == [3, 1]
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == [1, 1, 0, 1]


@pytest.mark.parametrize("kind", ["torch", "csr_array", "csr_matrix"])
def test_from_a_matrix(target, kind):
    if kind == "torch":
        matrix = DENSE.to_sparse_csr()
    else:
        matrix = getattr(pytest.importorskip("scipy.sparse"), kind)(DENSE.long().numpy())
    gather = revstep.CSR.from_matrix(matrix).to(target.device)
    (matrix.values() if kind == "torch" else matrix.data)[:] = 0
    for dtype in (torch.float64, torch.float32):
        x = torch.randn(2, 4, dtype=dtype, device=target.device, requires_grad=True)
        y, expected = gather(x, backend=target.backend), x @ DENSE.to(x).T
        torch.testing.assert_close(y, expected)
        torch.testing.assert_close(*(torch.autograd.grad(v.sin().sum(), x) for v in (y, expected)))
        ones = gather(x, x.new_ones(4), backend=target.backend)
        torch.testing.assert_close(ones, x @ (DENSE != 0).to(x).T)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DENSE, "to_sparse_csr"),
        (lambda: DENSE.to_sparse_csc(), "to_sparse_csr"),
        (lambda: DENSE.to_sparse_csr().requires_grad_(), "weights=matrix.values"),
        (lambda: (DENSE * 1j).to_sparse_csr(), "one real value per index"),
        (lambda: DENSE.expand(2, 3, 4).to_sparse_csr(), "must be 2-D"),
    ],
)
def test_an_unsuitable_matrix_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=f"^matrix .*{message}"):
        revstep.CSR.from_matrix(make())


def test_a_module_that_holds_one_can_be_cast_copied_and_saved():
    model = torch.nn.Sequential(revstep.CSR([0, 2, 3], [3, -1, 1], 4, signed=True))
    x, file = torch.tensor([1.0, 2, 3, 7]), io.BytesIO()
    assert model(x).tolist() == [6, 2]
    torch.save(model, file)
    file.seek(0)
    model.load_state_dict(model.state_dict())
    model.half().type(torch.float32).to("meta").to_empty(device="cpu")
    for twin in (model, copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert twin(x).tolist() == [6, 2]
    assert "rows=2, size=4, entries=3" in repr(model)


@pytest.mark.gpu
def test_it_moves_with_its_module():
    model, x = torch.nn.Sequential(revstep.CSR([0, 2], [0, 1], 2)), torch.ones(2, device="cuda")
    with pytest.raises(ValueError, match=r"move it with \.to"):
        model(x)
    assert model.cuda()(x).item() == model.cpu()(x.cpu()).item() == 2


def test_under_other_modes():
    x = torch.ones(4, requires_grad=True)
    with torch.inference_mode():
        gather = revstep.CSR(GOOD["offsets"], GOOD["indices"], 4)
        assert gather(x).tolist() == [2, 1]
    with torch.device("meta"), torch.autocast("cpu"):
        (gradient,) = torch.autograd.grad(gather(x).sum(), x)
    assert gradient.tolist() == [1, 1, 0, 1]
    assert torch.compile(lambda x: 2 * gather(x), backend="aot_eager")(x).tolist() == [4, 2]


def test_no_derivative_is_silently_wrong():
    x, weights = torch.ones(4, requires_grad=True), torch.ones(3, requires_grad=True) * 2
    y = revstep.csr_gather(**{**GOOD, "x": x, "weights": weights})
    with pytest.raises(NotImplementedError, match="batch of cotangents"):
        torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    weights.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
