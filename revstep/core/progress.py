"""Progress bars."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

Tick: TypeAlias = Callable[[int], object]


@contextlib.contextmanager
def bar(shown: bool, name: str, steps: int) -> Iterator[Tick]:
    if not shown:
        yield lambda steps: None
        return
    from tqdm.auto import tqdm

    with tqdm(desc=name, total=steps, unit="step") as progress:
        yield progress.update
