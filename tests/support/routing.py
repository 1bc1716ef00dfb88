"""Independent ways to see and to force the experts that a transformers model chooses."""

import contextlib

import torch
from torch.overrides import TorchFunctionMode

from moeroute import hf
from support.hf import tiny_model


def patched(family="mixtral", **options):
    model = tiny_model(family, **options)
    hf.patch(model)
    return model


def random_ids(batch=2, positions=9, layers=2, seed=0):
    ranks = torch.rand(batch, positions, layers, 8, generator=torch.Generator().manual_seed(seed))
    return ranks.argsort()[..., :2].int()


@contextlib.contextmanager
def overheard(model):
    """The ids [T, k] that each call of an experts module is given."""
    seen, experts = [], [module for name, module in model.named_modules() if name.endswith(".experts")]
    hooks = [module.register_forward_pre_hook(lambda _, args: seen.append(args[1].int())) for module in experts]
    yield seen
    for hook in hooks:
        hook.remove()


@torch.no_grad()
def chosen(model, ids, **inputs):
    """[batch, positions, layers, k] for one pass."""
    with overheard(model) as seen:
        model(ids, **inputs)
    return torch.stack(seen, 1).unflatten(0, ids.shape)


class Forced(TorchFunctionMode):
    """Makes an unpatched model's top-k of eight experts give `ids`, wherever those are not -1."""

    def __init__(self, ids):
        super().__init__()
        self.layers = list(ids.flatten(0, 1).long().unbind(1))

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, torch.Tensor.topk) or args[0].shape[1:] != (8,):
            return result
        ids = self.layers.pop(0)
        ids = ids.where(ids >= 0, result.indices)
        return torch.return_types.topk((args[0].gather(1, ids), ids))


def left_padding():
    return torch.arange(9) >= torch.tensor([[3], [0]])


def is_untouched(model):
    """Whether no block has left anything on the model."""
    hooks = [hook for module in model.modules() for hook in module._forward_pre_hooks.values()]
    return not hooks and not any("_routing_tap" in vars(module) for module in model.modules())
