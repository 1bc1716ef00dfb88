"""The MoE layer, and its sharding over ranks."""
