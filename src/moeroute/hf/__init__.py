"""moeroute for transformers. Importing this registers `experts_implementation="moeroute"`."""

from moeroute.hf import adapters, experts, lora
from moeroute.hf.experts import experts_forward
from moeroute.hf.loading import load
from moeroute.hf.patching import Report, patch, unpatch

experts.register()
lora.register()
adapters.register()

__all__ = ["Report", "experts_forward", "load", "patch", "unpatch"]
