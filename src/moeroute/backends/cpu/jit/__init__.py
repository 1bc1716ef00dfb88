"""The tools that the kernels are written with: vectors, their way into Numba, the cache and the launcher."""
