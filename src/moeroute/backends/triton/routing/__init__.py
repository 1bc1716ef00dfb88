"""Gate, plan, permute, unpermute and the losses."""
