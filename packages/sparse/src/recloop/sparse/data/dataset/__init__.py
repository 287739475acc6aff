"""Preparation, storage and loading of encoded rows."""
