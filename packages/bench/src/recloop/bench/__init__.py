"""The `recbench` command, and a harness that times any commands or functions."""

import lazy_loader

# The names are in __init__.pyi. Each is imported at first use, so that a job starts quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
