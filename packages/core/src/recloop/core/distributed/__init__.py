"""Sharded tensors, gradient reduction and signals across ranks."""
