"""Each module's `build(*variant)` returns a kernel. They are imported only when one is not in the cache."""
