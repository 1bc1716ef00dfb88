"""Gate, plan, permute, unpermute and the losses: the modules here prepare launches of those in `kernels`."""
