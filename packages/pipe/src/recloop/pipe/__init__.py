"""Balanced pipeline parallelism for an `nn.Sequential`, on the core loop."""

import lazy_loader

# Exports are declared in __init__.pyi and loaded lazily, so fairscale is imported only on use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
