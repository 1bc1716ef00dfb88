"""The matrix products: the modules here prepare launches of those in `kernels`."""
