"""Tells the user why each call that stays in PyTorch does, and what to write instead."""

from collections.abc import Mapping, Sequence

from revstep.compiler.frontend import inner_calls, primitives
from revstep.compiler.frontend.instructions import Trace, function_name
from revstep.compiler.frontend.sites import CallSite
from revstep.core.errors import Unsupported

_AFTERWARDS = "if only y needs it, return its input as y and apply it after the loop"
_SMALL_SYSTEMS = (
    "for a fixed matrix, factor or invert it before the loop; write out a 2 × 2 or 3 × 3 one, or "
    "a banded elimination, with slices"
)

# By the names of calls, for a refusal that has no rewrite of its own.
_BY_NAMES = {
    "sort argsort msort topk kthvalue median nanmedian quantile mode": (
        f"take extremes with amax or amin, and order a few values with minimum and maximum; "
        f"{_AFTERWARDS}"
    ),
    "max min argmax argmin": "use only the values, or select by the mask u == u.amax()",
    "cumprod logcumsumexp": "for positive factors, write log().cumsum(dim).exp()",
    "searchsorted bucketize": (
        "on an even grid compute ((x - start) / spacing).floor().long(); on a short table, "
        "(x[..., None] > edges).sum(-1)"
    ),
    "linear matmul mm mv bmm addmm addmv baddbmm tensordot einsum conv1d conv2d conv3d "
    "gru_cell rnn_tanh_cell rnn_relu_cell": (
        "narrow it if the model allows, or else leave it to PyTorch, which is fast at wide layers"
    ),
    "conv_transpose1d conv_transpose2d conv_transpose3d": (
        "write into every k-th cell of zeros, and apply an ordinary convolution"
    ),
    "interpolate": "write it with repeat_interleave and sums of shifted slices",
    "cdist": "write (a[:, None] - b).norm(dim=-1)",
    "inverse solve det logdet cholesky linalg_inv linalg_solve linalg_det linalg_cholesky "
    "linalg_solve_triangular linalg_lu_solve cholesky_solve linalg_lstsq linalg_matrix_exp": (
        _SMALL_SYSTEMS
    ),
    "lstm_cell": "write out its gates with linear and sigmoid",
}
_REWRITES = {name: hint for names, hint in _BY_NAMES.items() for name in names.split()}

_FOR_FFTS = f"a transform is best left to PyTorch; {_AFTERWARDS}"
_FOR_ANY = f"write it with the calls that docs/operators.md lists; {_AFTERWARDS}"
_FOR_FUNCTIONS = (
    "write it in plain PyTorch, and a surrogate gradient as soft + (hard - soft).detach()"
)


def for_calls(
    trace: Trace, sites: Sequence[CallSite | None], unfused: Mapping[int, Unsupported]
) -> list[Unsupported]:
    """A refusal for each of the user's calls behind the instructions `unfused`, in their order."""
    found: dict[str, Unsupported] = {}
    for number, refusal in sorted(unfused.items()):
        site = sites[number]
        if site is None or site.describe() in found or refusal.reason == inner_calls.RUNS_APART:
            continue
        why = refusal.reason
        hint = refusal.hint
        if trace.instructions[number].func is primitives.draw:
            why = "PyTorch draws the numbers, as in the plain loop"
            hint = "draw them before the loop, and pass them as xs"
        elif trace.instructions[number].func in (primitives.apply_function, primitives.call_script):
            hint = hint or _FOR_FUNCTIONS
        found[site.describe()] = site.unsupported(why=why, hint=hint or _rewrite(site))
    return list(found.values())


def _rewrite(site: CallSite) -> str:
    name = function_name(site.func).strip("_")
    return _FOR_FFTS if name.startswith("fft_") else _REWRITES.get(name, _FOR_ANY)
