"""Connects a model's routers and experts to the `record_routing` and `replay_routing` blocks that are open on it.

They find the tap in an attribute, on which torch.compile guards: it would not notice a new hook.
"""

import contextlib
import inspect
import math
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from moeroute.hf.spans import Span, cache_among, read_span
from moeroute.runtime import private
from moeroute.runtime.errors import ArgumentError
from moeroute.runtime.recomputation import asking_node, nodes_behind

_TAP = "_routing_tap"
_lock = threading.RLock()  # Reentrant, since a finaliser takes it.
_open_blocks: ContextVar[tuple["Block", ...]] = ContextVar("moeroute_routing_blocks", default=())
_uncompiled = torch.compiler.disable(
    reason="moeroute records and replays routing between graphs: compile with fullgraph=False, or call the eager model"
)


class Given(NamedTuple):
    """What one router is to replay in one pass."""

    expert_ids: Tensor
    is_free: Tensor | None
    """[T, 1]: the tokens that are routed as usual, if there are any."""


class Block:
    """One `with` statement."""

    replays = False

    def __init__(self) -> None:
        self.backward_pass, self.is_in_function = private.current_backward_pass(), private.is_in_function_forward()
        self.tap: Tap | None = None
        self.end_node = math.inf

    def given(self, span: Span) -> Mapping[int, Given]:
        """By the router's `id`: an autograd graph will hold this, and must not keep the model alive."""
        return {}

    def begin(self, span: Span) -> None:
        """Sees a pass while its cache is still as it was given."""

    def add(self, span: Span, chosen: Mapping[nn.Module, Tensor]) -> None:
        """Takes a finished pass, with the ids that each experts module ran, or else the size of each of its rows."""


class _Pass:
    """One call of the decoder."""

    def __init__(self, span: Span, recorders: Sequence[Block], replay: Block | None) -> None:
        self.span, self.recorders, self.replay = span, recorders, replay
        self.given = {} if replay is None else replay.given(span)
        self.chosen: dict[nn.Module, Tensor] = {}
        self.backward_pass, self.first_node = private.current_backward_pass(), private.next_node_number()
        self.was_replayed = self.may_be_recomputed = False


class _Replayed:
    """What a recomputation needs of a pass. The pass's autograd nodes hold it, so it lasts as long as they do."""

    def __init__(self, finished: _Pass, replay: Block) -> None:
        self.replay, self.first_node = replay, finished.first_node
        self.given = finished.given

    def made(self, node: Any) -> bool:
        """Each thread numbers its nodes from 0, so the number alone does not tell."""
        if not self.first_node <= private.node_number(node) < self.replay.end_node:
            return False
        return any(self in earlier.metadata for earlier in nodes_behind(node, self.first_node))


class Tap:
    """Of one decoder. It stays while a block is open or a replayed pass may yet be recomputed."""

    def __init__(self, decoder: nn.Module) -> None:
        self.blocks = self._users = 0
        self._modules: set[nn.Module] = set()
        self._parameters = list(inspect.signature(type(decoder).forward).parameters)[1:]
        self._running: dict[int, _Pass] = {}  # By thread.
        self._replayed: weakref.WeakSet[_Replayed] = weakref.WeakSet()
        self._hooks: list[RemovableHandle] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # A copy of the model is not tapped.

    @_uncompiled
    def given(self, router: nn.Module) -> Given | None:
        running = self._running_pass()
        if running is None:
            replayed = self._recomputed_pass()
            return None if replayed is None else replayed.given.get(id(router))
        if running.given:
            running.was_replayed = True
            running.may_be_recomputed = running.may_be_recomputed or private.may_be_checkpointed()
        return running.given.get(id(router))

    @_uncompiled
    def record(self, experts: nn.Module, choice: Tensor) -> None:
        """`choice` is the ids, or the rows of Llama 4's own block: a run for each expert, scaled by its scores."""
        running = self._running_pass()
        if running is not None and running.recorders:
            if experts in running.chosen:
                raise ArgumentError("record_routing cannot follow a model that runs a layer twice in a forward pass")
            running.chosen[experts] = choice.detach().float().norm(1, -1) if choice.is_floating_point() else choice

    @_uncompiled
    def begin(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._running.pop(threading.get_ident(), None)  # One that was interrupted.
        blocks = self._blocks()
        replay = next((block for block in reversed(blocks) if block.replays), None)
        if replay is None and (replayed := self._recomputed_pass()) is not None:  # A checkpoint of the whole model.
            replay = replayed.replay
        elif replay is not None and private.is_in_function_forward() and not replay.is_in_function:
            raise ArgumentError(
                "replay_routing cannot follow a reentrant checkpoint of the whole model: "
                "checkpoint its layers, pass use_reentrant=False, or open the block inside the checkpointed function"
            )
        if blocks or replay is not None:
            span = read_span(dict(zip(self._parameters, args, strict=False), **kwargs))
            for block in blocks:
                block.begin(span)
            self._running[threading.get_ident()] = _Pass(span, [block for block in blocks if not block.replays], replay)

    @_uncompiled
    def end(self, output: Any) -> None:
        finished = self._running.pop(threading.get_ident(), None)
        if finished is None or output is None:
            return
        if (finished.given and not finished.was_replayed) or (finished.recorders and not finished.chosen):
            raise ArgumentError("the model was unpatched while its routing was being recorded or replayed")
        results, span = list(output.values() if isinstance(output, Mapping) else output), finished.span
        for recorder in finished.recorders:
            recorder.add(span if span.cache is not None else span._replace(cache=cache_among(results)), finished.chosen)
        if finished.may_be_recomputed and finished.replay is not None and results[0].grad_fn is not None:
            self._keep(_Replayed(finished, finished.replay), results[0].grad_fn)

    def _blocks(self) -> list[Block]:
        """A block does not apply to the recomputations of a backward pass that is run inside it."""
        backward_pass = private.current_backward_pass()
        return [block for block in _open_blocks.get() if block.tap is self and block.backward_pass == backward_pass]

    def _running_pass(self) -> _Pass | None:
        running = self._running.get(threading.get_ident())
        if running is not None and running.backward_pass == private.current_backward_pass():
            return running
        if self._blocks():
            raise ArgumentError(
                "an MoE layer ran outside a call of its decoder, so its positions are unknown: "
                "while routing is recorded or replayed, call the model, not a layer or the decoder's forward method"
            )
        return None

    def _recomputed_pass(self) -> _Replayed | None:
        if private.current_backward_pass() < 0:
            return None
        with _lock:
            latest_first = sorted(self._replayed, key=lambda replayed: -replayed.first_node)
        nodes = filter(None, dict.fromkeys([private.current_node(), asking_node()]))
        return next((replayed for node in nodes for replayed in latest_first if replayed.made(node)), None)

    def _keep(self, replayed: _Replayed, last_node: Any) -> None:
        if not private.can_follow_recomputation():
            raise NotImplementedError(f"moeroute cannot replay routing in a checkpoint on torch {torch.__version__}")
        for node in nodes_behind(last_node, replayed.first_node):
            node.metadata[replayed] = None
        with _lock:
            self._users += 1
            self._replayed.add(replayed)
        weakref.finalize(replayed, _release, weakref.ref(self)).atexit = False

    def open(self, decoder: nn.Module, modules: Sequence[nn.Module]) -> None:
        self._users += 1
        self.blocks += 1
        if not self._hooks:
            self._hooks = [
                decoder.register_forward_pre_hook(_before_pass, with_kwargs=True),
                decoder.register_forward_hook(_after_pass, always_call=True),
            ]
        self._modules.update([decoder, *modules])
        for module in self._modules:
            vars(module)[_TAP] = self

    def close(self, block: Block) -> None:
        running = self._running.get(threading.get_ident())
        if running is not None and block in (running.replay, *running.recorders):  # It was interrupted.
            del self._running[threading.get_ident()]
        with _lock:
            self.blocks -= 1
            self.release()

    def release(self) -> None:
        with _lock:
            self._users -= 1
            while self._hooks and not self._users:
                self._hooks.pop().remove()
            while self._modules and not self._users:
                del vars(self._modules.pop())[_TAP]


def _release(reference: "weakref.ref[Tap]") -> None:
    if (tap := reference()) is not None:
        tap.release()


def tap_of(module: nn.Module) -> Tap | None:
    if not torch.compiler.is_compiling():
        return module.__dict__.get(_TAP) or None
    tap = getattr(module, _TAP, None)  # Slower, but torch.compile does not guard on a key's absence.
    # Compiled inference need not break its graph for the sake of an earlier pass's recomputation.
    return tap if isinstance(tap, Tap) and (tap.blocks or module.training or torch.is_grad_enabled()) else None


def _before_pass(decoder: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> None:
    """`kwargs` is missing if another thread is just adding or removing this hook."""
    if kwargs is not None and (tap := tap_of(decoder)) is not None:
        tap.begin(args, kwargs)


def _after_pass(decoder: nn.Module, args: Sequence[Any], output: Any) -> None:
    if (tap := tap_of(decoder)) is not None:
        tap.end(output)


@contextlib.contextmanager
def opened(block: Block, decoder: nn.Module, modules: Sequence[nn.Module]) -> Iterator[None]:
    """Applies `block` to the calls of `decoder` that this thread or task makes."""
    with _lock:
        block.tap = tap = tap_of(decoder) or Tap(decoder)
        tap.open(decoder, modules)
    _open_blocks.set((*_open_blocks.get(), block))
    try:
        yield
    finally:
        _open_blocks.set(tuple(other for other in _open_blocks.get() if other is not block))
        block.tap, block.end_node = None, private.next_node_number()
        tap.close(block)
