"""Sliding-window inference that streams a slide from top to bottom, one row of windows at a time."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from math import ceil, prod
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.data.utils import compute_importance_map
from torch import Tensor
from tqdm import tqdm

from medseg_networks.errors import MedsegError
from medseg_networks.inference.confidence import ObjectSoftDice
from medseg_networks.inference.tiling import compute_window_offsets
from medseg_networks.inference.windows import Network, Prediction, WindowInferer
from medseg_networks.io.runs import to_label_map
from medseg_networks.io.slides.slide import BACKGROUND_VALUE, Slide
from medseg_networks.io.slides.tissue import CELL, iter_bands
from medseg_networks.io.slides.tracing import SlidePrediction, Tracer
from medseg_networks.io.slides.view import View
from medseg_networks.transforms.slides import iter_slides, to_absorption
from medseg_networks.utils.prefetch import prefetch_results
from medseg_networks.utils.workers import create_worker_pool, get_worker_count

SKIPPED_MARGIN = -10.0  # the logit margin of every label where no window was run
MAX_UPSAMPLING = 2  # A slide whose pixels exceed `spacing` by a larger factor is flagged.

WindowRow = tuple[list[int], np.ndarray]  # the windows' left edges, and their uint8 (windows, rows, columns, 3)


class _WindowReader:
    """Reads a view from top to bottom, and returns the windows of each row that contain tissue."""

    def __init__(self, view: View, roi_size: Sequence[int], lefts: Sequence[int]) -> None:
        self.view = view
        self.height, self.width = roi_size
        self.lefts = lefts
        self.cells: list[np.ndarray] = []
        self.tissue_pixels = 0
        self._bands = iter_bands(view, max(roi_size))
        self._top = 0
        self._pixels = np.empty((0, view.shape[1], 3), np.uint8)
        self._tissue = np.empty((0, ceil(view.shape[1] / CELL)), bool)

    def _advance_buffer(self, first: int, bottom: int) -> None:
        """Make the buffer begin at the row `first`, and reach at least to before `bottom`."""
        while self._top + len(self._pixels) < bottom:
            band = next(self._bands)
            self.cells.append(band.cells)
            tissue = band.tissue.repeat(CELL, 0)[: len(band.pixels)]
            self.tissue_pixels += int(tissue.sum(0).repeat(CELL)[: self.view.shape[1]].sum())
            self._pixels = np.concatenate([self._pixels, band.pixels])
            self._tissue = np.concatenate([self._tissue, tissue])
        self._pixels = self._pixels[first - self._top :]
        self._tissue = self._tissue[first - self._top :]
        self._top = first

    def read_row(self, top: int) -> WindowRow:
        """Return the windows at `top`, as absorption. `top` must increase from call to call."""
        first = max(top, 0)
        bottom = min(top + self.height, self.view.shape[0])
        self._advance_buffer(first, bottom)
        tissue = np.asarray(self._tissue[: bottom - first].any(0))
        lefts = [left for left in self.lefts if tissue[max(left, 0) // CELL : ceil((left + self.width) / CELL)].any()]
        windows = np.full((len(lefts), self.height, self.width, 3), BACKGROUND_VALUE, np.uint8)
        for window, left in zip(windows, lefts, strict=True):
            pixels = self._pixels[: bottom - first, max(left, 0) : left + self.width]
            window[first - top :, max(-left, 0) :][: pixels.shape[0], : pixels.shape[1]] = pixels
        return lefts, to_absorption(windows)


class SlideInferer(WindowInferer):
    """A `Slide` → its `SlidePrediction`; or uint8 MetaTensor (B, 3, rows, columns) → label maps (B, 1, rows, columns).

    Windows without tissue are skipped. Only a few rows of windows have logits at once, and the next is read meanwhile.

    Args:
        spacing: the µm per pixel of training.
        roi_size, overlap, precision, batch_size, verify, check_domain: see `WindowInferer`.
        classes: the number of the network's outputs, the background included.
        min_area: in µm². Smaller objects are dropped, unless they touch the image's border.
    """

    def __init__(
        self,
        spacing: float,
        roi_size: Sequence[int],
        classes: int,
        overlap: float = 0.25,
        min_area: float = 0.0,
        precision: str = "auto",
        batch_size: int | None = None,
        verify: bool = True,
        check_domain: bool = True,
    ) -> None:
        super().__init__(roi_size, overlap, precision, batch_size, verify, check_domain)
        self.spacing = spacing
        self.classes = classes
        self.min_area = min_area

    @property
    def settings(self) -> dict[str, Any]:
        return {"spacing": self.spacing, **super().settings}

    def __call__(self, inputs: Any, network: Network, *args: Any, device: Any = "cpu", **kwargs: Any) -> Any:
        if isinstance(inputs, Slide):
            return self.infer_case(inputs, network, torch.device(device)).mask
        if not isinstance(inputs, MetaTensor) or inputs.ndim != 4:
            raise MedsegError("inputs must be a batch of regions with their affine; run the preprocessing first")
        masks = [
            to_label_map(self.infer_case(slide, network, inputs.device).mask.mask, slide.shape)
            for slide in iter_slides(inputs)
        ]
        return MetaTensor(torch.from_numpy(np.stack(masks)[:, None]).to(inputs.device)).copy_meta_from(inputs)

    def infer_case(self, image: Slide, network: Network, device: torch.device) -> Prediction:
        assert image.mpp
        calibration = self.load_calibration(network)
        recorder = self.create_recorder(network, image.source)
        view = View(image, self.spacing)
        reader = _WindowReader(
            view, self.roi_size, compute_window_offsets(view.shape[1], self.roi_size[1], self.overlap)
        )
        tracer = Tracer(view, self.classes)
        soft_dice = ObjectSoftDice(view.step, self.classes - 1)
        with recorder.attach_hooks(), closing(self._iter_margins(reader, recorder, device)) as bands:
            for margins in bands:
                tracer.add_band(margins)
                soft_dice.add_margins(margins)
        features = recorder.get_features()
        quality = calibration.assess_scan(features, [], max_rank=None)
        if max(image.mpp) > MAX_UPSAMPLING * self.spacing:
            flag = f"too coarse: {max(image.mpp):.3g} µm per pixel, where the model has {self.spacing:.3g}"
            quality = replace(quality, flags=(*quality.flags, flag))
        self.enforce_quality(quality, image.source)
        contours = tracer.build_polygons(self.min_area)
        confidences = [
            [calibration.compute_confidence((label,), score) for score in scores]
            for label, scores in enumerate(soft_dice.compute_scores(contours), 1)
        ]
        tissue_mm2 = reader.tissue_pixels * prod(view.step) * prod(image.mpp) / 1e6
        objects = SlidePrediction(image, contours, tissue_mm2, np.concatenate(reader.cells), confidences)
        return Prediction(objects, quality, features)

    def _iter_margins(
        self, reader: _WindowReader, predict: Network, device: torch.device
    ) -> Generator[np.ndarray, None, None]:
        """Yield the logit margins of consecutive bands. Closing the generator restores torch's thread count."""
        row_count, column_count = reader.view.shape
        tops = compute_window_offsets(row_count, self.roi_size[0], self.overlap)
        weight = compute_importance_map(self.roi_size, "gaussian", device=device)
        batch_size = self.get_batch_size(device)
        carried = torch.zeros(self.classes + 1, 0, column_count, device=device)

        def sum_logits(row: WindowRow) -> Tensor:
            return self._sum_logits(row, predict, weight, batch_size, reader)

        worker_count = get_worker_count(device)
        with create_worker_pool(worker_count) as pool:
            rows = prefetch_results(pool, sum_logits, map(reader.read_row, tops), worker_count)
            progress = tqdm(tops, unit="row", leave=False, delay=2, disable=None)
            for top, next_top, sums in zip(progress, [*tops[1:], row_count], rows, strict=True):
                sums[:, : carried.shape[1]] += carried
                yield _compute_logit_margins(sums[:, max(-top, 0) : next_top - top])
                carried = sums[:, next_top - top :]

    def _sum_logits(
        self, row: WindowRow, predict: Network, weight: Tensor, batch_size: int, reader: _WindowReader
    ) -> Tensor:
        """Return a row's weighted logits and then its weights, summed over the windows, at the view's width."""
        lefts, windows = row
        height, width = self.roi_size
        column_count = reader.view.shape[1]
        padding = -reader.lefts[0]
        sums = weight.new_zeros(self.classes + 1, height, max(width, column_count))
        batch_count = ceil(len(lefts) / batch_size)
        for batch in (slice(start, None, batch_count) for start in range(batch_count)):
            logits = predict(torch.from_numpy(windows[batch]).to(weight.device).permute(0, 3, 1, 2) / 255)
            for left, window in zip(lefts[batch], logits, strict=True):
                region = sums[:, :, padding + left : padding + left + width]
                region[:-1].addcmul_(window, weight)
                region[-1] += weight
        return sums[:, :, padding : padding + column_count]


def _compute_logit_margins(sums: Tensor) -> np.ndarray:
    """From weighted sums of logits, compute each foreground label's logit less the highest other."""
    logits = sums[:-1]
    if len(logits) == 2:
        highest_other = logits[:1]
    else:
        others = (torch.cat([logits[:label], logits[label + 1 :]]) for label in range(1, len(logits)))
        highest_other = torch.stack([other.amax(0) for other in others])
    return ((logits[1:] - highest_other) / sums[-1]).nan_to_num_(SKIPPED_MARGIN).cpu().numpy()
