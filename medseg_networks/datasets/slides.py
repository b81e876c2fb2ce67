"""Finding slides, tiles and their labels on disk."""

import os
from collections.abc import Collection, Sequence
from fnmatch import fnmatch
from pathlib import Path

from medseg_networks.datasets.case import Case, FailedInput, SkippedInput
from medseg_networks.datasets.custom import get_dataset_directory, name_cases
from medseg_networks.datasets.directories import match_coco_images
from medseg_networks.datasets.discovery import Discovery
from medseg_networks.datasets.inventory import DiscoveredDataset
from medseg_networks.datasets.layouts import SlideLayout
from medseg_networks.datasets.matching import find_label_files, match_labels
from medseg_networks.datasets.scans import (
    RESULT_PATTERNS,
    exclude_path,
    list_input_files,
    make_case_names,
    resolve_private_paths,
)
from medseg_networks.datasets.subsets import assign_directory_subsets
from medseg_networks.errors import MedsegError
from medseg_networks.io.annotations.json_files import COCO, detect_json_format
from medseg_networks.io.dicom.naming import BY_DIRECTORY, BY_SERIES
from medseg_networks.io.exports import find_private_paths
from medseg_networks.io.formats import FilePath, Files, iter_files
from medseg_networks.io.masks import MASK_SUFFIX, is_generated_mask
from medseg_networks.io.slides.dicom import find_dicom_slides
from medseg_networks.io.slides.names import (
    CONTOUR_SUFFIXES,
    MASK_SUFFIXES,
    SLIDE_SUFFIXES,
    get_slide_name,
    has_suffix,
)
from medseg_networks.io.slides.rle import read_encodings
from medseg_networks.io.tables import read_table
from medseg_networks.utils.files import expand_user_path

DONOR_COLUMNS = {"image_file", "patient_number"}  # as in Kaggle's HuBMAP-20-dataset_information.csv
OTHER_JSON_SUFFIXES = ("_seg.json", "-anatomical-structure.json", "metrics.json", "dataset.json")
LABEL_KINDS = "polygons X.geojson or X.json, a mask X_mask or masks/X, or a row of a train.csv with id and encoding"


def find_mask_files(files: Sequence[Path]) -> set[Path]:
    """Return the mask images among `files`. A scanner's file is a slide, however it is named."""
    labels = find_label_files([file for file in files if has_suffix(file, SLIDE_SUFFIXES)])
    return {file for file in labels if has_suffix(file, MASK_SUFFIXES)}


def _select_slide_files(root: Path, files: Sequence[Path], skip: Sequence[str], discovery: Discovery) -> list[Path]:
    """Return the slides that are not DICOM. Within a directory, masks and the names in `skip` are skipped."""
    candidates = [file for file in files if has_suffix(file, SLIDE_SUFFIXES)]
    if root.is_file():
        return candidates
    masks = find_mask_files(candidates)
    patterns = (*skip, *RESULT_PATTERNS)
    selected = [
        file
        for file in candidates
        if file not in masks and not any(fnmatch(get_slide_name(file), pattern) for pattern in patterns)
    ]
    if skipped_count := len(candidates) - len(selected):
        discovery.skipped.append(SkippedInput(f"{skipped_count} files", "they are named as masks, or as in skip"))
    return selected


def find_slides(inputs: Files | None, skip: Sequence[str] = (), name_by: str = BY_SERIES) -> Discovery:
    """Find the slides and tiles to segment. The levels of a DICOM slide are one case.

    Args:
        inputs, skip, name_by: as for `find_images`.

    Returns:
        The cases, and the inputs that are skipped or have failed.
    """
    discovery = Discovery()
    input_files = list_input_files(inputs)
    private_paths = resolve_private_paths(input_files, name_by)
    selected = (_select_slide_files(root, files, skip, discovery) for root, files in input_files.items())
    slides = list(dict.fromkeys(file for files in selected for file in files))
    names = make_case_names([file.with_name(get_slide_name(file)) for file in slides], private_paths)
    for name, file in zip(names, slides, strict=True):
        discovery.cases.append(Case(name, str(file), private=private_paths.is_private(file)))

    others = dict.fromkeys(f for files in input_files.values() for f in files if not has_suffix(f, SLIDE_SUFFIXES))
    dicom_slides, unreadable = find_dicom_slides(others, list(input_files), name_by)
    for file, entry in dicom_slides.items():
        private = name_by != BY_DIRECTORY
        case = Case(entry.name, str(file), patient=entry.patient, identity=entry.identity, private=private)
        discovery.cases.append(case)
    for file in unreadable:
        discovery.failed.append(exclude_path(FailedInput, file, "cannot be read; export it again", private_paths))

    used = {*slides, *dicom_slides, *unreadable}
    used_directories = {file.parent for file in dicom_slides}
    for root, files in input_files.items():
        if used.isdisjoint(files) and not (root.is_file() and root.parent in used_directories):
            problem = "is no slide" if root.is_file() else "holds no slides"
            reason = f"{problem} as {', '.join(SLIDE_SUFFIXES)} or DICOM; check the path"
            discovery.failed.append(exclude_path(FailedInput, root, reason, private_paths))
    if discovery.failed and not discovery.cases:
        raise MedsegError(str(discovery.failed[0]))
    return discovery


def _is_result(file: Path) -> bool:
    is_named_as_result = has_suffix(file, ".geojson") or get_slide_name(file).endswith(MASK_SUFFIX)
    return is_named_as_result and (has_suffix(file, ".json") or is_generated_mask(file))


def is_contour_file(file: Path) -> bool:
    """Return whether `file` may hold the polygons of one slide, by its name."""
    is_other_json = has_suffix(file, OTHER_JSON_SUFFIXES) or "report_parts" in file.parts
    return has_suffix(file, CONTOUR_SUFFIXES) and not is_other_json


def get_label_priority(label: Path) -> int:
    """Return 0 for the most preferred format. Kaggle scores by its table, not by its JSON. GeoJSON is a user's."""
    return {".geojson": 0, ".csv": 2, ".json": 3}.get(label.suffix.lower(), 1)


def _collect_labels(dataset: DiscoveredDataset, files: Sequence[Path], root: Path) -> dict[Path, list[Path]]:
    """Return each slide with all of its labels, and add the labels without a slide to the errors of `dataset`."""
    coco_files = [file for file in files if detect_json_format(file) == COCO]
    labels = [
        *(file for file in files if is_contour_file(file) and file not in coco_files),
        *sorted(find_mask_files(files)),
    ]
    images = sorted({file for file in files if has_suffix(file, SLIDE_SUFFIXES)} - {*labels}, key=str)
    labels_by_image: dict[Path, list[Path]] = {image: [] for image in images}
    for match in match_labels(images, labels, root, get_slide_name, channels=False)[0]:
        for image in match.images:
            labels_by_image[image] += match.labels
        orphans = [label for label in match.labels if not match.images and not has_suffix(label, ".json")]
        dataset.errors += [f"{label}: has no slide of its name; add that, or remove the label" for label in orphans]
        dataset.accounted.update(orphans)
    for image, coco_file in match_coco_images(dataset, coco_files, images).items():
        labels_by_image[image].append(coco_file)
    for table in (file for file in files if has_suffix(file, ".csv")):
        encodings = read_encodings(table)
        for image in (image for image in images if get_slide_name(image) in encodings):
            labels_by_image[image].append(table)
    return labels_by_image


def _read_donors(dataset: DiscoveredDataset, files: Sequence[Path]) -> dict[str, str]:
    """Return the donor of each slide that a table among `files` lists."""
    donors = {}
    for table in (file for file in files if has_suffix(file, ".csv") and not read_encodings(file)):
        for row in read_table(table, DONOR_COLUMNS.issubset):
            donors[get_slide_name(Path(row["image_file"]))] = row["patient_number"]
            dataset.accounted.add(table)
    return donors


def discover_labelled_slides(root: Path, excluded: Collection[Path] = ()) -> DiscoveredDataset:
    """Find the labelled slides and tiles under `root`, disregarding the resolved paths in `excluded`."""
    dataset = DiscoveredDataset(private_paths=find_private_paths([root]))
    all_files = list(iter_files(root))
    files = [file for file in all_files if has_suffix(file, (*SLIDE_SUFFIXES, *CONTOUR_SUFFIXES, ".csv"))]
    dataset.mark_unused("results of this program", filter(_is_result, files))
    files = [file for file in files if file.resolve() not in excluded and file not in dataset.accounted]
    donors = _read_donors(dataset, files)
    for image, labels in _collect_labels(dataset, files, root).items():
        if not labels:
            dataset.warn_about_file(image, "has no label, so it is left out")
            continue
        label, *others = sorted(labels, key=get_label_priority)
        if others and get_label_priority(others[0]) == get_label_priority(label):
            dataset.errors.append(f"{image}: has the two labels {label} and {others[0]}; remove one")
        dataset.mark_unused("further labels of a slide", others)
        name = get_slide_name(image)
        patient = donors.get(name) or donors.get(name.partition("_")[0], "")
        private = dataset.private_paths.is_private(image)
        dataset.cases.append(Case(image=str(image), label=str(label), patient=patient, private=private))
    dataset.cases = assign_directory_subsets(dataset.cases, root)
    data_directories = {Path(case["image"]).with_suffix("") for case in dataset.cases}  # as MIRAX slides have
    dataset.mark_remaining_unused(file for file in all_files if file.parent not in data_directories)
    return dataset


def find_labelled_slides(dataset_dir: FilePath | None, patient_pattern: str | None = None) -> list[Case]:
    """Find slides as `find_labelled` finds scans. A patient is the donor that a table gives, if there is one."""
    if not dataset_dir:
        return []
    root = get_dataset_directory(Path(os.path.abspath(expand_user_path(dataset_dir))))
    dataset = discover_labelled_slides(root)
    if dataset.errors or not dataset.cases:
        problem = (
            dataset.errors[0]
            if dataset.errors
            else f"{root}: holds no labelled slides or tiles; give each X {LABEL_KINDS}"
        )
        raise MedsegError(dataset.private_paths.redact(problem))
    return name_cases(dataset, SlideLayout(), patient_pattern)
