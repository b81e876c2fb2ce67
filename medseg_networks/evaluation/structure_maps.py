"""A user's mapping from the values or names in masks to structures, and the readers that apply it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from medseg_networks.errors import MedsegError, format_error
from medseg_networks.io.annotations.mask_images import COLOR_TEXT, WHITE_VALUES, parse_color
from medseg_networks.io.annotations.names import BACKGROUND_NAME, are_placeholders, deduplicate_names, normalize_name
from medseg_networks.io.annotations.numbering import AUTO_SCHEME, BUNDLE_SCHEME, Numbering, Schemes
from medseg_networks.io.annotations.reader import LabelReader
from medseg_networks.io.annotations.source import LabelSource
from medseg_networks.io.masks import is_generated_mask

MAP_SCHEME = "map"
MASK_SCHEME = "masks"


@dataclass(frozen=True)
class StructureMap:
    """Which structure a stored value or a name denotes. Several may denote one.

    Attributes:
        values: the structure for each value or "#rrggbb" colour. If there are any, other values are background.
        names: the structure for each name. Other names denote themselves.
    """

    values: Mapping[str, str] = field(default_factory=dict)
    names: Mapping[str, str] = field(default_factory=dict)

    def list_structures(self, source: LabelSource) -> list[str]:
        """Return the structures that `source` names under this map, or nothing if it has only unnamed values."""
        if self.values and is_label_map(source):
            return deduplicate_names(self.values.values())
        renamed = {normalize_name(name): structure for name, structure in self.names.items()}
        names = [renamed.get(normalize_name(name), name) for name in source.list_names()]
        return [] if are_placeholders(names) and is_label_map(source) else deduplicate_names(names)


def is_label_map(source: LabelSource) -> bool:
    """Return whether `source` can be read as one array of values, whether or not it names them."""
    files = source.segment_files
    return not (source.is_drawing or source.file_structures) and all(file.is_label_map for file in files)


def _read_map_file(path: Path) -> list[tuple[str, str]]:
    """Return the entries of a JSON object, or of its "labels". nnU-Net lists values by name, not names by value."""
    content = json.loads(path.read_bytes())
    entries = content["labels"] if isinstance(content.get("labels"), dict) else content
    if not all(isinstance(item, str | int) for item in entries.values()):
        raise ValueError("an entry is neither a name nor an integer")
    return [(str(item), key) if str(item).isdecimal() else (key, item) for key, item in entries.items()]


def parse_structure_map(option: str, text: str) -> StructureMap:
    """Parse `text`, which is `KEY=STRUCTURE,…` or the path of a JSON file, given for the command-line `option`."""
    if text.lower().endswith(".json"):
        try:
            entries = _read_map_file(Path(text))
        except (OSError, ValueError, AttributeError) as error:
            raise MedsegError(
                f'{text}: is no map for {option} ({format_error(error)}); give an object such as {{"5": "liver"}}'
            ) from error
    else:
        parts = [entry.partition("=") for entry in text.split(",") if entry.strip()]
        entries = [(key.strip(), structure.strip()) for key, _, structure in parts]
    if not all(key and structure for key, structure in entries) or len(dict(entries)) < len(entries):
        raise MedsegError(f"{option} must be distinct entries such as 5=liver,hepar=liver or a JSON file, got {text!r}")
    values = {key: structure for key, structure in entries if key.isdecimal() or COLOR_TEXT.fullmatch(key)}
    return StructureMap(values, {key: structure for key, structure in entries if key not in values})


class _MappedNumbering(Numbering):
    """Reads the values that its scheme does not list as background."""

    def translate_values(self, values: Sequence[float], source: str, is_image: bool = False) -> list[int]:
        table = self.schemes[self.choice]["values"]
        indices = {int(key) if key.isdecimal() else parse_color(key): index for key, index in table.items()}
        if fractions := [value for value in values if value % 1]:
            raise MedsegError(f"{source}: has the label value {fractions[0]:g}; use only integers")
        return [indices.get(int(value), 0) for value in values]


@dataclass(frozen=True)
class _PredictionNumbering(Numbering):
    """Reads values that are valid label indices as those, and others as the labels are read."""

    def translate_values(self, values: Sequence[float], source: str, is_image: bool = False) -> list[int]:
        is_binary_image = is_image and self.classes == 2 and set(values) <= {0, *WHITE_VALUES}
        is_indices = max(values) < self.classes or is_binary_image
        choice = BUNDLE_SCHEME if is_indices else AUTO_SCHEME if self.choice == BUNDLE_SCHEME else self.choice
        return Numbering(self.classes, self.schemes, choice).translate_values(values, source, is_image)


class MappedReader(LabelReader):
    """A `LabelReader` that applies a `StructureMap`.

    Args:
        labels, schemes, scheme, options: as for `LabelReader`.
        structure_map: takes precedence over `schemes` and over the names in a file.
    """

    def __init__(
        self,
        labels: Sequence[str],
        schemes: Schemes | None = None,
        scheme: str = AUTO_SCHEME,
        structure_map: StructureMap | None = None,
        **options: Any,
    ) -> None:
        super().__init__(labels, schemes, scheme, **options)
        self.structure_map = structure_map or StructureMap()
        values = self._index_structures(self.structure_map.values)
        names = self._index_structures(self.structure_map.names)
        self.indices |= {normalize_name(name): index for name, index in names.items()}
        if values:
            self.numbering = _MappedNumbering(len(labels), {MAP_SCHEME: {"values": values}}, MAP_SCHEME)

    def is_read_by_name(self, source: LabelSource) -> bool:
        return not (self.structure_map.values and is_label_map(source)) and super().is_read_by_name(source)

    def _index_structures(self, structures: Mapping[str, str]) -> dict[str, int]:
        return {key: self.indices.get(normalize_name(structure), 0) for key, structure in structures.items()}


class PairReaders:
    """The readers of labels and predictions. A structure that a prediction does not mention is absent from it.

    Args:
        labels, schemes, scheme: as for `LabelReader`. A prediction is numbered by the label indices if it can be.
        label_map, prediction_map: the user's maps.
        mask_values: the value of each label in predictions, if that is known and is not its index.
        drop_unknown: as for `LabelReader`.
        coverage: further arguments of the labels' reader.
    """

    def __init__(
        self,
        labels: Sequence[str],
        schemes: Schemes | None = None,
        scheme: str = AUTO_SCHEME,
        label_map: StructureMap | None = None,
        prediction_map: StructureMap | None = None,
        mask_values: Sequence[int] | None = None,
        drop_unknown: bool = True,
        **coverage: str,
    ) -> None:
        self.label = MappedReader(labels, schemes, scheme, label_map, drop_unknown=drop_unknown, **coverage)
        self._prediction = MappedReader(
            labels, schemes, scheme, prediction_map, drop_unknown=drop_unknown, missing_structures=BACKGROUND_NAME
        )
        if self._prediction.structure_map.values:
            return
        if mask_values:
            table = {value: index for index, value in enumerate(mask_values)}
            self._prediction.numbering = Numbering(len(labels), {MASK_SCHEME: {"values": table}}, MASK_SCHEME)
        else:
            self._prediction.numbering = _PredictionNumbering(len(labels), schemes or {}, scheme)

    def select_prediction_reader(self, path: Path) -> LabelReader:
        """Return the reader for the prediction `path`. This package's masks store indices, whatever their palette."""
        numbering = self._prediction.numbering
        if isinstance(numbering, _PredictionNumbering) and numbering.uses_colors and is_generated_mask(path):
            return LabelReader(self.label.labels)
        return self._prediction
