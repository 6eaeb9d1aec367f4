"""phasetrace shows what training does to a language model that the loss curve hides.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that work without a model never waits
for torch.
"""

import lazy_loader

__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name != "__version__"]
