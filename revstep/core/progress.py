"""The progress bars of `progress=True`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

# Called with the number of steps that have been taken since the last call.
Tick: TypeAlias = Callable[[int], object]


@contextlib.contextmanager
def bar(shown: bool, name: str, steps: int) -> Iterator[Tick]:
    """Open a bar and give the function that advances it, which does nothing unless `shown`."""
    if not shown:
        yield lambda steps: None
        return
    from tqdm.auto import tqdm  # slow to import, and seldom wanted

    with tqdm(desc=name, total=steps, unit="step") as progress:
        yield progress.update
