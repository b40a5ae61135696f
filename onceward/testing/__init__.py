"""Test your own agent on a real Temporal server, with a scripted model."""

import lazy_loader

# Loaded on first use: pytest imports this package in every project that has Onceward installed.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
