"""The scorer for volumes and 2D images."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any

from medseg_networks.datasets.case import Case
from medseg_networks.datasets.scans import get_source
from medseg_networks.errors import MedsegError, check_choice
from medseg_networks.evaluation.label_maps import read_named_maps, read_unnamed_maps
from medseg_networks.evaluation.pairs import Pair, Preview, ScoredCase
from medseg_networks.evaluation.previews import render_volume_preview
from medseg_networks.evaluation.protocols import METRICS, PROTOCOLS
from medseg_networks.evaluation.structure_maps import PairReaders, StructureMap
from medseg_networks.evaluation.volume_scores import LabelMaps, Score, VolumeComparison
from medseg_networks.io.annotations.names import are_placeholders
from medseg_networks.io.annotations.numbering import AUTO_SCHEME, Schemes
from medseg_networks.io.annotations.reader import UNLABELLED
from medseg_networks.io.annotations.slices import ALL_SLICES
from medseg_networks.io.formats import get_natural_sort_key
from medseg_networks.io.masks import MASK_SUFFIX, get_mask_path


def _has_common_value(results: Sequence[ScoredCase]) -> bool:
    """Return whether any structure is in some label and in some prediction."""
    scores = [item for result in results for item in result.scores.items()]
    labelled = {name for name, score in scores if score.label_voxels}
    return any(name in labelled for name, score in scores if score.predicted_voxels)


class Scoring:
    """The structures that are scored, and the rules. The methods are a `Scorer`'s.

    Args:
        labels: the name of each label value, from the background's 0 on. Without them, every value is a structure.
        regions: structures made of several labels, which are then scored instead of the labels.
        label_schemes: other numberings that label files may have; see `Numbering`.
        label_scheme: which of those the label files have, or "auto".
        protocol: "standard", "brats" or "transunet".
        tolerance: for surface Dice, in mm, or in pixels for files that have no spacing.
        mask_values: the value that predictions have for each label, if it is not the label's index.
        missing_structures, labelled_slices: what partial labels cover; see `LabelReader`.
        structures: the labels or regions to score; by default all.
        label_map: the structures of the labels' values or names, which takes precedence over `label_schemes`.
        prediction_map: the same for the predictions.
    """

    metrics = METRICS
    counts = ()

    def __init__(
        self,
        labels: Sequence[str] | None = None,
        regions: Mapping[str, Sequence[int]] | None = None,
        label_schemes: Schemes | None = None,
        label_scheme: str = AUTO_SCHEME,
        protocol: str = "standard",
        tolerance: float = 2.0,
        mask_values: Sequence[int] | None = None,
        missing_structures: str = UNLABELLED,
        labelled_slices: str = ALL_SLICES,
        structures: Sequence[str] = (),
        label_map: StructureMap | None = None,
        prediction_map: StructureMap | None = None,
    ) -> None:
        check_choice("protocol", protocol, tuple(PROTOCOLS))
        if not isinstance(tolerance, int | float) or not 0 <= tolerance < inf:
            raise MedsegError(f"tolerance must be a distance of 0 or more, got {tolerance!r}")
        self.labels = labels
        self.regions = regions
        self.structures = structures
        self.protocol_name = protocol
        self.protocol = PROTOCOLS[protocol]
        self.tolerance = tolerance
        self._readers = PairReaders(
            labels or (),
            label_schemes,
            label_scheme,
            label_map,
            prediction_map,
            mask_values,
            missing_structures=missing_structures,
            labelled_slices=labelled_slices,
        )

    def describe_rules(self, results: Sequence[ScoredCase] = ()) -> dict[str, Any]:
        unit = {"distance_unit": results[0].unit} if results else {}
        return {"protocol": self.protocol_name, "rules": self.protocol.rules, **unit, "tolerance": self.tolerance}

    def get_prediction_path(self, case: Case, directory: Path) -> Path:
        path = get_mask_path(directory, case.name, get_source(case))
        return path if path.exists() else directory / f"{case.name}{MASK_SUFFIX}.png"  # for a DICOM ultrasound image

    def score_pair(self, pair: Pair) -> ScoredCase:
        maps = self._read_label_maps(pair)
        comparison = VolumeComparison(maps, self.protocol, self.tolerance)
        return ScoredCase(pair, comparison.score_structures(self._select_structures(maps.labels)), comparison.unit)

    def add_absent_structures(self, results: Sequence[ScoredCase]) -> list[ScoredCase]:
        occurring = sorted({name for result in results for name in result.scores}, key=get_natural_sort_key)
        names = list(self._select_structures(self.labels)) if self.labels else occurring
        if not names:
            raise MedsegError("every label and every prediction is empty, so there is nothing to score")
        statuses = {score.status for result in results for score in result.scores.values()}
        is_unnamed = are_placeholders(names)
        if is_unnamed and {"missed", "invented"} <= statuses and not _has_common_value(results):
            raise MedsegError(
                "no structure is in both a label and its prediction, so their values differ in meaning; give "
                "--label-map and --prediction-map, or --bundle"
            )
        absent = Score("absent", *self.protocol.scores["absent"])
        return [replace(each, scores={name: each.scores.get(name, absent) for name in names}) for each in results]

    def render_preview(self, pair: Pair) -> Preview:
        maps = self._read_label_maps(pair)
        values = [value for values in self._select_structures(maps.labels).values() for value in values]
        return render_volume_preview(pair.case, maps, set(values) - set(maps.unlabelled))

    def _select_structures(self, labels: Sequence[str]) -> dict[str, Sequence[int]]:
        structures = self.regions or {name: (value,) for value, name in enumerate(labels) if value}
        return {name: values for name, values in structures.items() if name in (self.structures or structures)}

    def _read_label_maps(self, pair: Pair) -> LabelMaps:
        if self.labels:
            return read_named_maps(pair, self._readers)
        return read_unnamed_maps(pair)
