"""How kernels are written, compiled, launched and emulated. Every private numba-cuda name stays in this package."""
