"""RL-Unet and ConvWin-UNet as MONAI bundles.

Configs and programs name everything by this short path, such as `medseg_networks.RLUNet`. `__init__.pyi` lists the
public names. Each is imported on first use, so importing the package imports neither torch nor MONAI.
"""

import lazy_loader

from medseg_networks.utils.user_directories import configure_user_name

__version__ = "0.6.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

configure_user_name()
