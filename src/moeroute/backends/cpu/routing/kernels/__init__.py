"""Numba kernels. Each module's `build(*variant)` returns a function of a range of tasks and of plain integers.

Tensors arrive as addresses, with 0 for None. These modules are imported only when a kernel is not in the cache.
"""
