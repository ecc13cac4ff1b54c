"""Walking autograd graphs from Python, however deep they are."""

from collections.abc import Iterable, Iterator

from revstep.core.torch_private import Node

# A chain this long can be freed recursively on any thread's stack.
SHALLOW = 1000


def free_iteratively(node: Node) -> None:
    """Keep the release of `node` from recursing down its whole chain.

    PyTorch frees a graph iteratively, except for nodes that Python has looked at. Some 50,000 of
    those overflow the C stack. Once a node's metadata holds the last references to its inputs,
    they go with a tuple, and CPython bounds the nesting of those.
    """
    node.metadata["revstep inputs"] = node.next_functions


def upstream(roots: Iterable[Node]) -> Iterator[Node]:
    """The nodes `roots` and all that they were computed from, once each."""
    pending = list(roots)
    seen = {None}  # which stands for an input that needs no gradient
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if len(seen) > SHALLOW:
            free_iteratively(node)
        pending += [source for source, _ in node.next_functions]
        yield node
