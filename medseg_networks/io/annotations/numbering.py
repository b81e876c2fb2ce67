"""Translating the values, colours and names in label files to a task's label indices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from medseg_networks.errors import MedsegError, check_choice
from medseg_networks.io.annotations.mask_images import COLOR_TEXT, WHITE_VALUES, format_value, parse_color
from medseg_networks.io.annotations.names import BACKGROUND_NAME, IGNORE_NAME, normalize_name
from medseg_networks.io.formats import get_stem
from medseg_networks.utils.constants import IGNORE_LABEL

ROUNDING_TOLERANCE = 0.05
MAX_LABEL_VALUE = 65535
BUNDLE_SCHEME = "bundle"
AUTO_SCHEME = "auto"

Schemes = Mapping[str, Mapping[str, Any]]
ValueTable = dict[float, int]


def _parse_values(scheme: Mapping[str, Any]) -> ValueTable:
    values = {str(key): index for key, index in scheme.get("values", {}).items()}
    return {0: 0} | {parse_color(key) if COLOR_TEXT.fullmatch(key) else int(key): values[key] for key in values}


@dataclass(frozen=True)
class Numbering:
    """The label indices 0 to `classes` − 1, and the other ways in which data sets encode them.

    Attributes:
        schemes: by name, a mapping with "files" (patterns of the file names that may use it), "values" (the label
            index for each stored value or "#rrggbb" colour) and "names" (the index for further structure names). The
            index `IGNORE_LABEL` marks voxels that are not labelled.
        choice: a scheme's name, "bundle" for the label indices themselves, or "auto" for whichever fits a file's name
            and values. A file that fits several, with different results, is rejected.
    """

    classes: int
    schemes: Schemes = field(default_factory=dict)
    choice: str = AUTO_SCHEME

    def __post_init__(self) -> None:
        check_choice("label_scheme", self.choice, (AUTO_SCHEME, BUNDLE_SCHEME, *self.schemes))

    @property
    def uses_colors(self) -> bool:
        """Whether mask images are decoded by colour, which applies if the chosen scheme lists colours."""
        return any(COLOR_TEXT.fullmatch(str(key)) for key in self.schemes.get(self.choice, {}).get("values", ()))

    def index_names(self, labels: Sequence[str]) -> dict[str, int]:
        """Return the label index for the `normalize_name` of each of the `labels` and of each name in a scheme."""
        indices = {BACKGROUND_NAME: 0, IGNORE_NAME: IGNORE_LABEL}
        indices |= {normalize_name(name): index for index, name in enumerate(labels)}
        for scheme in self.schemes.values():
            indices |= {normalize_name(name): index for name, index in scheme.get("names", {}).items()}
        return indices

    def translate_values(self, values: Sequence[float], source: str, is_image: bool = False) -> list[int]:
        """Return the label index for each of the distinct `values` of the file `source`.

        Args:
            values: the stored values or colour codes.
            source: the file's path, whose name selects the schemes.
            is_image: whether the file is a mask image, in which white is the only structure of a task that has one.
        """
        tables = self._select_tables(get_stem(Path(source)).lower())
        if is_image and self.classes == 2 and BUNDLE_SCHEME in tables and set(values) <= {0, *WHITE_VALUES}:
            return [int(value > 0) for value in values]
        fitting = {name: table for name, table in tables.items() if table.keys() >= set(values)}
        if not fitting:
            raise MedsegError(f"{source}: {self._describe_mismatch(values, tables)}")
        indices, *alternatives = ([table[value] for value in values] for table in fitting.values())
        if any(alternative != indices for alternative in alternatives):
            raise MedsegError(
                f"{source}: its values fit more than one numbering; set label_scheme to {' or '.join(fitting)}"
            )
        return indices

    def translate_labels(self, stored: np.ndarray, source: str, is_image: bool = False) -> np.ndarray:
        """Return the uint8 label indices for an array of `stored` values. See `translate_values`."""
        flat = stored.ravel("K")
        present = np.union1d(flat[flat != 0], [0])
        values = round_label_values(present)
        indices = self.translate_values(values, source, is_image)
        if values != present.tolist() or not 0 <= values[0] <= values[-1] <= MAX_LABEL_VALUE:
            return np.array(indices, np.uint8)[np.searchsorted(present, stored)]
        if indices == values:
            return stored.astype(np.uint8)
        lookup = np.zeros(MAX_LABEL_VALUE + 1, np.uint8)
        lookup[np.array(values, int)] = indices
        return lookup[stored if stored.dtype == np.uint8 else stored.astype(np.uint16)]

    def _select_tables(self, file_name: str) -> dict[str, ValueTable]:
        tables: dict[str, ValueTable] = {BUNDLE_SCHEME: {index: index for index in range(self.classes)}}
        for name, scheme in self.schemes.items():
            if self.choice == name or any(fnmatchcase(file_name, glob.lower()) for glob in scheme.get("files", ())):
                tables[name] = _parse_values(scheme)
        return tables if self.choice == AUTO_SCHEME else {self.choice: tables[self.choice]}

    def _describe_mismatch(self, values: Sequence[float], tables: Mapping[str, ValueTable]) -> str:
        table = next(iter(tables.values()))
        unknown = ", ".join([format_value(value) for value in values if value not in table][:5])
        allowed = f"0 to {self.classes - 1}" if BUNDLE_SCHEME in tables else ", ".join(map(format_value, table))
        message = f"has the label value {unknown}; use only {allowed}"
        if self.schemes.keys() - {self.choice}:
            message += f", or set label_scheme to {' or '.join(self.schemes)} if it is numbered so"
        return message


def round_label_values(values: np.ndarray) -> list[float]:
    """Round the `values` that are close to an integer, as scaled storage leaves them, and keep the others."""
    rounded = np.round(values)
    return np.where(np.abs(values - rounded) <= ROUNDING_TOLERANCE, rounded, values).tolist()
