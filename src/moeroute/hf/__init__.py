"""moeroute for transformers. Importing this registers `experts_implementation="moeroute"`."""

from moeroute.hf.experts import experts_forward, register
from moeroute.hf.patching import Report, patch, unpatch

register()

__all__ = ["Report", "experts_forward", "patch", "unpatch"]
