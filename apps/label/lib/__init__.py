"""The parts of the MONAI Label app. Import this before MONAI Label's tasks."""

import sys
from importlib.util import find_spec
from types import ModuleType

# MONAI Label imports two of torchvision's functions for debug images that this app never draws.
if find_spec("torchvision") is None:
    import monai  # noqa: F401  MONAI must probe for the real package first.

    stub = ModuleType("torchvision.utils")
    vars(stub).update(make_grid=None, save_image=None)
    sys.modules[stub.__name__] = stub
