"""The operators: each validates a call, has a back end prepare it, and has its derivative beside it."""
