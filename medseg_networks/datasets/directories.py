"""Finding the labelled cases in a user's directory."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from medseg_networks.datasets.case import Case
from medseg_networks.datasets.columns import has_subset_column
from medseg_networks.datasets.dicom_cases import add_annotated_series
from medseg_networks.datasets.inventory import PAIRING_HINT, DiscoveredDataset
from medseg_networks.datasets.labelled import is_result
from medseg_networks.datasets.manifests import read_manifest
from medseg_networks.datasets.matching import Match, find_label_files, match_labels
from medseg_networks.datasets.scans import to_entry
from medseg_networks.datasets.structure_files import get_case_stem, is_one_label, match_label_files
from medseg_networks.datasets.subsets import assign_directory_subsets
from medseg_networks.errors import MedsegError, format_error
from medseg_networks.io.annotations.coco import CocoFile
from medseg_networks.io.annotations.json_files import COCO, LABELME, detect_json_format, open_json_labels
from medseg_networks.io.dicom.discovery import discover_series
from medseg_networks.io.exports import find_private_paths
from medseg_networks.io.formats import RASTER, VOLUME_FORMATS, get_format, get_stem, iter_files, to_paths
from medseg_networks.io.tables import read_table

DATASTORE_INDEX = "datastore_v2.json"
REVIEWED_TAG = "final"


def _is_unreviewed(label: Path) -> bool:
    """A MONAI Label datastore has submitted labels in `labels/final`, and predictions under other tags beside it."""
    tag = label.parent
    return tag.parent.name == "labels" and tag.name != REVIEWED_TAG and tag.with_name(REVIEWED_TAG).is_dir()


def _read_datastore_names(index: Path) -> dict[Path, dict[str, str]]:
    """Return the names of the values of each submitted label, by its path without the suffix."""
    try:
        objects = json.loads(index.read_bytes())["objects"]
        infos = {name: entry.get("labels", {}).get(REVIEWED_TAG, {}).get("info", {}) for name, entry in objects.items()}
        return {
            index.parent / "labels" / REVIEWED_TAG / name: {
                str(item["idx"]): item["name"] for item in info["label_info"]
            }
            for name, info in infos.items()
            if info.get("label_info")
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise MedsegError(f"{index}: is not a MONAI Label datastore ({format_error(error)}); restore it") from error


def _add_match(dataset: DiscoveredDataset, match: Match, series: Mapping[Path, Case]) -> None:
    label = match.labels[0]
    dataset.accounted.update(match.labels, match.images)
    if not match.images:
        for file in match.labels:
            dataset.warn_about_file(file, f"no scan fits this label, so it is left out; {PAIRING_HINT}")
    elif len(match.images) > 1 and not series.keys().isdisjoint(match.images):
        dataset.errors.append(f"{label}: fits several DICOM series; keep one, or save them as NIfTI channels")
    elif not is_one_label(match):
        dataset.errors.append(f"{label}: it and {match.labels[1]} are labels of one scan; remove one")
    else:
        case = series.get(match.images[0]) or Case(image=to_entry(sorted(match.images)))
        dataset.cases.append(replace(case, label=to_entry(match.labels), file_structures=tuple(match.structures)))


def match_coco_images(dataset: DiscoveredDataset, files: Sequence[Path], images: Sequence[Path]) -> dict[Path, Path]:
    """Return the COCO file among `files` that labels each of the `images`, and add any problems to `dataset`."""
    labels: dict[Path, Path] = {}
    for file in files:
        coco = open_json_labels(file)
        assert isinstance(coco, CocoFile)
        matched, missing = coco.match_images(images)
        if missing:
            dataset.warn_about_file(
                file, f"{len(missing)} of its images, such as {file.parent / missing[0]}, are not found"
            )
        if repeated := [image for image in matched if image in labels]:
            dataset.errors.append(f"{file}: it and {labels[repeated[0]]} are labels of one scan; remove one")
        labels |= dict.fromkeys(matched, file)
    return labels


def _add_json_labels(
    dataset: DiscoveredDataset, files: Sequence[Path], images: Sequence[Path], root: Path
) -> list[Path]:
    """Add the `images` that LabelMe or COCO files among `files` label, and return the others."""
    formats = {file: detect_json_format(file) for file in files}
    labelled_stems = {get_case_stem(to_paths(case["image"])[0]) for case in dataset.cases} - set(map(get_stem, images))
    labelme = [file for file in files if formats[file] == LABELME and file.stem not in labelled_stems]
    matches, images = match_labels(images, labelme, root, get_case_stem, channels=False)
    for match in matches:
        _add_match(dataset, match, {})
    coco_files = [file for file in files if formats[file] == COCO] if images else []
    labels = match_coco_images(dataset, coco_files, images)
    dataset.cases += [Case(image=str(image), label=str(labels[image])) for image in images if image in labels]
    return [image for image in images if image not in labels]


def _report_unlabelled(dataset: DiscoveredDataset, images: Sequence[Path], unreviewed: Sequence[Path]) -> None:
    predicted_stems = set(map(get_stem, unreviewed))
    for image in images:
        if "imagesTs" in image.parts:
            dataset.mark_unused("test scans without labels", [image])
        elif get_case_stem(image) in predicted_stems:
            dataset.warn_about_file(image, f"has no {REVIEWED_TAG} label, only an unreviewed one, so it is left out")
        else:
            dataset.warn_about_file(image if image.exists() else image.parent, "has no label, so it is left out")


def _apply_metadata(dataset: DiscoveredDataset, files: Sequence[Path], root: Path) -> None:
    """Give the cases what `dataset.json`, a datastore's index and the directories' names state about them."""
    if (manifest_path := root / "dataset.json").is_file() and not detect_json_format(manifest_path):
        dataset.manifest = read_manifest(manifest_path)
        dataset.accounted.add(manifest_path)
    entries = {to_paths(entry.label)[0]: entry for entry in dataset.manifest.entries if entry.label}
    indices = [file for file in files if file.name == DATASTORE_INDEX]
    dataset.accounted.update(indices)
    value_names = {path: names for index in indices for path, names in _read_datastore_names(index).items()}
    for position, case in enumerate(dataset.cases):
        label = to_paths(case["label"])[0]
        entry = entries.get(label, case)
        dataset.cases[position] = replace(
            case,
            patient=entry.patient or case.patient,
            subset=entry.subset,
            labelled_structures=entry.labelled_structures,
            labelled_slices=entry.labelled_slices,
            label_names=value_names.get(label.with_name(get_stem(label)), {}),
        )
    dataset.cases = assign_directory_subsets(dataset.cases, root)
    for table in (file for file in files if file.parent == root and file.suffix.lower() == ".csv"):
        if read_table(table, has_subset_column):
            dataset.warn_about_file(table, "its split is not used; to use it, give a list of the cases as the data")


def discover_directory(root: Path, label_file: Path | None = None) -> DiscoveredDataset:
    """Find the labelled volumes or, if there are none, the labelled 2D images.

    Args:
        root: the data set's directory, as an absolute path.
        label_file: the only JSON label file to use, if the user gave one.
    """
    dataset = DiscoveredDataset(private_paths=find_private_paths([root]))
    all_files = list(iter_files(root))
    dataset.mark_unused("results of this program", filter(is_result, all_files))
    unreviewed = [file for file in all_files if _is_unreviewed(file)]
    dataset.mark_unused("unreviewed labels of MONAI Label", unreviewed)
    formats = {file: get_format(file) for file in all_files if file not in dataset.accounted}

    inventory = discover_series((file for file in formats if not formats[file]), roots=[root])
    series = {}  # by the path that a file of the scan would have
    for case in add_annotated_series(dataset, inventory):
        first = to_paths(case["image"])[0]
        series[first / "dicom" if first.is_dir() else first] = case
    candidates = [file for file in formats if formats[file] in VOLUME_FORMATS]
    raster_files = [file for file in formats if formats[file] == RASTER]
    has_volumes = bool(candidates or dataset.cases) and not label_file
    dataset.mark_unused("2D images beside volumes", raster_files if has_volumes else [])
    candidates = candidates if has_volumes else raster_files

    labels = find_label_files([*candidates, *series]) - series.keys()
    images = [file for file in (*candidates, *series) if file not in labels]
    matches, unlabelled = match_label_files(images, [] if label_file else sorted(labels), root)
    for match in matches:
        _add_match(dataset, match, series)
    if not has_volumes:
        unlabelled_files = [file for file in unlabelled if file not in series]
        remaining = _add_json_labels(dataset, [label_file] if label_file else list(formats), unlabelled_files, root)
        unlabelled = [*remaining, *(file for file in unlabelled if file in series)]
    _report_unlabelled(dataset, [] if label_file else unlabelled, unreviewed)
    _apply_metadata(dataset, all_files, root)
    dataset.mark_remaining_unused(all_files)
    return dataset
