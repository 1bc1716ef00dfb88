"""PyTorch's own checks of a registered operator."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "moeroute":
            self.calls[operator] = arguments
        return operator(*arguments, **options or {})


def assert_operators_conform(step):
    """Run `opcheck` on the last call that `step` makes of each of our operators."""
    with _Recorder() as recorder:
        step()
    assert len(recorder.calls) >= 5
    for operator, arguments in recorder.calls.items():
        learns = "backward" not in operator.name() and operator.name() not in ("moeroute::gemm", "moeroute::outer")
        torch.library.opcheck(
            operator,
            tree_map_only(
                torch.Tensor, lambda x, on=learns: x.detach().requires_grad_(on and x.requires_grad), arguments
            ),
        )
