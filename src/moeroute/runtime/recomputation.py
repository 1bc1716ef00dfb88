"""Tells which forward pass activation checkpointing is repeating, from the autograd node that asked for it."""

import threading
import weakref
from collections.abc import Iterator
from typing import Any

from moeroute.runtime import private

Node = Any
_thread = threading.local()


class _Request:
    """Only its backward pass holds one, so that it goes even if that pass fails."""

    def __init__(self) -> None:
        self.backward_pass, self.node = private.current_backward_pass(), private.current_node()

    def __call__(self) -> None:
        self.node = None


def asking_node() -> Node:
    """The node for which code is being recomputed.

    Under nested reentrant checkpoints it is the outermost one's, since the others were made by its recomputation.
    """
    outer = _thread.request() if hasattr(_thread, "request") else None
    if outer is not None and outer.node is not None and outer.backward_pass != private.current_backward_pass():
        return outer.node
    request = _Request()
    private.after_backward_pass(request)
    _thread.request = weakref.ref(request)
    return request.node


def nodes_behind(node: Node, first: int) -> Iterator[Node]:
    """`node` and those that it depends on, back to the one numbered `first`."""
    numbers, waiting, seen = range(first, private.node_number(node) + 1), [node], {node}
    while waiting:
        yield (node := waiting.pop())
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen and private.node_number(earlier) in numbers:
                seen.add(earlier)
                waiting.append(earlier)
