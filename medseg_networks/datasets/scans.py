"""Finding the scans of a run on disk."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from medseg_networks.datasets.case import Case, FailedInput, SkippedInput
from medseg_networks.datasets.discovery import Discovery
from medseg_networks.datasets.layouts import Layout, LayoutName, get_layout
from medseg_networks.errors import MedsegError, check_choice
from medseg_networks.io.dicom.discovery import DicomInventory, ExcludedInput, discover_series
from medseg_networks.io.dicom.naming import BY_DIRECTORY, BY_SERIES, NAMING_SCHEMES
from medseg_networks.io.dicom.privacy import PrivatePaths, compute_digest, make_pseudonym
from medseg_networks.io.dicom.selection import SeriesSelection
from medseg_networks.io.dicom.series import Series
from medseg_networks.io.exports import find_private_paths
from medseg_networks.io.formats import (
    RASTER,
    TIFF_STACK,
    Files,
    format_suffixes,
    get_format,
    get_natural_sort_key,
    get_stem,
    iter_files,
    to_paths,
)
from medseg_networks.io.masks import DICOM_SUFFIXES, MASK_SUFFIX, NATIVE, Source, check_format, is_generated_mask
from medseg_networks.utils.files import expand_user_path

logger = logging.getLogger(__name__)

ANY_MODALITY = "any"
RESULT_PATTERNS = (f"*{MASK_SUFFIX}", "*.seg")  # The second is how 3D Slicer names a mask.
UNSUPPORTED_SUFFIXES = (".zip", ".7z", ".tgz", ".hdr", ".mgz", ".mnc", ".par")
CARDIAC_PHASE_SUFFIX = re.compile(r"(_(frame\d{1,3}|ED|ES))?$", re.IGNORECASE)


def to_entry(files: Sequence[Path]) -> str | list[str]:
    """Return files as a case holds them: one path, or a list of several."""
    return str(files[0]) if len(files) == 1 else [str(file) for file in files]


def get_source(case: Mapping[str, Any]) -> Source:
    """Return the series or the first file of a case's scan."""
    return case["image"] if isinstance(case["image"], Series) else to_paths(case["image"])[0]


def group_scan_files(files: Iterable[Path], layout: Layout) -> list[list[Path]]:
    """Return the files of each scan: one file, or its sequences, or its slices."""
    scans = defaultdict(list)
    for file in files:
        scans[(file.parent, layout.get_scan_case(file)) if layout.is_part(file) else file].append(file)
    return [sorted(parts, key=lambda part: get_natural_sort_key(part.name)) for parts in scans.values()]


def list_input_files(inputs: Files | None) -> dict[Path, list[Path]]:
    """Return each given file or directory, as an absolute path, with the files that it stands for."""
    entries = inputs if isinstance(inputs, list | tuple) else [inputs] if inputs else []
    roots = [Path(os.path.abspath(expand_user_path(entry))) for entry in entries]
    return {root: [root] if root.is_file() else list(iter_files(root)) for root in roots}


def _find_repeated_names(names: Sequence[str]) -> list[str]:
    """Letter case is ignored, as it is by most desktop file systems."""
    counts = Counter(name.casefold() for name in names)
    return [name for name in names if counts[name.casefold()] > 1]


def make_unique_names(paths: Sequence[Path]) -> list[str]:
    """Return the last part of each path or, if two are the same, each path from the common directory on."""
    names = [path.name for path in paths]
    if _find_repeated_names(names):
        root = os.path.commonpath([path.parent for path in paths])
        names = [str(path.relative_to(root)) for path in paths]
    if repeated := _find_repeated_names(names):
        path = paths[names.index(repeated[0])]
        raise MedsegError(f"{path}: two scans in one directory have this same name; rename one")
    return names


def make_case_names(paths: Sequence[Path], private_paths: PrivatePaths) -> list[str]:
    """Return a unique case name for each path, which is a scan's directory followed by the scan's plain name.

    A private path gives `scan_<digest>`. It keeps a suffix such as `_ED`, by which cardiac phases are paired.
    """
    public = [path for path in paths if not private_paths.is_private(path)]
    names = dict(zip(public, make_unique_names(public), strict=True))
    if len(public) < len(paths):
        logger.info("files beside DICOM may be named after the patient; --name-by directory keeps their names")
    for path in paths:
        if path not in names and (phase := CARDIAC_PHASE_SUFFIX.search(str(path))):
            names[path] = f"scan_{compute_digest(str(path)[: phase.start()])[:8]}{phase[0]}"
    if repeated := _find_repeated_names([names[path] for path in paths]):
        raise MedsegError(f"{repeated[0]}: two scans in one directory have the same name; rename one")
    return [names[path] for path in paths]


def resolve_private_paths(inputs: Iterable[Path], name_by: str) -> PrivatePaths:
    """Return the private paths among `inputs`. With `name_by` "directory", the user declares that there are none."""
    check_choice("name_by", name_by, NAMING_SCHEMES)
    return PrivatePaths() if name_by == BY_DIRECTORY else find_private_paths(inputs)


def _select_scan_files(
    inputs: Mapping[Path, list[Path]], layout: Layout, skip: Sequence[str], discovery: Discovery
) -> list[Path]:
    """Return the files in the layout's formats, except labels and results within directories."""
    patterns = (*skip, *RESULT_PATTERNS)
    readable = {root: [file for file in files if get_format(file) in layout.formats] for root, files in inputs.items()}
    labels = {label for files in readable.values() for label in layout.find_labels(files)}
    candidates = list(dict.fromkeys(file for files in readable.values() for file in files))

    def is_scan(file: Path) -> bool:
        if file in labels or any(fnmatch(get_stem(file), pattern) for pattern in patterns):
            return False
        return not (file.parent.name.endswith(MASK_SUFFIX) and _is_generated(file))

    selected = [file for file in candidates if file in inputs or is_scan(file)]
    if skipped_count := len(candidates) - len(selected):
        names = " or ".join(["as labels"] * bool(labels) + list(patterns))
        discovery.skipped.append(SkippedInput(f"{skipped_count} files", f"they are named {names}"))
    return selected


def _is_generated(file: Path) -> bool:
    try:
        return is_generated_mask(file)
    except MedsegError:  # A damaged file is reported when its case is read.
        return False


def exclude_path[T: (SkippedInput, FailedInput)](kind: type[T], path: Path, reason: str, private: PrivatePaths) -> T:
    """Return `path` as a skipped or a failed input, under a name that messages may show."""
    return kind(private.describe(path), reason, str(path), private=private.is_private(path))


def _add_file_cases(discovery: Discovery, files: Sequence[Path], layout: Layout, private_paths: PrivatePaths) -> None:
    sequence_directories = {file.parent for file in files if layout.sequences and layout.get_sequence(file)}
    others = {file for file in files if file.parent in sequence_directories and not layout.is_part(file)}
    for file in sorted(others):
        discovery.skipped.append(exclude_path(SkippedInput, file, "it is not named as a sequence", private_paths))
    scans = group_scan_files((file for file in files if file not in others), layout)
    names = make_case_names([parts[0].with_name(layout.get_scan_case(parts[0])) for parts in scans], private_paths)
    for name, parts in zip(names, scans, strict=True):
        discovery.cases.append(Case(name, to_entry(parts), private=private_paths.is_private(parts[0])))


def _convert_exclusion[T: (SkippedInput, FailedInput)](kind: type[T], entry: ExcludedInput, private: bool) -> T:
    source = str(entry.path) if entry.path else None
    return kind(entry.name, entry.reason, source, entry.identity, private, entry.study_uid, entry.series_uid)


def _add_dicom_cases(discovery: Discovery, inventory: DicomInventory, private: bool) -> None:
    for series in inventory.scans:
        case = Case(series.name, series, patient=series.patient, identity=series.identity, private=private)
        discovery.cases.append(case)
    discovery.skipped.extend(_convert_exclusion(SkippedInput, entry, private) for entry in inventory.skipped)
    discovery.failed.extend(_convert_exclusion(FailedInput, entry, private) for entry in inventory.failed)


def _reject_unwritable_cases(discovery: Discovery, output_format: str) -> None:
    writable = []
    for case in discovery.cases:
        try:
            check_format(output_format, source := get_source(case))
            writable.append(case)
        except MedsegError as error:
            reason = str(error).removeprefix(f"{source}: ")
            name = make_pseudonym(source) if case.private and isinstance(source, Path) else str(source)
            discovery.failed.append(FailedInput(name, reason, case.image, case.identity, case.private))
    discovery.cases[:] = writable


def _get_unsupported_reason(file: Path, layout: Layout) -> str:
    """Return why a file that may be a scan is not read, or "" for any other file."""
    if file.suffix.lower() in UNSUPPORTED_SUFFIXES:
        return "it is not read; unpack or convert it"
    if RASTER in layout.formats and get_format(file) == TIFF_STACK:
        return "it has several pages, and this bundle is for 2D images"
    return ""


def find_images(
    inputs: Files | None,
    skip: Sequence[str] = (),
    layout: LayoutName = "beside",
    modality: str | None = None,
    output_format: str = NATIVE,
    name_by: str = BY_SERIES,
    series: SeriesSelection = None,
) -> Discovery:
    """Find the scans to segment.

    Args:
        inputs: files and directories. None gives no cases, as hosts build configs without data.
        skip: patterns of file names that are skipped within directories, as generated masks always are.
        layout: how the files are named, and which formats are read.
        modality: DICOM series of any other modality are skipped. None and "any" accept all.
        output_format: a scan whose mask cannot be written in this format fails.
        name_by: "series" names DICOM cases by modality, series number and a digest, and withholds the paths of an
            export. "directory" and "patient-id" are for de-identified data.
        series: the numbers, descriptions or UIDs of the DICOM series to segment, or None for all suitable ones.

    Returns:
        The cases, and the inputs that are skipped or have failed.
    """
    discovery = Discovery()
    if not inputs:
        return discovery
    check_format(output_format)
    naming = get_layout(layout)
    input_files = list_input_files(inputs)
    private_paths = resolve_private_paths(input_files, name_by)
    scan_files = _select_scan_files(input_files, naming, skip, discovery)
    _add_file_cases(discovery, scan_files, naming, private_paths)

    all_files = dict.fromkeys(file for files in input_files.values() for file in files)
    result_suffixes = tuple(DICOM_SUFFIXES.values())
    other_files = [file for file in all_files if not get_format(file) and not file.name.endswith(result_suffixes)]
    dicom_files = other_files if naming.dicom else []
    dicom_modality = None if modality == ANY_MODALITY else modality
    inventory = discover_series(dicom_files, dicom_modality, roots=list(input_files), name_by=name_by, series=series)
    _add_dicom_cases(discovery, inventory, private=name_by != BY_DIRECTORY)
    _reject_unwritable_cases(discovery, output_format)

    used = {*scan_files, *inventory.used}
    for file in all_files:
        if file not in used and (reason := _get_unsupported_reason(file, naming)):
            discovery.skipped.append(exclude_path(SkippedInput, file, reason, private_paths))
    formats = format_suffixes(naming.formats) + (" or DICOM" if naming.dicom else "")
    empty_roots = [root for root, files in input_files.items() if used.isdisjoint(files)]
    for root in empty_roots:
        reason = f"{'is no scan' if root.is_file() else 'holds no scans'} as {formats}; check the path"
        discovery.failed.append(exclude_path(FailedInput, root, reason, private_paths))
    if len(empty_roots) == len(input_files):
        raise MedsegError(str(discovery.failed[0]))
    return discovery


def find_single_case(inputs: Files, skip: Sequence[str] = (), **options: Any) -> Case:
    """Return the only case in `inputs`. The arguments are those of `find_images`."""
    discovery = find_images(inputs, skip, **options)
    if len(discovery) > 1:
        raise MedsegError(
            f"{discovery[0].name}: is one of {len(discovery)} scans where one is needed; give its files alone, or "
            "select a DICOM series with the option series"
        )
    if discovery.failed or not discovery:
        specific = [entry for entry in discovery.skipped if entry.identity or entry.source]
        raise MedsegError(str([*discovery.failed, *specific, *discovery.skipped, "no scan was given"][0]))
    return discovery[0]
