import torch
from torch import Tensor


def router_logits(tokens: Tensor, weight: Tensor) -> Tensor:
    dtype = torch.promote_types(weight.dtype, torch.float32)
    with torch.autocast("cpu" if tokens.is_meta else tokens.device.type, enabled=False):
        return torch.nn.functional.linear(tokens.to(dtype), weight.to(dtype))
