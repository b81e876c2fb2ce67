"""The result of searching a run's inputs for cases."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from medseg_networks.datasets.case import Case, FailedInput, SkippedInput


@dataclass(frozen=True)
class Discovery(Sequence[Case]):
    """The cases that were found, and the inputs that did not become one.

    It is also a sequence of its cases, so that a config can pass it to any MONAI `Dataset`.

    Attributes:
        cases: the scans or slides to segment.
        skipped: the inputs that are no scans for this bundle.
        failed: the inputs that should have been scans but cannot be used.
    """

    cases: list[Case] = field(default_factory=list)
    skipped: list[SkippedInput] = field(default_factory=list)
    failed: list[FailedInput] = field(default_factory=list)

    def __getitem__(self, index: Any) -> Any:
        return self.cases[index]

    def __len__(self) -> int:
        return len(self.cases)
