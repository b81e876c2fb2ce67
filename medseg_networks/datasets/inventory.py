"""The result of searching a user's data set for labelled cases."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from medseg_networks.datasets.case import Case
from medseg_networks.datasets.manifests import Manifest
from medseg_networks.io.dicom.privacy import PrivatePaths
from medseg_networks.io.formats import list_data_files, to_paths

PAIRING_HINT = "name a label as its scan, in a directory such as labels/ or ending in _mask, or list both in a CSV file"


@dataclass
class DiscoveredDataset:
    """A data set's labelled cases, and an account of its other files.

    Attributes:
        cases: they have no names yet, and a patient and a subset only where the data states them.
        errors: what would break training.
        warnings: what is left out, or is doubtful.
        unused: by reason, the files that are neither part of a case nor the subject of a message.
        manifest: the list, or the directory's `dataset.json`.
        private_paths: the paths that messages must not show.
        accounted: the files that are no part of a case, but were read or are the subject of a message.
    """

    cases: list[Case] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    unused: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    manifest: Manifest = field(default_factory=Manifest)
    private_paths: PrivatePaths = field(default_factory=PrivatePaths)
    accounted: set[Path] = field(default_factory=set)

    def warn_about_file(self, path: Path, problem: str) -> None:
        """Add the warning that the file at `path` is left out."""
        self.warnings.append(f"{path}: {problem}")
        self.accounted.add(path)

    def mark_unused(self, reason: str, files: Iterable[Path]) -> None:
        """Record that `files` are not used, which is no problem."""
        for file in files:
            self.unused[reason].append(file)
            self.accounted.add(file)

    def mark_remaining_unused(self, files: Iterable[Path]) -> None:
        """Record those of `files` that nothing accounts for, by their suffixes."""
        known = self.accounted.union(*(to_paths(case[key]) for case in self.cases for key in ("image", "label")))
        known.update(*map(list_data_files, known))
        for file in files:
            if file not in known:
                suffix = "" if self.private_paths.is_private(file) else file.suffix.lower()
                self.mark_unused(f"neither scans nor labels{f' ({suffix})' if suffix else ''}", [file])
