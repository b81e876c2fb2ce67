"""`medseg evaluate`: scoring masks by a bundle's rules. With a shipped bundle or none, torch is not imported."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import medseg_networks
from medseg_networks.bundle.registry import SHIPPED, locate_bundle
from medseg_networks.bundle.workflow import build_workflow
from medseg_networks.datasets.kinds import SLIDE_KIND, select_pipeline_kind
from medseg_networks.datasets.layouts import SLIDES, get_layout
from medseg_networks.datasets.manifests import read_manifest
from medseg_networks.errors import MedsegError, unwrap_user_errors
from medseg_networks.evaluation.pairing import (
    WHOLE_NAME,
    GenericLayout,
    Naming,
    is_list_of_cases,
    pair_volume_predictions,
)
from medseg_networks.evaluation.pairs import Pairing
from medseg_networks.evaluation.results import describe_inputs, evaluate_pairs
from medseg_networks.evaluation.slide_pairing import pair_slide_predictions
from medseg_networks.evaluation.structure_maps import parse_structure_map
from medseg_networks.evaluation.structures import StructureOptions, select_structures
from medseg_networks.io.annotations.json_files import read_drawing
from medseg_networks.io.dicom.privacy import PrivatePaths
from medseg_networks.io.exports import find_private_paths
from medseg_networks.io.formats import iter_files, to_paths
from medseg_networks.io.slides.names import has_suffix
from medseg_networks.results.store import compute_file_digest

NO_BUNDLE = "none"
NAMING_OPTIONS = ("layout", "label_ending", "patient_pattern")
ENCODING_OPTIONS = ("labels", "label_schemes", "label_scheme")
VOLUME_OPTIONS = ("regions", "protocol", "tolerance", "mask_values", "missing_structures", "labelled_slices")

Options = dict[str, Any]


def _list_files(path: Path) -> list[Path]:
    return [path] if path.is_file() else list(iter_files(path))


def _list_label_files(labels: Path) -> list[Path]:
    """Return the files under `labels` or, for a list of cases, the scans and labels that it lists."""
    if not is_list_of_cases(labels):
        return _list_files(labels)
    entries = read_manifest(labels).entries
    return [path for entry in entries for key in ("image", "label") for path in to_paths(entry.get(key, ()))]


def _detect_bundle(label_files: Sequence[Path]) -> str:
    """Return the shipped bundle whose data set names its labels so, or `NO_BUNDLE`."""
    for bundle, task in SHIPPED.items():
        if any(re.fullmatch(task.official_labels, file.name, re.IGNORECASE) for file in label_files):
            print(f"The labels are named as those of {bundle}, so its structures and rules apply; see --bundle.")
            return bundle
    return NO_BUNDLE


def _detect_slide_options(predictions: Path) -> Options:
    """Return the options for predictions of slides, which are GeoJSON or a table of runs, or nothing for others."""
    drawing = next((read_drawing(file) for file in _list_files(predictions) if has_suffix(file, ".geojson")), None)
    if drawing or has_suffix(predictions, ".csv"):
        return {"layout": SLIDES, "labels": (drawing and drawing.labels) or ["background", "object"]}
    return {}


def _read_bundle_options(bundle: str) -> Options:
    names = (*NAMING_OPTIONS, *ENCODING_OPTIONS, *VOLUME_OPTIONS)
    if bundle in SHIPPED:
        return {name: value for name, value in vars(SHIPPED[bundle]).items() if name in names}
    directory = locate_bundle(bundle)
    configs = [name for name in ("inference", "train", "evaluate") if (directory / f"configs/{name}.json").is_file()]
    parser = build_workflow(directory, " ".join(configs), logs=False).parser
    with unwrap_user_errors():
        return {name: parser.get_parsed_content(name) for name in names if name in parser}


def _mark_training_cases(pairing: Pairing, bundle: str) -> Pairing:
    """Mark the cases that the bundle's weights were trained on, among those that these weights predicted."""
    weights = None if bundle in (NO_BUNDLE, *SHIPPED) else locate_bundle(bundle) / "models/model.pt"
    if not weights or not weights.is_file():
        return pairing
    digest = compute_file_digest(weights)
    if not any(pair.weights_sha256 == digest for pair in pairing.pairs):
        return pairing
    from medseg_networks.training.provenance import find_training_cases

    flags = find_training_cases([pair.case for pair in pairing.pairs], weights)
    pairs = zip(pairing.pairs, flags, strict=True)
    return replace(
        pairing, pairs=[replace(pair, trained_on=flag and pair.weights_sha256 == digest) for pair, flag in pairs]
    )


def _find_private_inputs(predictions: Path, labels: Path) -> PrivatePaths:
    """Return both arguments and the listed files if any is part of a DICOM export: masks are named after scans."""
    listed = [] if labels.is_dir() else _list_label_files(labels)
    paths = [predictions, labels, *listed]
    exports = find_private_paths(paths)
    return PrivatePaths(paths if any(map(exports.is_private, paths)) else ())


def _create_naming(options: Mapping[str, Any], structure_options: StructureOptions, private: PrivatePaths) -> Naming:
    maps = [each for each in (structure_options.label_map, structure_options.prediction_map) if each]
    mapped = [name for each in maps for name in (*each.values.values(), *each.names, *each.names.values())]
    return Naming(
        get_layout(options["layout"]) if "layout" in options else GenericLayout(),
        options.get("label_ending", "_gt"),
        options.get("patient_pattern") if "layout" in options else WHOLE_NAME,
        [*options.get("labels", ())[1:], *structure_options.structures, *mapped],
        private,
    )


def _pair_slides(
    predictions: Path, labels: Path, naming: Naming, options: Options, structure_options: StructureOptions
) -> tuple[Pairing, Options]:
    arguments = {name: options[name] for name in ENCODING_OPTIONS if name in options}
    maps = {"label_map": structure_options.label_map, "prediction_map": structure_options.prediction_map}
    return pair_slide_predictions(predictions, labels, naming), arguments | maps


def _pair_volumes(
    predictions: Path, labels: Path, naming: Naming, options: Options, structure_options: StructureOptions
) -> tuple[Pairing, Options]:
    arguments = {name: value for name, value in options.items() if name not in NAMING_OPTIONS}
    return select_structures(pair_volume_predictions(predictions, labels, naming), arguments, structure_options)


def evaluate_directories(
    predictions: Path,
    labels: Path,
    output: Path,
    bundle: str = "",
    overwrite: bool = False,
    structures: Sequence[str] = (),
    label_map: str = "",
    prediction_map: str = "",
    **overrides: Any,
) -> dict[str, Any]:
    """Score masks against labels, and write the evaluation.

    Args:
        predictions: one mask or a directory of masks.
        labels: one label, a directory of labels or a list of cases.
        output: the output directory.
        bundle: the bundle whose structures and rules apply, "none", or "" to detect an official download.
        overwrite: whether to write although `output` has another evaluation, which is then kept in `previous/`.
        structures: the structures to score; by default all that both sides have.
        label_map, prediction_map: the structures of each side's values or names; see `parse_structure_map`.
        overrides: arguments of `Scoring` that replace the bundle's. Those that are None are ignored.

    Returns:
        The contents of `metrics.json`.
    """
    overrides = {name: value for name, value in overrides.items() if value is not None}
    structure_options = StructureOptions(
        structures,
        parse_structure_map("--label-map", label_map) if label_map else None,
        parse_structure_map("--prediction-map", prediction_map) if prediction_map else None,
        allows_values=bundle == NO_BUNDLE,
    )
    private_paths = _find_private_inputs(predictions, labels)
    with private_paths.redact_errors():
        bundle = bundle or _detect_bundle(_list_label_files(labels))
        options = _detect_slide_options(predictions) if bundle == NO_BUNDLE else _read_bundle_options(bundle)
        options |= overrides
        kind = select_pipeline_kind(options.get("layout"))
        unsupported = [*(name for name in overrides if name in VOLUME_OPTIONS), *(["structures"] if structures else [])]
        if kind is SLIDE_KIND and unsupported:
            raise MedsegError(f"{unsupported[0]} applies to volumes and 2D images; omit it for slides")
        naming = _create_naming(options, structure_options, private_paths)
        find_pairs = {SLIDE_KIND: _pair_slides}.get(kind, _pair_volumes)
        pairing, arguments = find_pairs(predictions, labels, naming, options, structure_options)
        pairing = replace(_mark_training_cases(pairing, bundle), private_paths=private_paths)
        about = {"predictions": private_paths.describe(predictions), "labels": private_paths.describe(labels)}
        inputs = (predictions.resolve(), labels.resolve(), overrides, structures, label_map, prediction_map)
        identity = describe_inputs(about | {"bundle": bundle}, *inputs)
        return evaluate_pairs(pairing, getattr(medseg_networks, kind.scorer)(**arguments), output, identity, overwrite)
