"""Checkpoints: their files, the public layouts of quantised weights, and the way from those to parameters and back."""
