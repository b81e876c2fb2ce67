"""Finding labelled scans by the naming rules of a `Layout`."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from medseg_networks.datasets.case import Case
from medseg_networks.datasets.layouts import Layout, LayoutName, get_layout
from medseg_networks.datasets.patients import assign_patients
from medseg_networks.datasets.scans import group_scan_files, make_case_names, make_unique_names, to_entry
from medseg_networks.errors import MedsegError
from medseg_networks.io.dicom.privacy import PrivatePaths, make_pseudonym
from medseg_networks.io.exports import find_private_paths
from medseg_networks.io.formats import TRANSUNET, FilePath, format_suffixes, get_format, get_stem, iter_files, to_paths
from medseg_networks.io.masks import MASK_SUFFIX, is_generated_mask
from medseg_networks.utils.files import expand_user_path


def is_result(file: Path) -> bool:
    """Return whether `file` is a mask that this package wrote."""
    is_named_as_result = get_stem(file).endswith(MASK_SUFFIX) or file.parent.name.endswith(MASK_SUFFIX)
    try:
        return is_named_as_result and is_generated_mask(file)
    except MedsegError:  # A damaged file is reported when its case is read.
        return False


def assign_names(cases: Sequence[Case], locations: Sequence[Path], layout: Layout) -> list[Case]:
    """Give the cases their names and groups. A location is a case's directory followed by its plain name."""
    return [
        replace(case, name=name, group=layout.get_group(location.name))
        for case, location, name in zip(cases, locations, make_unique_names(locations), strict=True)
    ]


def hide_private_names(cases: Sequence[Case], layout: Layout) -> list[Case]:
    """Name each private case after its DICOM series or, if it has none, by a digest of its path."""
    paths = {index: to_paths(case["image"])[0] for index, case in enumerate(cases) if case.private}
    locations = {index: path.with_name(layout.get_scan_case(path)) for index, path in paths.items() if get_format(path)}
    names = dict(zip(locations, make_case_names([*locations.values()], PrivatePaths(locations.values())), strict=True))
    series_names = [case.series for case in cases]
    for index, path in paths.items():
        is_unique = series_names[index] and series_names.count(series_names[index]) == 1
        names.setdefault(index, series_names[index] if is_unique else make_pseudonym(path))
    return [replace(case, name=names.get(index, case.name)) for index, case in enumerate(cases)]


def _pair_files(files: Iterable[Path], label_ending: str, layout: Layout) -> list[Case]:
    labels: dict[Path, list[Path]] = defaultdict(list)
    images = []
    for file in files:
        if name := layout.get_label_case(file, label_ending):
            labels[layout.get_case_directory(file) / name].append(file)
        if not name or get_format(file) == TRANSUNET:
            images.append(file)
    scans: dict[Path, list[Path]] = defaultdict(list)
    for parts in group_scan_files(images, layout):
        scans[layout.get_case_directory(parts[0]) / layout.get_scan_case(parts[0])] += parts
    # BraTS names its labels as predicted masks are named, and results may be inside the data set's directory.
    without_results = {location: [file for file in parts if not is_result(file)] for location, parts in labels.items()}
    labels = {location: parts for location, parts in without_results.items() if parts} or labels
    scans |= {path: [path] for path in labels if path not in scans and layout.dicom and path.is_dir()}  # DICOM series
    cases = [
        Case(image=to_entry(scans[location]) if location in scans else None, label=to_entry(parts))
        for location, parts in labels.items()
    ]
    return assign_names(cases, list(labels), layout)


def pair_labels(files: Iterable[Path], label_ending: str, layout: Layout) -> list[Case]:
    """Return a case for each label among `files`, with its image if that is among them too."""
    return assign_patients(_pair_files(files, label_ending, layout), layout)


def find_labelled(
    dataset_dir: FilePath | None,
    label_ending: str,
    only: Collection[str] | None = None,
    without: Collection[str] = (),
    layout: LayoutName = "beside",
    patient_pattern: str | None = None,
) -> list[Case]:
    """Find the scans that have a label.

    Args:
        dataset_dir: the directory to search. None gives no cases, as hosts build configs without data.
        label_ending: a scan `X` may have its label in `X<label_ending>`.
        only: the patients to keep. By default all are kept.
        without: the patients to leave out.
        layout: how the files are named.
        patient_pattern: as for `Split`.

    Returns:
        The cases, each of which is also a mapping with the keys "image", "label", "case" and "patient".
    """
    if not dataset_dir:
        return []
    root = expand_user_path(dataset_dir)
    naming = get_layout(layout)
    cases = _pair_files(iter_files(root, naming.formats), label_ending, naming)
    if not cases:
        raise MedsegError(
            f"{find_private_paths([root]).describe(root)}: holds no labelled scans; give {naming.example}X with "
            f"X{label_ending} beside it, as {format_suffixes(naming.formats)}"
        )
    patients = [case.patient for case in assign_patients(cases, naming, patient_pattern)]
    has_dicom = any(isinstance(case.image, str) and Path(case.image).is_dir() for case in cases)
    cases = [
        replace(case, private=has_dicom)
        for case, patient in zip(cases, patients, strict=True)
        if patient not in without and (only is None or patient in only)
    ]
    if orphan := next((case for case in cases if not case.image), None):
        label = find_private_paths([root]).describe(to_paths(orphan["label"])[0])
        raise MedsegError(f"{label}: has no scan of its name; add that, or remove the label")
    return hide_private_names(assign_patients(cases, naming, patient_pattern), naming)
