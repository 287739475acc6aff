"""Triton kernels for one GPU. Only `constraints` can be imported without Triton."""
