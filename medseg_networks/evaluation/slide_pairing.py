"""Finding the labels and the predictions of slides, and pairing them."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from medseg_networks.datasets.case import Case
from medseg_networks.datasets.custom import discover_dataset, get_dataset_directory
from medseg_networks.datasets.matching import strip_role, to_match_name
from medseg_networks.datasets.slides import (
    LABEL_KINDS,
    discover_labelled_slides,
    find_mask_files,
    get_label_priority,
    is_contour_file,
)
from medseg_networks.errors import MedsegError
from medseg_networks.evaluation.pairing import Naming, create_label_set, create_path_label_set, is_list_of_cases
from medseg_networks.evaluation.pairs import Pairing
from medseg_networks.evaluation.predictions import (
    LabelledCase,
    Prediction,
    create_pairing,
    match_predictions,
    read_records,
)
from medseg_networks.io.annotations.json_files import COCO, detect_json_format
from medseg_networks.io.formats import iter_files
from medseg_networks.io.slides.names import SLIDE_SUFFIXES, get_slide_name, has_suffix
from medseg_networks.io.slides.rle import LABELLED, PREDICTED, read_encodings


def _find_masks(path: Path, columns: tuple[str, ...], excluded: Collection[Path] = ()) -> dict[str, Path]:
    """Return each case's mask file. Images that are not named as masks count only if there is nothing else."""
    root = path.parent if path.is_file() else path
    files = [file for file in ([path] if path.is_file() else iter_files(path)) if file.resolve() not in excluded]

    def get_case_name(file: Path) -> str:
        parts = [*file.parent.relative_to(root).parts, get_slide_name(file)]
        return "/".join(filter(None, map(strip_role, parts))) or parts[-1]

    mask_images = find_mask_files(files)
    masks: dict[str, Path] = {}
    for file in sorted(files, key=get_label_priority, reverse=True):
        if has_suffix(file, ".csv"):
            masks |= dict.fromkeys(read_encodings(file, columns), file)
        elif file in mask_images or (is_contour_file(file) and detect_json_format(file) != COCO):
            masks[get_case_name(file)] = file
    return masks or {get_case_name(file): file for file in files if has_suffix(file, SLIDE_SUFFIXES)}


def _get_last_name(name: str) -> str:
    return to_match_name(Path(name).name)


def _find_labelled_cases(labels: Path, excluded: Collection[Path], naming: Naming) -> list[LabelledCase]:
    """Return the cases of a list, or else the labelled slides and the labels whose slides are absent."""
    if is_list_of_cases(labels):
        label_set = create_label_set(discover_dataset(labels), naming)
        if label_set.error:
            raise MedsegError(label_set.error)
        return list(label_set.cases)
    directory = get_dataset_directory(labels)
    cases = []
    if directory.is_dir():
        cases = list(create_label_set(discover_labelled_slides(directory, excluded), naming).cases)
    known = {_get_last_name(labelled.path_name) for labelled in cases}
    slides = {Path(labelled.case["image"]).resolve() for labelled in cases}
    masks = _find_masks(labels, LABELLED, {*excluded, *slides})
    others = [Case(name, label=str(file)) for name, file in masks.items() if _get_last_name(name) not in known]
    return [*cases, *create_path_label_set(others, naming).cases]


def pair_slide_predictions(predictions: Path, labels: Path, naming: Naming) -> Pairing:
    """Pair masks with labels by record or case name, or two files of one slide whatever their names.

    Args:
        predictions: polygons, a mask image or a table of runs, or a directory of those.
        labels: the same, a data set with its slides, or a list of cases.
        naming: the bundle's conventions.

    Returns:
        At least one pair, and the unpaired cases.
    """
    masks = _find_masks(predictions, (*PREDICTED, *LABELLED))
    records = read_records(predictions)
    found = [Prediction(name, file, records.get(file, {})) for name, file in masks.items()]
    is_separate = labels.is_dir() and labels.resolve() != predictions.resolve()
    cases = _find_labelled_cases(labels, {file.resolve() for file in masks.values() if is_separate}, naming)
    if not found or not cases:
        raise MedsegError(f"{labels if found else predictions}: holds no masks; give {LABEL_KINDS}")
    if predictions.is_file() and labels.is_file() and len(found) == len(cases) == 1:
        name = found[0].name if has_suffix(predictions, ".csv") else cases[0].case.name  # selects the table's row
        return Pairing([found[0].create_pair(replace(cases[0].case, name=name))])
    if not (matches := match_predictions(cases, found)):
        example = naming.describe_prediction(found[0])
        raise MedsegError(f"{predictions}: none of its masks, such as {example}, has a label of its name in {labels}")
    return create_pairing(cases, found, matches, naming.describe_prediction)
