"""Pipeline tasks for `core.fit`."""
