"""Numba kernels for the CPU. Callers check shapes and types; ids are checked here."""
