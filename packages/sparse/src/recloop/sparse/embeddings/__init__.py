"""Embedding tables, the backends that run them, and their sparse optimizer."""
