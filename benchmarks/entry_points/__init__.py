"""Every public way into moeroute, as a workload with its peers."""

from entry_points import ascend, models, routing  # noqa: F401  Each adds its own.
from entry_points.registry import PEERS, WORKLOADS

WITH_EXPERTS = {"experts", "quantized", "lora", "grouped_linear", "hf", "layer", "dense", "model"}
WITH_EXPERTS |= {"npu_matmul", "npu_matmul_list", "npu_outer"}
WITH_GROUPS = {"gate", "route", "path", "npu_gate"}
WITHOUT_GRADIENT = {"permute_out", "unpermute_out", "two_phase", "make_plan", "expert_load", "bias_update"}
WITHOUT_GRADIENT |= {"npu_count", "npu_init_int8", "npu_matmul_list"}
NOT_TRACEABLE = {"two_phase", "model"}

__all__ = ["NOT_TRACEABLE", "PEERS", "WITHOUT_GRADIENT", "WITH_EXPERTS", "WITH_GROUPS", "WORKLOADS"]
