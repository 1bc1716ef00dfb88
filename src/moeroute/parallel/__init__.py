"""Expert parallelism on torch.distributed."""

from moeroute.parallel.sharding import exclude_experts_from_ddp, shard_experts

__all__ = ["exclude_experts_from_ddp", "shard_experts"]
