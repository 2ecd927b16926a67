"""Launches kernels and library products on a GPU."""
