"""The grouped GEMM: its loop nest, its two kinds of tile and its epilogues."""
