"""The public network classes: the architectures of `nets`, each as a `Model`."""

from medseg_networks.models.model import Model, copy_forward
from medseg_networks.nets import convwin, rlunet
from medseg_networks.nets.segmenter import Segmenter


class RLUNet(rlunet.RLUNet, Model):
    __doc__ = rlunet.RLUNet.__doc__
    forward = Model.forward
    forward_member = copy_forward(Segmenter)


class ConvWinUNet(convwin.ConvWinUNet, Model):
    __doc__ = convwin.ConvWinUNet.__doc__
    forward = Model.forward
    forward_member = copy_forward(Segmenter)
