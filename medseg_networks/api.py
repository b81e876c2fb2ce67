"""Segmenting from Python."""

from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, SaveImaged
from nibabel.spatialimages import SpatialImage

from medseg_networks.bundle.options import check_options
from medseg_networks.bundle.prediction import predict_cohort
from medseg_networks.bundle.registry import locate_bundle
from medseg_networks.bundle.workflow import build_workflow
from medseg_networks.datasets.kinds import select_pipeline_kind
from medseg_networks.datasets.layouts import get_layout
from medseg_networks.datasets.scans import find_single_case
from medseg_networks.errors import MedsegError, unwrap_user_errors
from medseg_networks.inference.predictor import BasePredictor, Sample
from medseg_networks.inference.quality import Quality
from medseg_networks.inference.windows import WindowInferer
from medseg_networks.io.formats import FilePath, Files
from medseg_networks.io.nifti import convert_nibabel_image
from medseg_networks.io.raster import MAX_PIXELS
from medseg_networks.io.runs import to_label_map
from medseg_networks.io.volume import from_array
from medseg_networks.models.checkpoint import load_weights
from medseg_networks.results.segmented import Segmented
from medseg_networks.results.slides import measure_objects
from medseg_networks.transforms.conversion import get_ras_affine, to_channels_last

Scan = Files | np.ndarray | SpatialImage | torch.Tensor


@dataclass(frozen=True)
class Segmentation:
    """The result for one scan.

    Attributes:
        mask: the uint8 label map, on the scan's grid.
        affine: the 4×4 map from the mask's indices to RAS mm.
        labels: the name of each label value.
        sizes: the scan's rows of `volumes.csv`, or of `slides.csv`.
        repairs: what was repaired or assumed in reading the scan.
        flags: reasons to review the result.
        domain_distance: the distance from the training data, where 1 is the limit; None if it was not measured.
        objects: a slide's rows of `objects.csv`.
        probabilities: with `save_probabilities`, uint8 (labels or regions, *mask.shape), where 255 stands for 1.
    """

    mask: np.ndarray
    affine: np.ndarray
    labels: list[str]
    sizes: list[dict[str, Any]]
    repairs: list[str]
    flags: list[str] = field(default_factory=list)
    domain_distance: float | None = None
    objects: list[dict[str, Any]] = field(default_factory=list)
    probabilities: np.ndarray | None = None


def _transpose_result(result: Segmentation) -> Segmentation:
    """Exchange the two spatial axes of a 2D image's result."""
    probabilities = None if result.probabilities is None else result.probabilities.swapaxes(1, 2)
    return replace(result, mask=result.mask.swapaxes(0, 1), probabilities=probabilities)


class Predictor(BasePredictor):
    """A bundle that is loaded once and then called on any number of scans. It writes no results.

    Args:
        bundle: the name of a shipped bundle, or a bundle's directory.
        device: such as "cpu" or "cuda:1". The default is a GPU if there is one.
        overlay: a JSON or YAML file that is merged into `inference.json`.
        options: override top-level options of `inference.json`.

    Attributes:
        labels: the name of each label value.
        kind: the bundle's pipeline kind.
    """

    def __init__(
        self, bundle: FilePath, device: torch.device | str | None = None, overlay: FilePath = "", **options: Any
    ) -> None:
        with unwrap_user_errors():
            directory = locate_bundle(str(bundle))
            workflow = build_workflow(directory, "inference", overlay, logs=False, device=device, **options)
            check_options(workflow)
            self._get_entry = get_entry = workflow.parser.get_parsed_content
            self.labels = list(get_entry("labels"))
            self.kind = select_pipeline_kind(get_entry("layout"), get_entry("modality"))
            preprocessing = get_entry("preprocessing")
            super().__init__(
                network=get_entry("network").eval(),
                inferer=get_entry("inferer"),
                # The remaining transforms of a slide bundle read a region, which only hosts need.
                preprocessing=preprocessing.transforms[0] if self.kind.is_streamed else preprocessing,
                postprocessing=Compose(
                    [step for step in get_entry("postprocessing").transforms if not isinstance(step, SaveImaged)]
                ),
                device=get_entry("device"),
            )
            load_weights(self.network, get_entry("weights"))
            if isinstance(self.inferer, WindowInferer):
                self.inferer.pin_network(self.network)

    def __call__(self, scan: Scan, affine: np.ndarray | None = None) -> Segmentation:
        """Segment one scan.

        Args:
            scan: its file, files or directory; a nibabel image; a MetaTensor in MONAI's axis order; or an array. An
                array is (X, Y, Z), with frames or sequences as a fourth axis. A 2D image is (height, width) or
                (height, width, 3), and so is a tile, which needs the option `mpp`.
            affine: for a volume that is an array, the 4×4 map from its indices to RAS mm. It replaces a MetaTensor's.

        Returns:
            The mask, with the scan's spatial axes in their given order, and its measurements.

        Raises:
            MedsegError: if the scan is rejected.
        """
        if isinstance(scan, MetaTensor):
            return self._segment_meta_tensor(scan, affine)
        if isinstance(scan, torch.Tensor):
            scan = scan.numpy(force=True)
        if affine is not None and not isinstance(scan, np.ndarray):
            raise MedsegError(f"affine is for arrays and tensors only, got it with a {type(scan).__name__}")
        with unwrap_user_errors():
            return self._segment_slide(scan) if self.kind.is_streamed else self._segment_volume(scan, affine)

    def _segment_meta_tensor(self, tensor: MetaTensor, affine: np.ndarray | None) -> Segmentation:
        voxels = to_channels_last(tensor, self.kind.spatial_dims)
        if self.kind.spatial_dims == 3:
            return self(voxels, get_ras_affine(tensor) if affine is None else affine)
        # MONAI loads a 2D image as float32, with the width first.
        pixels = voxels.swapaxes(0, 1)
        with np.errstate(invalid="ignore"):
            narrowed = pixels.astype(np.uint8)
        return _transpose_result(self(narrowed if np.array_equal(narrowed, pixels) else pixels))

    def _run_stages(self, sample: Sample) -> Sample:
        return self.postprocess(self.infer(sample))

    def _resolve_volume(self, scan: Any, affine: np.ndarray | None) -> dict[str, Any]:
        """Return the input of the preprocessing."""
        layout = self._get_entry("layout")
        if isinstance(scan, np.ndarray):
            return {"image": from_array(scan, affine, get_layout(layout).colour)}
        if isinstance(scan, SpatialImage):
            return {"image": convert_nibabel_image(scan)}
        options = {name: self._get_entry(name) for name in ("skip", "layout", "modality", "name_by", "series")}
        return find_single_case(scan, **options).to_sample()

    def _segment_volume(self, scan: Any, affine: np.ndarray | None) -> Segmentation:
        sample = self._run_stages(self.preprocess(self._resolve_volume(scan, affine)))
        structures = self._get_entry("structures", default=None)
        result = Segmented(sample, self.labels, self._get_entry("regions"), self._get_entry("plane"), structures)
        is_2d_image = result.mask.is_2d_image and result.mask.frames == 1 and affine is None
        # Arrays are (X, Y, Z, frames) so far. A single frame has no axis, nor has a 2D image's single slice.
        index = (..., 0, 0) if is_2d_image else (..., 0) if result.mask.frames == 1 else (...,)
        segmentation = Segmentation(
            mask=result.mask.voxels[index],
            affine=result.mask.affine,
            labels=list(self.labels),
            sizes=result.sizes,
            repairs=result.repairs,
            flags=result.flags,
            domain_distance=(sample["quality"] or Quality()).domain_distance,
            probabilities=sample["probabilities"].to_array()[index] if sample["probabilities"] else None,
        )
        return _transpose_result(segmentation) if is_2d_image else segmentation

    def _segment_slide(self, scan: Any) -> Segmentation:
        if isinstance(scan, SpatialImage):
            raise MedsegError("scan must be a slide's file or an RGB array for this bundle, got a nibabel image")
        sample = self.preprocess({"image": scan})
        slide = sample["image"]
        if prod(slide.shape) > MAX_PIXELS:
            raise MedsegError(
                f"{slide.source}: the mask of {slide.size_text} pixels is too large to return; use predict"
            )
        sample = self._run_stages(sample)
        prediction = sample["pred"]
        prediction.check_tissue()
        quality = sample["quality"] or Quality()
        sizes, objects = measure_objects(prediction, self.labels)
        return Segmentation(
            mask=to_label_map(prediction.mask, slide.shape),
            affine=np.diag([slide.mpp[0] / 1000, slide.mpp[1] / 1000, 1, 1]),
            labels=list(self.labels),
            sizes=sizes,
            repairs=list(slide.notes),
            flags=list(quality.flags),
            domain_distance=quality.domain_distance,
            objects=objects,
        )


def segment(
    bundle: FilePath, scan: Scan, affine: np.ndarray | None = None, overlay: FilePath = "", **options: Any
) -> Segmentation:
    """Load a bundle and segment one scan. For several scans, create a `Predictor` once.

    Args:
        bundle, overlay, options: see `Predictor`.
        scan, affine: see `Predictor.__call__`.

    Returns:
        The mask and its measurements.
    """
    return Predictor(bundle, overlay=overlay, **options)(scan, affine)


def predict(
    bundle: FilePath,
    inputs: Files,
    output: FilePath,
    overlay: FilePath = "",
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> list[dict]:
    """Segment all scans in `inputs` and write their masks, tables and report, as `medseg predict` does.

    Args:
        bundle, overlay, options: see `Predictor`.
        inputs: files, directories or archives.
        output: the output directory.
        workers: the number of local Dask workers to start. By default, the scans are segmented in this process.
        scheduler: the address of an existing Dask scheduler to use instead.

    Returns:
        The record of each segmented case.
    """
    return predict_cohort(locate_bundle(str(bundle)), inputs, output, overlay, False, workers, scheduler, **options)
