"""The GEMMs: out[M, N] = a[M, K] @ b[K, N]."""
