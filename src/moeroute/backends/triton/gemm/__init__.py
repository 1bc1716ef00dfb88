"""The experts' products. Tiles are transposed, out.T[N, M] = weight[N, K] @ rows.T[K, M].

Tensor cores take their left operand from registers, where weights are decoded, and as few as 8 columns of their right.
"""
