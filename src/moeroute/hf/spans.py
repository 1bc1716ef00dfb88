"""Reads from a decoder's arguments which positions a forward pass covers, and which of them are padding."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from moeroute.runtime.errors import ArgumentError, invalid

_MASKED = -1e4  # The least that an additive mask is known to subtract.
_COUNTING = ("indexed_attention", "compression")  # Kinds whose mask is a running count of the real tokens.


class Span(NamedTuple):
    batch: int
    start: int
    end: int
    input_ids: Tensor | None
    attention_mask: Any
    cache: Cache | None

    @property
    def tokens(self) -> int:
        return self.batch * (self.end - self.start)

    def padding(self) -> Tensor | None:
        """Bool [batch or 1, positions]. For a static cache `generate` has made the mask square already."""
        mask, length = self.attention_mask, self.end - self.start
        if isinstance(mask, Mapping):
            kinds = (kind for kind in mask if mask[kind] is not None)
            kind = min(kinds, key=lambda kind: kind != "full_attention", default=None)
            if kind in _COUNTING and len(mask[kind].shape) == 2:
                return mask[kind][:, -length - 1 :].diff() == 0
            mask = mask.get(kind)
        if mask is None:
            return None
        if len(mask.shape) not in (2, 4) or mask.shape[-1] < length:
            raise invalid("attention_mask", "of 2 or 4 axes, with a column for each position", list(mask.shape))
        first = min(self.end, mask.shape[-1]) - length  # A sliding window has dropped the earliest columns.
        if len(mask.shape) == 2:
            return mask[:, first : first + length] == 0
        # A real token attends to itself.
        if not isinstance(mask, Tensor):  # Flex attention's.
            rows, queries = (torch.arange(size, device=mask.kv_indices.device) for size in (self.batch, length))
            return ~mask.mask_mod(rows[:, None], rows[0], queries, queries + first).expand(self.batch, length)
        own = mask[:, 0].expand(-1, length, -1).diagonal(first, 1, 2)
        return own <= _MASKED if own.is_floating_point() else own == 0


def read_span(arguments: Mapping[str, Any]) -> Span:
    input_ids = arguments.get("input_ids")
    inputs = arguments.get("inputs_embeds") if input_ids is None else input_ids
    if not isinstance(inputs, Tensor) or inputs.ndim < 2:
        raise ArgumentError("to record or replay routing, give the model input_ids [batch, positions] or inputs_embeds")
    cache = cache_among(arguments.values())
    start = 0 if cache is None else cached_length(cache)
    return Span(inputs.shape[0], start, start + inputs.shape[1], input_ids, arguments.get("attention_mask"), cache)


def cached_length(cache: Cache) -> int:
    """A cache answers for its first layer, which holds nothing where that layer's attention is linear."""
    layers = (layer for layer in getattr(cache, "layers", ()) if hasattr(layer, "get_seq_length"))
    return int(cache.get_seq_length()) or max((int(layer.get_seq_length()) for layer in layers), default=0)


def cache_among(values: Any) -> Cache | None:
    """By type, since its name changes with the release."""
    return next((value for value in values if isinstance(value, Cache)), None)
