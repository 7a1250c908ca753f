"""Training with Lightning: one module, the data sources, callbacks and the command line."""

import lazy_loader

# The names are in __init__.pyi. They load on first use, so that `rnn-layer --help` is quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
