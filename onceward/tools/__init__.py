"""Built-in tools. Each is loaded on first use, with the libraries that it needs."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
