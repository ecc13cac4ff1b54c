"""Binding names that a release of PyTorch may lack. `torch_private` is written in these terms.

Each name is looked up once, when its definition is decorated. A call then costs no more than a
call of PyTorch's own function, and Dynamo sees that function itself.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

import torch

from revstep.core.errors import warn_once

_F = TypeVar("_F", bound=Callable[..., object])

# The releases on which the tests of every private name have passed.
TESTED_RELEASES = "2.11 to 2.13"

# Whether PyTorch has it, for every dotted name that has been looked up.
found: dict[str, bool] = {}


class MissingTorchNameError(RuntimeError):
    """A feature needs a private name that this release of PyTorch lacks."""


def resolve(path: str) -> Any:
    """The object with a dotted name that starts with `torch`, or None if there is none.

    Nothing is imported. A part that ends in `()` is called, to reach an instance's attribute.
    """
    value: Any = torch
    for part in path.split(".")[1:]:
        value = getattr(value, part.removesuffix("()"), None)
        if value is None:
            return None
        if part.endswith("()"):
            value = value()
    return value


def find(path: str) -> Any:
    """`resolve`, noting the outcome in `found`."""
    value = resolve(path)
    found[path] = value is not None
    return value


def binds(path: str) -> Callable[[_F], _F]:
    """Replace a definition by PyTorch's object at `path`. The body runs only if there is none."""

    def decorate(fallback: _F) -> _F:
        value = find(path)
        return fallback if value is None else cast(_F, value)

    return decorate


def needs(*paths: str, feature: str) -> Callable[[_F], _F]:
    """Keep a definition that uses the names `paths`. If one is missing, calling it refuses."""

    def decorate(function: _F) -> _F:
        if has(*paths):
            return function

        @functools.wraps(function)
        def refusing(*args: object, **kwargs: object) -> NoReturn:
            refuse(feature)

        return cast(_F, refusing)

    return decorate


def has(*paths: str) -> bool:
    """Whether PyTorch has all of these names."""
    values = [find(path) for path in paths]
    return all(value is not None for value in values)


def refuse(feature: str) -> NoReturn:
    """Raise the error of a feature that cannot work without a missing name."""
    raise MissingTorchNameError(f"revstep cannot support {feature} here, because {_diagnosis()}")


def warn_slower(consequence: str) -> None:
    """Say once what a correct fallback for a missing name costs."""
    warn_once(f"{consequence}, because {_diagnosis()}")


def _diagnosis() -> str:
    missing = ", ".join(path for path, present in found.items() if not present)
    return (
        f"PyTorch {torch.__version__} lacks {missing}; upgrade revstep, or install a PyTorch from "
        f"{TESTED_RELEASES}"
    )
