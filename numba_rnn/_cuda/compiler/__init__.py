"""From a kernel's Python to machine code. Every private name of numba-cuda stays in this package."""
