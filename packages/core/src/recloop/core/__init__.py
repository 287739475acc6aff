"""One training loop for any PyTorch task, with checkpoints, evaluation and logs."""

import lazy_loader

# The names are in __init__.pyi. Each is imported at first use, so that a scorer needs no PyTorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
