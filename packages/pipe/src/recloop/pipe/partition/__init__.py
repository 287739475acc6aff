"""Profiling layers and partitioning them into stages."""
