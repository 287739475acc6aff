"""Batch operations and resumable iteration."""
