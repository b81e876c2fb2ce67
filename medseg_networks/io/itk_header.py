"""The text headers of NRRD and MetaImage files, for what ITK does not report: absent geometry, units and data files."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from medseg_networks.errors import MedsegError
from medseg_networks.io.units import get_micrometres

NRRD_SUFFIXES = (".nrrd", ".nhdr")
METAIMAGE_SUFFIXES = (".mha", ".mhd")
MAX_HEADER_BYTES = 2**24
MAX_DATA_FILES = 50_000
FILE_PATTERN = re.compile(r"(\S*%0?\d?d\S*)\s+(-?\d+)\s+(-?\d+)\s+(-?\d+)(\s+\d+)?")


@dataclass(frozen=True)
class TextHeader:
    """A parsed header.

    Attributes:
        fields: the values by key. Keys are in lower case and have no spaces.
        length: the header's size in bytes, which is the offset of attached data.
        data_files: the files of detached data.
    """

    path: Path
    fields: dict[str, str]
    length: int
    data_files: list[Path]

    @property
    def is_nrrd(self) -> bool:
        return self.path.suffix.lower() in NRRD_SUFFIXES

    @property
    def is_compressed(self) -> bool:
        return self.get_value("encoding") in ("gz", "gzip") or self.get_value("compresseddata") in ("true", "t", "1")

    @property
    def is_text(self) -> bool:
        return self.get_value("encoding") in ("ascii", "text", "txt") or self.get_value("binarydata") == "false"

    @property
    def has_spacing(self) -> bool:
        keys = ("spacedirections", "spacings", "axismaxs", "elementspacing", "elementsize")
        return any(re.search(r"\d", self.get_value(key)) for key in keys)

    @property
    def has_orientation(self) -> bool:
        """Whether the axes have anatomical directions. ITK writes no NRRD space for images that are not 3D."""
        if self.is_nrrd:
            is_anatomical = self.get_value("spacedimension") != "3" and not self.get_value("space").startswith("3d")
            return is_anatomical and "spacedirections" in self.fields
        has_matrix = any(key in self.fields for key in ("transformmatrix", "orientation", "rotation"))
        return has_matrix or self.get_value("anatomicalorientation") == "rai"  # RAI is MetaImage's name for identity.

    def get_value(self, key: str) -> str:
        """Return a field's value in lower case, or "" if it is absent."""
        return self.fields.get(key, "").lower()

    def get_unit_scales(self) -> np.ndarray:
        """Return the millimetres in the unit of each of the three spatial axes."""
        units = re.findall(r'"([^"]+)"', self.get_value("spaceunits") or self.get_value("units"))
        units = units or self.get_value("distanceunits").replace("?", "").split()
        lengths = [length for unit in units if (length := get_micrometres(unit))]
        if units and not lengths:
            raise MedsegError(f"{self.path}: its spatial unit is no known unit of length; save it with spacings in mm")
        return np.resize(lengths or [1000.0], 3) / 1000


def _list_data_files(path: Path, value: str, following_lines: list[str]) -> list[Path]:
    """Return the files that `value` names: one file, a printf pattern with a range, or LIST."""
    names = [value]
    if not value or value.upper() == "LOCAL":
        names = []
    elif re.fullmatch(r"LIST(\s+\d+D?)?", value):
        names = [line for line in following_lines if line]
    elif match := FILE_PATTERN.fullmatch(value):
        first, last, step = map(int, match.group(2, 3, 4))
        numbers = range(first, last + (1 if step > 0 else -1), step or 1)
        names = [match[1] % number for number in numbers[:MAX_DATA_FILES]]
    return [path.parent / name for name in names]


def read_text_header(path: Path) -> TextHeader:
    """Parse the header of a NRRD or MetaImage file."""
    is_nrrd = path.suffix.lower() in NRRD_SUFFIXES
    fields: dict[str, str] = {}
    with path.open("rb") as file:
        while line := file.readline(MAX_HEADER_BYTES - file.tell()):
            text = line.decode(errors="surrogateescape").strip()
            key, _, value = text.partition(": " if is_nrrd else "=")
            key = key.replace(" ", "").lower()
            fields.setdefault(key, value.strip())
            if (is_nrrd and not text) or key == "elementdatafile" or (key == "datafile" and value.startswith("LIST")):
                break
        length = file.tell()
        data_file = fields.get("datafile" if is_nrrd else "elementdatafile", "")
        listing = file.read(MAX_HEADER_BYTES).decode(errors="surrogateescape") if data_file.startswith("LIST") else ""
    if length >= MAX_HEADER_BYTES:
        raise MedsegError(f"{path}: its header is longer than the limit of {MAX_HEADER_BYTES:,} bytes; export it again")
    return TextHeader(path, fields, length, _list_data_files(path, data_file, [*map(str.strip, listing.splitlines())]))
