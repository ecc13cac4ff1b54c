"""The advection–diffusion step and its adjoint, and the `Problem` that kernels are built for.

One step, with [x+] the next cell along axis -2 and [y+] along axis -1:

    w = 1 + coupling·c        v = u·w
    up_x = c if v > 0, else c[x+]        (up_y alike)
    c' = c + dt·(kappa·lap c − div(v·up))

Its adjoint, for g the cotangent of c', with v_up and v_down the parts of v above and not above 0:

    h = dt·g        ax = h[x+] − h        ay = h[y+] − h
    v_bar = ax·up_x + ay·up_y
    c_bar = g + lap(kappa·h) + coupling·u·v_bar
              + v_up·(ax + ay) + (v_down·ax)[x−] + (v_down·ay)[y−]
    u_bar += w·v_bar        kappa_bar += h·lap c        dt_bar += g·(kappa·lap c − div(v·up))

The tape holds c alone. Where kappa and dt are uniform over each grid, the fused kernels factor dt
out of ax, ay, v_bar and u_bar, and sum the last two gradients by parts:

    Σ g·lap c = −Σ (ax·(c[x+] − c) + ay·(c[y+] − c))        Σ g·div(v·up) = −Σ v·v_bar
"""

from typing import NamedTuple

import torch

from revstep.core.specs import Leaves


class ParamFlags(NamedTuple):
    """Something that is true or false of each parameter."""

    u: bool = False
    kappa: bool = False
    dt: bool = False


class Problem(NamedTuple):
    """All that decides which kernels run. The parameters' values and the coupling are data."""

    shape: torch.Size  # of the state: (..., nx, ny)
    dtype: torch.dtype
    needs_grad: ParamFlags
    fields: bool = False  # kappa or dt varies over the grid
    batched: ParamFlags = ParamFlags()  # varies over the batch

    @classmethod
    def of(
        cls, shape: torch.Size, dtype: torch.dtype, params: Leaves, needs_grad: ParamFlags
    ) -> "Problem":
        """The problem of u, kappa and dt, which broadcast to a state of this shape and dtype."""
        u, kappa, dt = (param.shape for param in params)
        fields = kappa[-2:].numel() != 1 or dt[-2:].numel() != 1
        batched = ParamFlags(u[:-2].numel() != 1, kappa[:-2].numel() != 1, dt[:-2].numel() != 1)
        return cls(shape, dtype, needs_grad, fields, batched)

    def run_length(self, cells_per_run: int, most_steps: int) -> int:
        """The steps in a run, if `cells_per_run` updates take about a fifth of a second."""
        return max(1, min(most_steps, cells_per_run // max(1, self.shape.numel())))
