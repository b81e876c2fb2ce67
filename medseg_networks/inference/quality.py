"""Quality control: whether a scan is of the kind that the weights were trained on, and how accurate its mask is."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from io import BytesIO

import numpy as np

from medseg_networks.errors import DomainError
from medseg_networks.inference.confidence import Structure
from medseg_networks.inference.domain import DomainStatistics, Gaussian
from medseg_networks.inference.features import Features

FORMAT_VERSION = 1
REJECTION_RATIO = 1.65  # the limit, as a multiple of the distance that few held-out cases exceed
REVIEW_FRACTION = 0.8  # of the limit, from which a scan is flagged
SMALL_SAMPLE_MARGIN = 0.4  # The limit grows by this fraction over the case count, as few cases understate the variety.

Confidences = dict[Structure, float | None]


@dataclass(frozen=True)
class Quality:
    """What quality control found for one scan.

    Attributes:
        confidences: for each frame, the estimated Dice of each structure, or None for one that was not found.
        flags: reasons to review the result.
        domain_distance: the distance from the training data, where 1 is the limit; None if it was not measured.
    """

    confidences: list[Confidences] = field(default_factory=list)
    flags: tuple[str, ...] = ()
    domain_distance: float | None = None

    def name_confidences(
        self, labels: Sequence[str], regions: Mapping[str, Sequence[int]] | None = None
    ) -> list[dict[str, float | None]]:
        """Return `confidences` by the names of the labels and regions.

        Args:
            labels: the name of each label value.
            regions: the label values of each region.

        Returns:
            One mapping for each frame.
        """
        structures: dict[str, Structure] = {name: (value,) for value, name in enumerate(labels) if value}
        structures |= {name: tuple(sorted(values)) for name, values in (regions or {}).items()}
        return [{name: frame.get(structure) for name, structure in structures.items()} for frame in self.confidences]


@dataclass(frozen=True)
class Calibration:
    """What training records for quality control. The default is that of weights without a record.

    Attributes:
        domain: the statistics of the training data.
        exponents: a structure's confidence is its soft Dice to this power.
    """

    domain: DomainStatistics | None = None
    exponents: Mapping[Structure, float] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        """Serialise as one line of JSON, followed by the three arrays of the Gaussian in NumPy's format."""
        header: dict[str, object] = {"format": FORMAT_VERSION, "exponents": list(self.exponents.items())}
        arrays = BytesIO()
        if self.domain:
            header["domain"] = {name: value for name, value in vars(self.domain).items() if name != "gaussian"}
            gaussian = self.domain.gaussian
            for array in (gaussian.mean, gaussian.scale, gaussian.whitening.astype(np.float16)):
                np.save(arrays, array)
        return json.dumps(header).encode() + b"\n" + arrays.getvalue()

    @staticmethod
    def from_bytes(content: bytes) -> "Calibration":
        """Parse the result of `to_bytes`, which may be padded. Empty content gives the default."""
        if not content:
            return Calibration()
        stream = BytesIO(content)
        header = json.loads(stream.readline())
        exponents = {tuple(structure): exponent for structure, exponent in header["exponents"]}
        if "domain" not in header:
            return Calibration(None, exponents)
        gaussian = Gaussian(*(np.load(stream).astype(np.float32) for _ in range(3)))
        return Calibration(DomainStatistics(gaussian, **header["domain"]), exponents)

    def compute_confidence(self, structure: Structure, soft_dice: float) -> float:
        """Return the estimated Dice."""
        return round(soft_dice ** self.exponents.get(structure, 1.0), 3)

    def assess_scan(
        self, features: Features | None, soft_dices: Sequence[Confidences], max_rank: int | None
    ) -> Quality:
        """Measure a scan's distance from the training data, and calibrate its confidences.

        Args:
            features: what the network computed for the scan.
            soft_dices: for each frame, the soft Dice of each structure.
            max_rank: see `summarize_distances`.

        Returns:
            The findings.
        """
        confidences: list[Confidences] = [
            {key: None if score is None else self.compute_confidence(key, score) for key, score in frame.items()}
            for frame in soft_dices
        ]
        if self.domain is None or features is None:
            return Quality(confidences)
        limit = REJECTION_RATIO * (1 + SMALL_SAMPLE_MARGIN / self.domain.case_count)
        distance = round(self.domain.compute_relative_distance(features, max_rank) / limit, 3)
        flags = [f"unlike the training data (domain distance {distance:.2f})"] if distance > REVIEW_FRACTION else []
        return Quality(confidences, tuple(flags), distance)


def check_domain_distance(quality: Quality, source: object) -> None:
    """Reject a scan whose distance from the training data exceeds the limit."""
    if quality.domain_distance is not None and quality.domain_distance > 1:
        raise DomainError(
            f"{source}: is unlike the data that these weights were trained on (domain distance "
            f"{quality.domain_distance:.2f}, limit 1), so it probably shows other anatomy; use a bundle for that "
            "anatomy, or set check_domain to false"
        )
