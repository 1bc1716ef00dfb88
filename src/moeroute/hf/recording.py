"""Writes down which experts each token took."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional

from moeroute.hf import private, taps
from moeroute.hf.history import History, history_of
from moeroute.hf.layers import Layer, moe_layers
from moeroute.hf.spans import Span, cached_length
from moeroute.ops.balance import expert_load
from moeroute.runtime.errors import ArgumentError


class Recording:
    """What `record_routing` has seen so far."""

    def __init__(self, layers: int, experts: int) -> None:
        self._pieces: list[Tensor] = []  # Of the latest batch, from position 0 on.
        self._batches = 0
        self._earlier_load = torch.zeros(layers, experts, dtype=torch.int64, device="cpu")

    @property
    def expert_ids(self) -> Tensor:
        """int32 [batch, positions, MoE layers, k]. Padding is -1, and so is whatever was cached before the block."""
        if not self._batches:
            raise ArgumentError("nothing is recorded: no forward pass of the model has ended in the block's thread")
        if self._batches > 1:
            raise ArgumentError(
                f"the recording has seen {self._batches} batches, and expert_ids can hold one: "
                "give each forward pass or generate a block of its own, with one cache whose rows stay in place"
            )
        return torch.cat(self._pieces, 1)

    @property
    def load(self) -> Tensor:
        """int64 [MoE layers, E]: how many tokens took each expert, over every batch."""
        if not self._pieces:
            return self._earlier_load.clone()
        ids, experts = torch.cat(self._pieces, 1), self._earlier_load.shape[1]
        load = torch.stack([expert_load(layer, experts) for layer in ids.unbind(2)])
        return load + self._earlier_load.to(load.device)


class _Recorder(taps.Block):
    def __init__(self, layers: list[Layer]) -> None:
        super().__init__()
        self._layers = layers
        self.indices = {experts: index for index, layer in enumerate(layers) for experts in layer.experts}
        self.recording = Recording(len(layers), max(layer.num_experts for layer in layers))
        self._batch = self._end = 0
        self._uncached_ids: Tensor | None = None
        self._caches: weakref.WeakSet[Any] = weakref.WeakSet()
        self._latest_cache: Callable[[], Any] = lambda: None
        self._history: History | None = None

    def begin(self, span: Span) -> None:
        """A copy takes the latest cache's place now, before the pass slides its window."""
        is_another = span.start == self._end and span.cache is not self._latest_cache()
        if is_another and self._history is not None and self._history.is_held_by(span.cache):
            self._follow(span.cache)

    def add(self, span: Span, chosen: Mapping[nn.Module, Tensor]) -> None:
        if span.cache is None and private.is_searching_beams():  # A cache would be reordered, and so tell.
            _refuse_beams()
        ids, recording = self._stack(span, chosen), self.recording
        if (padding := span.padding()) is not None:
            ids.masked_fill_(padding.to(ids.device)[:, :, None, None], -1)
        if self._repeats_and_extends(span):
            recording._pieces = []
        elif not self._continues(span):
            recording._earlier_load = recording.load
            recording._pieces = [ids.new_full((span.batch, span.start, *ids.shape[2:]), -1)]
            recording._batches += 1
        recording._pieces.append(ids)
        self._batch, self._end, self._history = span.batch, span.end, history_of(span.cache, span.end)
        self._uncached_ids = span.input_ids.clone() if span.cache is None and span.input_ids is not None else None
        if span.cache is not self._latest_cache():
            self._follow(span.cache)

    def _stack(self, span: Span, chosen: Mapping[nn.Module, Tensor]) -> Tensor:
        shape = (span.batch, span.end - span.start, len(self._layers))
        by_index = {self.indices.get(experts): ids for experts, ids in chosen.items()}
        choices = [by_index.get(index) for index in range(len(self._layers))]
        kinds = {None if ids is None else (ids.shape, ids.dtype, ids.device) for ids in choices}
        first = choices[0]
        if len(kinds) > 1 or first is None or first.shape[:-1] != (span.tokens,):
            return self._stack_unlike(span, choices).unflatten(0, shape[:2])
        return torch.stack(choices, 1).view(*shape, first.shape[1]).int()  # type: ignore[arg-type]

    def _stack_unlike(self, span: Span, choices: list[Tensor | None]) -> Tensor:
        """Layers may differ in k or device, or not have run."""
        columns = [_as_matrix(layer, ids, span.tokens) for layer, ids in zip(self._layers, choices, strict=True)]
        widest = max(columns, key=lambda ids: ids.shape[1])
        padded = [
            functional.pad(ids.to(widest.device), (0, widest.shape[1] - ids.shape[1]), value=-1) for ids in columns
        ]
        return torch.stack(padded, 1).int()

    def _continues(self, span: Span) -> bool:
        is_next = span.start > 0 and (span.batch, span.start) == (self._batch, self._end)
        return is_next and span.cache is self._latest_cache()

    def _repeats_and_extends(self, span: Span) -> bool:
        """Without a cache, `generate` runs the whole sequence again at each step."""
        before, now = self._uncached_ids, span.input_ids
        if before is None or now is None or span.cache is not None or span.end <= self._end:
            return False
        return torch.equal(before, now[:, : self._end])

    def _follow(self, cache: Any) -> None:
        self._latest_cache = (lambda: None) if cache is None else weakref.ref(cache)
        if cache is not None:
            self._caches.add(cache)
            for name, listener in self._listeners().items():
                method = vars(cache).get(name)
                if not isinstance(method, _Overheard) or method.cache() is not cache:  # A shallow copy has another's.
                    vars(cache)[name] = _Overheard(cache, name)
                vars(cache)[name].listeners[self] = listener

    def _listeners(self) -> dict[str, Callable[[Any], None]]:
        return {"crop": self._take_back, "reorder_cache": _refuse_beams, "batch_select_indices": self._end_batch}

    def _end_batch(self, cache: Any) -> None:
        """Its rows are now other sequences, so later passes do not continue those that are recorded."""
        if cache is self._latest_cache():
            self._batch = 0

    def _take_back(self, cache: Any) -> None:
        """Assisted decoding crops the cache to drop the tokens that it has rejected."""
        if cache is self._latest_cache():
            pieces, length = self.recording._pieces, cached_length(cache)
            while self._end > length:
                last = pieces.pop()
                self._end -= last.shape[1]
                if self._end <= length:
                    pieces.append(last[:, : length - self._end])
                    self._end = length
            self._history = history_of(cache, length)

    def leave_caches(self) -> None:
        for cache in self._caches:
            for name in self._listeners():
                del (listeners := vars(cache)[name].listeners)[self]
                if not listeners:
                    del vars(cache)[name]


class _Overheard:
    """A cache's method, after which listeners are told. It does not keep the cache alive, nor follow a copy of it."""

    def __init__(self, cache: Any, name: str) -> None:
        self.cache, self._method = weakref.ref(cache), getattr(type(cache), name)
        self.listeners: dict[_Recorder, Callable[[Any], None]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._method(self.cache(), *args, **kwargs)
        for listener in self.listeners.values():
            listener(self.cache())
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self._method, self.cache())


def _refuse_beams(*_: Any) -> NoReturn:
    raise ArgumentError(
        "record_routing cannot follow beam search, whose rows are not the sequences that it returns: "
        "record a forward pass over those instead"
    )


def _as_matrix(layer: Layer, choice: Tensor | None, tokens: int) -> Tensor:
    if choice is None:
        return torch.empty(tokens, 0, dtype=torch.int64, device="cpu")
    if choice.numel() % tokens or (choice.ndim == 2 and len(choice) != tokens):
        raise ArgumentError(f"record_routing cannot match the rows of {layer.name} to the {tokens} tokens of the pass")
    if not choice.is_floating_point():
        return choice.reshape(tokens, -1)
    router: Any = next(iter(layer.routers.values()), None)
    sizes, ids = choice.view(-1, tokens).T.topk(getattr(router, "top_k", layer.num_experts))
    return ids.masked_fill(sizes == 0, -1)


@contextlib.contextmanager
def record_routing(model: nn.Module) -> Iterator[Recording]:
    """Record the experts that each token takes in the forward passes that this thread makes inside the block.

    The passes of one `generate` are joined along positions. Recomputation adds nothing.
    """
    decoder, layers = moe_layers(model)
    for layer in layers:
        if not layer.is_served:
            raise ArgumentError(f"{layer.name} does not run on moeroute: call moeroute.hf.patch first")
    recorder = _Recorder(layers)
    try:
        with taps.opened(recorder, decoder, list(recorder.indices)):
            yield recorder.recording
    finally:
        recorder.leave_caches()
