"""Tells a copy of a cache from another sequence's cache of the same length."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class History(NamedTuple):
    """One layer's keys for the first `length` positions. They are a view of the cache's, so they cost no copy."""

    layer: int
    length: int
    keys: Tensor

    def is_held_by(self, cache: Any) -> bool:
        """`cache` has `length` positions. Kinds of cache differ in how much of a sliding window they keep."""
        theirs = _keys_by_layer(cache).get(self.layer)
        if theirs is None:
            return False
        theirs = theirs[:, :, : self.length]
        shared = min(self.keys.shape[2], theirs.shape[2])
        return torch.equal(self.keys[:, :, -shared:].to(theirs), theirs[:, :, -shared:])


def history_of(cache: Any, length: int) -> History | None:
    """By the deepest of the layers that keep most positions, whose keys depend on most. None if none has keys."""
    keys = _keys_by_layer(cache)
    layer = max(reversed(keys), key=lambda index: min(keys[index].shape[2], length), default=None)
    return None if layer is None else History(layer, length, keys[layer].detach()[:, :, :length])


def _keys_by_layer(cache: Any) -> dict[int, Tensor]:
    """Each is [batch, heads, positions, width]."""
    found = enumerate(getattr(layer, "keys", None) for layer in getattr(cache, "layers", ()))
    return {index: keys for index, keys in found if isinstance(keys, Tensor) and keys.ndim == 4 and keys.numel()}
