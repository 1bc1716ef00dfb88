"""moeroute for transformers. Importing this registers `experts_implementation="moeroute"`."""

from moeroute.hf import experts, lora
from moeroute.hf.experts import experts_forward
from moeroute.hf.patching import Report, patch, unpatch

experts.register()
lora.register()

__all__ = ["Report", "experts_forward", "patch", "unpatch"]
