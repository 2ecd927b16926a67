"""How kernels are written, compiled, launched and emulated."""
