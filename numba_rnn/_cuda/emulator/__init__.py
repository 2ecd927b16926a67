"""Runs kernels on the CPU, and checks and traces what they do."""
