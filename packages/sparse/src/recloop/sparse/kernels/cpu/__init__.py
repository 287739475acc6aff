"""Numba kernels for the CPU. Callers validate shapes; `find_invalid_feature` validates ids."""
