"""Deciding which structures `medseg evaluate` scores, from the bundle and from the names in the masks."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from medseg_networks.errors import MedsegError
from medseg_networks.evaluation.pairs import Pair, Pairing
from medseg_networks.evaluation.report import format_names
from medseg_networks.evaluation.structure_maps import StructureMap, is_label_map
from medseg_networks.io.annotations.names import BACKGROUND_NAME, are_placeholders, deduplicate_names, normalize_name
from medseg_networks.io.annotations.source import LabelSource
from medseg_networks.io.annotations.survey import survey_labels
from medseg_networks.io.formats import RASTER, get_format

Arguments = dict[str, Any]  # of `Scoring`


@dataclass(frozen=True)
class StructureOptions:
    """What the user stated about the structures.

    Attributes:
        structures: the names to score, or nothing for all that both sides have.
        label_map: applies to the labels.
        prediction_map: applies to the predictions.
        allows_values: whether to compare stored values although one side names its structures.
    """

    structures: Sequence[str] = ()
    label_map: StructureMap | None = None
    prediction_map: StructureMap | None = None
    allows_values: bool = False


def _list_structures(sources: Iterable[LabelSource], structure_map: StructureMap | None) -> list[str]:
    """Return the names in all sources. A file that cannot be read is reported when its case is scored."""
    names = []
    for source in sources:
        with suppress(MedsegError):
            names += (structure_map or StructureMap()).list_structures(source)
    return deduplicate_names(names)


def _select_names(names: Sequence[str], selected: Sequence[str]) -> list[str]:
    keys = set(map(normalize_name, selected))
    return [name for name in names if normalize_name(name) in keys]


def _survey_values(pairing: Pairing, sources: Sequence[LabelSource]) -> Arguments:
    """Return one encoding for the labels and the predictions."""
    definition = survey_labels(sources, declaration=pairing.declaration)
    if definition.errors:
        raise MedsegError(f"{sources[0].files[0].parent}: {definition.errors[0]}")
    return {
        "labels": definition.labels,
        "regions": definition.regions or None,
        "label_schemes": definition.schemes,
        "label_scheme": definition.scheme,
        "mask_values": definition.mask_values,
    }


def _define_by_values(pairing: Pairing) -> Arguments:
    """Volumes need no prior pass over the files, unlike mask images and labels that declare their coverage."""
    labels = [pair.create_label_source() for pair in pairing.pairs]
    is_partial = any(source.labelled_structures or source.labelled_slices for source in labels)
    is_image = get_format(labels[0].files[0]) == RASTER
    if not is_partial and not is_image:
        return {}
    if is_image and len((arguments := _survey_values(pairing, labels))["labels"]) == 2:
        return arguments | {"mask_values": ()}  # A binary prediction may be encoded otherwise than the labels.
    return _survey_values(pairing, [*labels, *(pair.create_prediction_source() for pair in pairing.pairs)])


def _remove_record_names(pairing: Pairing) -> Pairing:
    return replace(pairing, pairs=[replace(pair, value_names={}) for pair in pairing.pairs])


def _list_predicted_structures(pairs: Sequence[Pair], options: StructureOptions) -> list[str]:
    return _list_structures((pair.create_prediction_source() for pair in pairs), options.prediction_map)


def _define_without_bundle(pairing: Pairing, options: StructureOptions) -> tuple[Pairing, Arguments]:
    """Take the structures from the labels' names. Values are compared only if neither side has names."""
    label_sources = [pair.create_label_source() for pair in pairing.pairs]
    if pairing.declaration.names and not options.label_map:
        return pairing, _survey_values(pairing, label_sources)
    label_names = _list_structures(label_sources, options.label_map)
    if not label_names:
        pairing = _remove_record_names(pairing)  # Masks of `medseg predict` are numbered as their training labels were.
    predicted_names = _list_predicted_structures(pairing.pairs, options)
    names = label_names or predicted_names
    if label_names and predicted_names:
        return pairing, {"labels": [BACKGROUND_NAME, *names]}
    sources = [*label_sources, *(pair.create_prediction_source() for pair in pairing.pairs)]
    has_map = options.label_map or options.prediction_map
    if not names or (options.allows_values and not has_map and all(map(is_label_map, sources))):
        return pairing, _define_by_values(pairing)
    if len(names) == 1:
        return pairing, {"labels": [BACKGROUND_NAME, *names]}
    named, unnamed = ("labels", "prediction") if label_names else ("predictions", "label")
    raise MedsegError(
        f"the {named} name their structures ({format_names(names)}), but the {unnamed}s have only values; name those "
        f"with --{unnamed}-map '1={names[0]},…' or with --bundle, or compare stored values with --bundle none"
    )


def _select_requested(names: Sequence[str], requested: Sequence[str]) -> list[str]:
    if unknown := [name for name in requested if not _select_names(names, [name])]:
        raise MedsegError(f"--structures must be among {format_names(names)}, got {unknown[0]}")
    return _select_names(names, requested)


def _select_predicted(pairs: Sequence[Pair], names: Sequence[str], options: StructureOptions) -> list[str]:
    """Return the `names` that the predictions name, or all of them if the predictions have only values."""
    predicted_names = _list_predicted_structures(pairs, options)
    if not predicted_names or are_placeholders(names):
        return list(names)
    if common := _select_names(names, predicted_names):
        return common
    raise MedsegError(
        f"the predictions have the structures {format_names(predicted_names)}, and none of {format_names(names)}; "
        f"rename them with --prediction-map '{predicted_names[0]}={names[0]},…'"
    )


def select_structures(
    pairing: Pairing, arguments: Mapping[str, Any], options: StructureOptions
) -> tuple[Pairing, Arguments]:
    """Complete the arguments of `Scoring`.

    Args:
        pairing: the labels and predictions. Mostly, only their headers are read.
        arguments: from the bundle, if there is one, and from the command line.
        options: the user's maps and selection.

    Returns:
        The pairing with the structures that no prediction names, and the arguments.
    """
    if "labels" not in arguments:
        pairing, definition = _define_without_bundle(pairing, options)
        arguments = {**definition, **arguments}
    arguments = {**arguments, "label_map": options.label_map, "prediction_map": options.prediction_map}
    if "labels" not in arguments:
        return pairing, arguments | {"structures": options.structures}
    names = arguments["labels"][1:]
    has_these_names = all(list(pair.value_names.values()) in ([], list(names)) for pair in pairing.pairs)
    if has_these_names or are_placeholders(names):  # Then the numbering applies, which is faster and has `mask_values`.
        pairing = _remove_record_names(pairing)
    predicted = _select_predicted(pairing.pairs, names, options)
    if options.structures:
        selected = _select_requested(list(arguments.get("regions") or names), options.structures)
        return pairing, arguments | {"structures": selected}
    if arguments.get("regions"):
        return pairing, arguments
    unpredicted = [name for name in names if name not in predicted]
    return replace(pairing, unpredicted_structures=unpredicted), arguments | {"structures": predicted}
