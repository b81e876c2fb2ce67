"""The suffixes of slides and their contour files."""

from pathlib import Path

PHOTO_SUFFIXES = (".png", ".jpg", ".jpeg")
TIFF_SUFFIXES = (".ome.tif", ".ome.tiff", ".ome.btf", ".tif", ".tiff", ".btf", ".qptiff", ".svs")
SCANNER_SUFFIXES = (".ndpi", ".mrxs", ".scn", ".bif", ".czi", ".vms", ".vmu", ".svslide", ".avs")
SLIDE_SUFFIXES = (*TIFF_SUFFIXES, *SCANNER_SUFFIXES, *PHOTO_SUFFIXES)
MASK_SUFFIXES = (".tif", ".tiff", *PHOTO_SUFFIXES)
DICOM_SUFFIX = ".dcm"
CONTOUR_SUFFIXES = (".geojson", ".json")


def has_suffix(path: Path, suffixes: str | tuple[str, ...]) -> bool:
    return path.name.lower().endswith(suffixes)


def get_slide_name(path: Path) -> str:
    """Return the file's name without its format's suffix. Other dots stay."""
    suffix = next(
        (suffix for suffix in (*SLIDE_SUFFIXES, DICOM_SUFFIX, *CONTOUR_SUFFIXES) if has_suffix(path, suffix)), ""
    )
    return path.name[: len(path.name) - len(suffix)]
