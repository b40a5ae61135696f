"""A tool-using LLM agent on Temporal: runs survive crashes, and no effect happens twice."""

import lazy_loader

# Loaded on first use, so that `--help` is quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
