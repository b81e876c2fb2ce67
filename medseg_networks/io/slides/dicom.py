"""Finding DICOM whole-slide images, which have a file for each pyramid level."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from medseg_networks.io.dicom.discovery import read_headers
from medseg_networks.io.dicom.files import Opener
from medseg_networks.io.dicom.frames import group_by_key
from medseg_networks.io.dicom.naming import BY_SERIES, SeriesName, make_series_name

WHOLE_SLIDE_CLASS = "1.2.840.10008.5.1.4.1.1.77.1.6"


def find_dicom_slides(
    paths: Iterable[Path], roots: Sequence[Path] = (), name_by: str = BY_SERIES
) -> tuple[dict[Path, SeriesName], list[Path]]:
    """Find the DICOM slides among files of any kind.

    Args:
        paths: the files to examine. Zips are ignored, because OpenSlide reads only files.
        roots, name_by: as for `discover_series`.

    Returns:
        The name of each slide by its largest file, from which OpenSlide finds the others; and the DICOM files that
        cannot be read.
    """
    slides = {}
    with Opener() as opener:
        frames, errors = read_headers((path for path in paths if path.suffix.lower() != ".zip"), opener)
        levels = (frame for frame in frames if frame.sop_class == WHOLE_SLIDE_CLASS)
        for members in group_by_key(levels, lambda frame: (frame.directory, frame.series)):
            largest = max((frame.file.path for frame in members), key=lambda path: path.stat().st_size)
            slides[largest] = make_series_name(members, 0, name_by, roots, opener)
    return slides, [file.path for file in errors]
