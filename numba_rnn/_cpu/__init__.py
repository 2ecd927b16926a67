"""What the CPU kernels share: compiling, threads, and arithmetic that vectorises."""
