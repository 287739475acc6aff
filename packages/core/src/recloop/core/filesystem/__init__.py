"""Atomic writes, checksums and file locks."""
