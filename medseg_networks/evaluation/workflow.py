"""The last step of `evaluate.json`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from medseg_networks.datasets.custom import list_case_paths
from medseg_networks.errors import check_flags
from medseg_networks.evaluation.files import check_output_directory
from medseg_networks.evaluation.pairs import Pair, Pairing, Scorer, to_case
from medseg_networks.evaluation.results import describe_inputs, evaluate_pairs
from medseg_networks.io.dicom.privacy import PrivatePaths
from medseg_networks.io.formats import FilePath
from medseg_networks.training.provenance import find_training_cases
from medseg_networks.utils.files import expand_user_path

Cases = Sequence[Mapping[str, Any]]


def _describe_cases(cases: Cases, about: Mapping[str, object]) -> dict[str, Any]:
    return describe_inputs(about, sorted(case["case"] for case in cases))


def check_evaluation_output(
    cases: Cases, scoring: Scorer, output_dir: FilePath, overwrite: bool = False, **about: object
) -> None:
    """Raise the error with which `evaluate_cases` would reject `output_dir`, before any mask in it is replaced.

    Args:
        cases, scoring, output_dir, overwrite, about: as for `evaluate_cases`.
    """
    check_flags(overwrite=overwrite)
    if not overwrite:
        check_output_directory(expand_user_path(output_dir), _describe_cases(cases, about) | scoring.describe_rules())


def evaluate_cases(
    cases: Cases, mask_dir: FilePath, scoring: Scorer, output_dir: FilePath, overwrite: bool = False, **about: object
) -> dict[str, Any]:
    """Score the masks that a bundle has written for labelled cases.

    Args:
        cases: the cases, each with its "case" name, "image" and "label".
        mask_dir: the directory of the masks.
        scoring: a `Scoring` or a `SlideScoring`.
        output_dir: receives `metrics.json`, `metrics.csv` and `report.html`.
        overwrite: whether to write although `output_dir` has another evaluation, which is then kept in `previous/`.
        about: recorded with the results. With "weights", the cases that those were trained on are marked.

    Returns:
        The contents of `metrics.json`.
    """
    mask_directory = expand_user_path(mask_dir)
    pairs = [Pair(case, str(scoring.get_prediction_path(case, mask_directory))) for case in map(to_case, cases)]
    weights = expand_user_path(about.get("weights", ""))
    if weights.is_file():
        flags = find_training_cases(cases, weights)
        pairs = [replace(pair, trained_on=flag) for pair, flag in zip(pairs, flags, strict=True)]
    private_paths = PrivatePaths(path for pair in pairs if pair.case.private for path in list_case_paths(pair.case))
    identity = _describe_cases(cases, about)
    return evaluate_pairs(
        Pairing(pairs, private_paths=private_paths), scoring, expand_user_path(output_dir), identity, overwrite
    )
