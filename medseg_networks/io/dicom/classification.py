"""Recognising, by their headers, the images that are no scans to segment."""

import re
from collections.abc import Collection

from pydicom import Dataset
from pydicom.uid import UID

SCAN_MODALITIES = ("CT", "MR", "US")
# Only these values of free-text attributes are quoted in names and messages.
KNOWN_MODALITIES = {*SCAN_MODALITIES, "CR", "DOC", "DX", "ECG", "KO", "MG", "NM", "OT", "PR", "PT", "REG", "RF"}
KNOWN_MODALITIES |= {"RTDOSE", "RTIMAGE", "RTPLAN", "RTSTRUCT", "SEG", "SM", "SR", "XA"}
KNOWN_UNITS = {"MGML", "MG/ML", "MG/CM3", "100UG/CM3", "ED", "EDW", "HU_MOD", "OD", "PCT", "Z_EFF"}
# Scanners also write US, which means unspecified, for Hounsfield units. `CheckVolumed` tests the values themselves.
HOUNSFIELD_UNITS = re.compile(r"|US|UNSPECIFIED|H\.?U\.?|HOUN.*|CT.?(NUMBERS?|VALUES?)")


def _compile_words(words: str) -> re.Pattern[str]:
    """Return a pattern for any of the space-separated `words`, in which an underscore stands for any separator."""
    alternatives = "|".join(words.split()).replace("_", "[^A-Z]*")
    return re.compile(f"(?<![A-Z])({alternatives})(?![A-Z])")


# The standard's and the vendors' terms in ImageType.
SCOUT = _compile_words("LOCALI[SZ]ER SCOUT TOPOGRAM SOM._TOP SURVIEW SCANOGRAM")
PROJECTION = _compile_words("MIP MIN_IP MAX_IP MNIP MAXIMUM MINIMUM PJN PROJECTION COLLAPSE VRT VOLREN SSD CPR CURVED")
MOSAIC = _compile_words("MOSAIC")
SCREENSHOT = _compile_words("SCREEN_SAVE SCREEN_SHOT REPORT")
PARAMETER_MAP = _compile_words(
    "MAT_SPECIFIC MAT_FRACTIONAL EFF_ATOMIC_NUM ELECTRON_DENSITY Z_EFF EFF_Z MD IODINE R?CB[FV] MTT TTP TMAX "
    "SUB SUBTRACTION"
)
PHASE_TYPES = {"P", "SW_P", "PHASE", "PHASE MAP", "REAL", "IMAGINARY"}
# Some vendors state the kind of a derived series only in its description.
DESCRIBED_PROJECTION = _compile_words("MIP MIN_IP")
DESCRIBED_MAP = _compile_words(
    "IODINE_(DENSITY|MAP|NO_WATER|WATER|OVERLAY) Z_EFF(ECTIVE)? EFFECTIVE_Z ELECTRON_DENSITY"
)


def get_modality(header: Dataset) -> str:
    """Return the header's modality if it is a known code, and else "OT", the code for other modalities."""
    modality = str(header.get("Modality") or "").upper()
    return modality if modality in KNOWN_MODALITIES else "OT"


def get_skip_reason(header: Dataset, image_type: Collection[str], unit: str, has_geometry: bool) -> str:
    """Return why an image cannot be part of a scan, or "" if it can.

    Args:
        header: the file's header.
        image_type: the values of ImageType, or of the frame's FrameType and ComplexImageComponent, in upper case.
        unit: the RescaleType or ModalityLUTType, in upper case.
        has_geometry: whether the image has a position, an orientation and a pixel spacing.
    """
    if "Rows" not in header:
        return "it holds no image"
    modality = get_modality(header)
    terms = "\\".join(image_type)
    if "Secondary Capture" in UID(header.get("SOPClassUID") or "").name and not has_geometry:
        is_document = SCREENSHOT.search(terms) or header.get("ConversionType") in ("SD", "DRW", "SYN")
        if modality != "US" or is_document:
            return "it is a screenshot, such as a dose report"
    if modality not in SCAN_MODALITIES:
        return "it is not a CT, MR or ultrasound scan"
    if modality == "US":
        return ""
    description = str(header.get("SeriesDescription") or "").upper() if "DERIVED" in image_type else ""
    stated_unit = unit if unit in KNOWN_UNITS else "another unit"
    reasons = {
        "it is a scout": SCOUT.search(terms),
        "it is a mosaic": MOSAIC.search(terms),
        "it is a projection, such as a MIP": PROJECTION.search(terms) or DESCRIBED_PROJECTION.search(description),
        "it shows phase, not magnitude": not PHASE_TYPES.isdisjoint(image_type),
        "it is in colour": not str(header.get("PhotometricInterpretation")).startswith("MONOCHROME"),
        "its position or its pixel size is not given": not has_geometry,
    }
    if modality == "CT":
        reasons[f"its values are in {stated_unit}, not in Hounsfield units"] = not HOUNSFIELD_UNITS.fullmatch(unit)
        is_map = PARAMETER_MAP.search(terms) or DESCRIBED_MAP.search(description)
        reasons["it is a derived map, such as iodine density, and not in Hounsfield units"] = is_map
    return next((reason for reason, applies in reasons.items() if applies), "")
