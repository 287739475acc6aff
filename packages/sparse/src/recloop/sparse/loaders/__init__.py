"""Choosing a model's loader, and building batches on a GPU."""
