"""moeroute for transformers. Importing this registers `experts_implementation="moeroute"`."""

from moeroute.hf import adapters, experts, lora
from moeroute.hf.experts import experts_forward
from moeroute.hf.loading import load
from moeroute.hf.patching import Report, patch, unpatch
from moeroute.hf.recording import Recording, record_routing
from moeroute.hf.replay import replay_routing

experts.register()
lora.register()
adapters.register()

__all__ = ["Recording", "Report", "experts_forward", "load", "patch", "record_routing", "replay_routing", "unpatch"]
