"""Turns each op into launches of the CUDA kernels."""
