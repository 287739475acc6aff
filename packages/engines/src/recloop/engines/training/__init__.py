"""A group of engines, and its task for `core.fit`."""
