"""What a data set declares about its labels, and the labels that a task gets from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from medseg_networks.io.annotations.names import BACKGROUND_NAME
from medseg_networks.io.annotations.numbering import BUNDLE_SCHEME
from medseg_networks.io.annotations.reader import LabelReader

DATA_SCHEME = "data"


@dataclass(frozen=True)
class LabelDeclaration:
    """The labels in a `dataset.json`.

    Attributes:
        names: the name of each stored value. Several values may have one name.
        regions: the stored values of each region, if the structures are overlapping regions.
    """

    names: Mapping[int, str] = field(default_factory=dict)
    regions: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass
class LabelDefinition:
    """The labels of a data set, and the one mapping by which all of its files are read.

    Attributes:
        labels: the name of each label index, from the background on.
        stored_values: how the files store each label from 1 on, such as "205" or "#ff0000"; nothing if by name.
        value_table: the label index for each stored value or colour, or nothing if the values are the indices.
        name_table: the label index for structure names that are not among the `labels`.
        mask_values: the value of each label in predicted masks, or nothing if that is its index.
        regions: the label indices of each region.
        errors: why the data set has no usable labels.
        warnings: what was assumed.
    """

    labels: list[str] = field(default_factory=lambda: [BACKGROUND_NAME])
    stored_values: list[str] = field(default_factory=list)
    value_table: dict[str, int] = field(default_factory=dict)
    name_table: dict[str, int] = field(default_factory=dict)
    mask_values: tuple[int, ...] = ()
    regions: dict[str, tuple[int, ...]] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def schemes(self) -> dict[str, dict[str, Any]]:
        """The option `label_schemes`."""
        tables = {key: table for key, table in (("values", self.value_table), ("names", self.name_table)) if table}
        return {DATA_SCHEME: tables} if tables else {}

    @property
    def scheme(self) -> str:
        """The option `label_scheme`."""
        return DATA_SCHEME if self.value_table else BUNDLE_SCHEME

    def create_reader(self, **options: Any) -> LabelReader:
        """Return a reader for the data set. `options` are further arguments of `LabelReader`."""
        return LabelReader(self.labels, self.schemes, self.scheme, **options)
