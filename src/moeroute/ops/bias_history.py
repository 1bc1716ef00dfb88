"""Gives a recomputed gate the selection bias that its forward pass had.

Activation checkpointing runs the gate again during the backward pass. Had the bias moved by then, gradients would go
through other experts than the output came from. Autograd numbers its nodes as a thread makes them, so the node that
asks for the recomputation tells which updates came after its forward pass.
"""

import weakref
from collections import deque
from threading import get_ident
from typing import NamedTuple

from torch import Tensor

from moeroute.runtime import private
from moeroute.runtime.errors import ArgumentError
from moeroute.runtime.recomputation import asking_node

KEPT_UPDATES = 64


class _Update(NamedTuple):
    next_node: int
    before: Tensor | None
    """None once it has been forgotten."""


class _History:
    """Of one bias, as one thread uses it."""

    def __init__(self) -> None:
        self.thread, self.version = get_ident(), -1
        self.updates: deque[_Update] = deque()
        self.passes: deque[_Update] = deque(maxlen=KEPT_UPDATES)
        """The values in earlier passes, in case they have been changed without a trace."""
        self.recomputed_node: int | None = None
        self.held: _Update | None = None
        """The present values, and when a pass that may be checkpointed last used them. None if none has."""

    def remember(self, update: _Update) -> None:
        updates, self.held = self.updates, None
        updates.append(update)
        if len(updates) > KEPT_UPDATES + 1:
            updates.popleft()
        if len(updates) > KEPT_UPDATES:
            updates[0] = updates[0]._replace(before=None)

    def note_forward(self, bias: Tensor, version: int, logits: Tensor) -> None:
        """Someone else's change, such as DDP's broadcast, shows only now. One through `.data` never does."""
        if self.held is not None:
            ended = self.held._replace(next_node=max(self.held.next_node, _first_node_of_pass(logits)))
            (self.passes.append if version == self.version else self.remember)(ended)
        self.version, self.recomputed_node = version, None
        if private.may_be_checkpointed():
            self.held = _Update(private.next_node_number(), bias.detach().clone())

    def earlier_bias(self) -> Tensor | None:
        """The bias in the forward pass that is being recomputed, or None if no copy was kept."""
        self.recomputed_node = node = private.node_number(asking_node())
        later = (update for update in (*self.updates, *self.passes) if update.next_node > node)
        update = min(later, key=lambda update: update.next_node, default=self.held)
        if update is not None and update.before is None:
            raise _too_early(f"was updated more than {KEPT_UPDATES} times")
        return None if update is None else update.before


def _first_node_of_pass(logits: Tensor) -> int:
    """No node before this one can ask for this call again. A reentrant checkpoint's is made before its forward pass."""
    if not private.is_in_function_forward():
        return private.next_node_number()
    return 0 if logits.grad_fn is None else private.node_number(logits.grad_fn) + 1


_histories: dict[tuple[int, int], _History] = {}


def _key(bias: Tensor) -> tuple[int, int]:
    """A bias shares this with its detached aliases. Its address would not do: FSDP hands that on to other layers."""
    return id(bias.untyped_storage()), int(bias.storage_offset())


def as_in_forward(bias: Tensor, logits: Tensor) -> Tensor:
    """`bias`, or during a recomputation what it then held."""
    version, key = private.version_of(bias), _key(bias)
    history = _histories.get(key)
    if private.current_backward_pass() < 0:
        if history is None:
            weakref.finalize(bias.untyped_storage(), _histories.pop, key, None)
        if history is None or history.thread != get_ident():
            history = _histories[key] = _History()
        history.note_forward(bias, version, logits)
        return bias
    if history is None:
        return bias
    if history.version != version:
        raise _too_early("was changed in place, other than by an uncompiled update_selection_bias on the same thread,")
    earlier = history.earlier_bias()
    return bias if earlier is None else earlier


def add_and_remember(bias: Tensor, direction: Tensor, rate: float) -> None:
    """`bias += rate * direction`, in a way that `as_in_forward` can see past."""
    history, node = _histories.get(_key(bias)), private.current_node()
    if history and node is not None and history.recomputed_node == private.node_number(node):
        raise ArgumentError(
            "update_selection_bias must be called outside the checkpointed function, whose recomputation repeats it"
        )
    if history is None or (history.thread, history.version) != (get_ident(), private.version_of(bias)):
        bias.add_(direction, alpha=rate)
        return
    history.remember(_Update(private.next_node_number(), history.held.before if history.held else bias.clone()))
    bias.add_(direction, alpha=rate)
    history.version = private.version_of(bias)


def _too_early(what_happened: str) -> ArgumentError:
    return ArgumentError(
        f"the selection bias {what_happened} between a checkpointed forward pass and its recomputation, "
        "which would choose other experts: change it after the backward pass"
    )
