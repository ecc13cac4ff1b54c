"""What the inversion examples share: their flags, the descent with its bar, and the picture."""

import argparse
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from tqdm import trange


def arguments(
    description: str | None, picture: str, iterations: int, argv: Sequence[str] | None
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--iterations", type=int, default=iterations, help="gradients to take")
    parser.add_argument("--picture", default=picture, help="where to save the result")
    devices = ["cpu", *["cuda"] * torch.cuda.is_available()]
    parser.add_argument("--device", choices=devices, default=devices[-1])
    args = parser.parse_args(argv)
    if args.iterations < 1:
        parser.error("--iterations must be at least 1")
    return args


def descend(
    loss: Callable[[], Tensor],
    parameters: Iterable[Tensor],
    iterations: int,
    rate: float,
    quiet: bool = False,
) -> list[float]:
    """Adam, with a rate that falls to zero. Returns each iteration's loss."""
    optimiser = torch.optim.Adam(parameters, rate, betas=(0.9, 0.99), eps=1e-20)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, iterations)
    history = []
    for _ in (bar := trange(iterations, disable=quiet)):
        optimiser.zero_grad()
        value = loss()
        value.backward()
        optimiser.step()
        schedule.step()
        history.append(value.item())
        bar.set_postfix_str(f"loss {history[-1] / history[0]:.2e} of the first", refresh=False)
    return history


def save(
    path: str, label: str, fields: dict[str, Tensor], history: list[float], **style: object
) -> None:
    """Draw `fields` on the first one's scale, beside the loss. A mesh is given as `triangles=`."""
    from matplotlib.figure import Figure  # the benchmarks use these examples without it

    figure = Figure(figsize=(3.4 * len(fields) + 3.8, 3), layout="constrained")
    *panels, curve = figure.subplots(1, len(fields) + 1)
    first, mesh = next(iter(fields.values())), style.pop("triangles", None)
    style |= {"vmin": first.min().item(), "vmax": first.max().item()}
    for panel, (title, field) in zip(panels, fields.items(), strict=True):
        values = field.detach().cpu().numpy()
        if mesh is None:
            image = panel.imshow(values, aspect="auto", **style)
        else:
            image = panel.tripcolor(mesh, values, shading="gouraud", **style)
        panel.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, ax=panels, label=label)
    curve.semilogy([value / history[0] for value in history])
    curve.set(title="Loss, relative to the first", xlabel="iteration")
    figure.savefig(path, dpi=80)
