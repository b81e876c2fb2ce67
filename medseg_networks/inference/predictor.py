"""The sequence from a scan to its mask."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from medseg_networks.inference.windows import WindowInferer
from medseg_networks.io.slides.slide import Slide
from medseg_networks.transforms.loading import get_affine

Sample = dict[str, Any]
Transform = Callable[..., Any]


class BasePredictor:
    """The four components of a bundle's inference, as three stages that may run on different threads.

    `medseg_networks.Predictor` builds one from a bundle, and `CaseEvaluator` from its own arguments.

    Args:
        network: in eval mode, with its weights loaded by the time of the first call of `infer`.
        inferer: called with a batch of one image, and the network.
        preprocessing: converts a sample with the key "image" to the inferer's input.
        postprocessing: a `Compose` or a single transform, which receives the prediction under the key "pred".
        device: the network's device.
    """

    def __init__(
        self,
        network: nn.Module,
        inferer: Callable[..., Any],
        preprocessing: Transform,
        postprocessing: Transform,
        device: torch.device | str,
    ) -> None:
        self.network = network
        self.inferer = inferer
        self.preprocessing = preprocessing
        self.postprocessing = postprocessing
        self.device = torch.device(device)

    def cache_verification(self) -> AbstractContextManager[None]:
        """Return a context in which the weights must not change, and are therefore verified only once."""
        return self.inferer.cache_verification() if isinstance(self.inferer, WindowInferer) else nullcontext()

    def preprocess(self, sample: Mapping[str, Any]) -> Sample:
        """Read and check a scan.

        Args:
            sample: has the scan's file, files, series or voxels under "image".

        Returns:
            A new sample, with the inferer's input under "image".
        """
        return dict(self.preprocessing(dict(sample)))

    def infer(self, sample: Sample) -> Sample:
        """Run the network.

        Args:
            sample: the result of `preprocess`. It is updated in place.

        Returns:
            The sample, with the prediction on the CPU under "pred".
            "quality" and "probabilities" are None if the inferer gives none.
        """
        image = sample["image"]
        sample.update(quality=None, probabilities=None)
        if isinstance(self.inferer, WindowInferer):
            prediction = self.inferer.infer_case(image, self.network, self.device)
            sample.update(pred=prediction.mask, quality=prediction.quality, probabilities=prediction.probabilities)
        elif isinstance(image, Slide):
            sample.update(pred=self.inferer(image, self.network, device=self.device))
        else:
            sample.update(pred=self.inferer(image[None].to(self.device), self.network)[0].cpu())
        return sample

    def postprocess(self, sample: Sample) -> Sample:
        """Restore the input's grid, and write the mask if the postprocessing includes a writer.

        Args:
            sample: the result of `infer`.

        Returns:
            The output of the last transform.
        """
        for transform in getattr(self.postprocessing, "transforms", [self.postprocessing]):
            sample = transform(sample)
            if sample.get("probabilities"):  # They follow the mask back to the input's axis order.
                sample["probabilities"].align_to(get_affine(sample["pred"]))
        return sample
