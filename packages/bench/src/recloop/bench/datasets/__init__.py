"""Synthetic and downloaded datasets."""
