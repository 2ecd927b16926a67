"""The pieces that kernels are built from: indices, chunks of sequences, reductions and tiles."""
