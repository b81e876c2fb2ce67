"""Deriving a task's labels from all label files of a data set."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from medseg_networks.errors import MedsegError
from medseg_networks.io.annotations.definition import LabelDeclaration, LabelDefinition
from medseg_networks.io.annotations.mask_images import WHITE, WHITE_VALUES, format_color
from medseg_networks.io.annotations.names import (
    BACKGROUND_NAME,
    IGNORE_NAME,
    are_placeholders,
    deduplicate_names,
    is_structure_name,
    normalize_name,
)
from medseg_networks.io.annotations.numbering import MAX_LABEL_VALUE
from medseg_networks.io.annotations.source import LabelSource
from medseg_networks.io.annotations.value_counts import ValueCounts, count_label_values, needs_color_decoding
from medseg_networks.io.formats import get_natural_sort_key, get_stem
from medseg_networks.utils.constants import IGNORE_LABEL
from medseg_networks.utils.resources import get_cpu_count

MAX_READ_THREADS = 4
MAX_UNNAMED_IMAGE_LABELS = 32
MAX_STRUCTURES = IGNORE_LABEL - 1
MIN_VOID_NEIGHBOUR_FRACTION = 0.02  # Beside fewer pixels of other values, 255 is the structure and those are noise.


def _read_sources[T](read: Callable[[LabelSource], list[T]], sources: Sequence[LabelSource]) -> list[list[T]]:
    """Return `read` of each source. One that cannot be read gives nothing, and is reported when its case is read."""

    def read_or_skip(source: LabelSource) -> list[T]:
        try:
            return read(source)
        except MedsegError:
            return []

    with ThreadPoolExecutor(min(MAX_READ_THREADS, get_cpu_count())) as pool:
        return list(pool.map(read_or_skip, sources))


def _define_by_value(names: Mapping[int, str], by_color: bool = False) -> LabelDefinition:
    """Return the definition for the `names` of stored values. A nonzero background makes 0 the unlabelled value."""
    names = dict(sorted(names.items()))
    format_key = format_color if by_color else str
    definition = LabelDefinition([BACKGROUND_NAME, *deduplicate_names(names[value] for value in names if value)])
    indices = definition.create_reader().indices if len(definition.labels) <= IGNORE_LABEL else {}
    table = {value: indices.get(normalize_name(name), 0) for value, name in names.items() if value}
    if 0 in table.values() and not by_color:
        table[0] = IGNORE_LABEL
    values_by_index = {index: value for value, index in reversed(table.items())}
    values = [values_by_index.get(index, 0) for index in range(1, len(definition.labels))]
    definition.stored_values = [format_key(value) for value in values]
    if by_color or any(value != index or index == IGNORE_LABEL for value, index in table.items()):
        definition.value_table = {format_key(value): index for value, index in table.items()}
    if not by_color and values != list(range(1, len(values) + 1)):
        definition.mask_values = (0, *values)
    return definition


def _define_by_declaration(declaration: LabelDeclaration, found: Sequence[str]) -> LabelDefinition:
    """Structures that are `found` in the files but are not declared get the next values."""
    declared = set(map(normalize_name, declaration.names.values()))
    others = [name for name in found if normalize_name(name) not in declared]
    definition = _define_by_value({**declaration.names, **dict(enumerate(others, max(declaration.names) + 1))})
    for region, values in declaration.regions.items():
        indices = {definition.value_table.get(str(value), value) for value in values}
        definition.regions[region] = tuple(sorted(indices))
    return definition


def _define_by_name(found: Sequence[str], given: Sequence[str]) -> LabelDefinition:
    """`given` selects among the `found` structures or, if those are placeholders, renames them in order."""
    if are_placeholders(found):
        found = sorted(found, key=get_natural_sort_key)
    definition = LabelDefinition([BACKGROUND_NAME, *deduplicate_names(given or found)])
    selected = set(map(normalize_name, definition.labels))
    others = [name for name in found if normalize_name(name) not in selected]
    if len(others) < len(found):
        definition.name_table = dict.fromkeys(others, 0)
    elif are_placeholders(found) and len(found) == len(given):
        indices = definition.create_reader().indices
        definition.name_table = {old: indices[normalize_name(new)] for old, new in zip(found, given, strict=True)}
    return definition


def _is_void(files: Sequence[Counter[float]]) -> bool:
    """Return whether 255 accompanies small indices, as the void borders of Pascal VOC's convention do."""
    with_white = [counts for counts in files if WHITE in counts]
    others = sum(
        (Counter({value: counts[value] for value in counts if 0 < value != WHITE}) for counts in files), Counter()
    )
    if not with_white or not others or max(others) > MAX_UNNAMED_IMAGE_LABELS:
        return False
    accompanied_count = sum(bool(counts.keys() & others.keys()) for counts in with_white)
    white_area = sum(counts[WHITE] for counts in with_white)
    return accompanied_count > len(with_white) / 2 and others.total() > MIN_VOID_NEIGHBOUR_FRACTION * white_area


def _is_binary(files: Sequence[ValueCounts]) -> bool:
    """Return whether each file is a mask image of white or of 1 on black."""
    return all(file.colors and len(+file.values - Counter({0: file.values[0]})) <= 1 for file in files) and all(
        value in (0, 1, *WHITE_VALUES) for file in files for value in file.values
    )


def _name_values(values: Sequence[int], given: Sequence[str], by_color: bool) -> dict[int, str]:
    """`given` names the `values` in ascending order or, if it has another length, the values from 1 on."""
    if not given:
        return {value: f"label {index if by_color else value}" for index, value in enumerate(values, 1)}
    keys = values if by_color or len(given) == len(values) else range(1, len(given) + 1)
    return dict(zip(keys, given, strict=False))


def _define_by_counts(files: Sequence[ValueCounts], given: Sequence[str], keep_values: bool) -> LabelDefinition:
    by_color = needs_color_decoding(files)
    if files and not by_color and len(given) <= 1 and _is_binary(files):
        return _define_by_value({1: given[0] if given else "label 1"})
    counts = [file.colors if by_color else file.values for file in files]
    totals: Counter[float] = Counter()
    for file_counts in counts:
        totals.update(file_counts)
    values = [int(value) for value in sorted(totals) if by_color or (0 <= value <= MAX_LABEL_VALUE and value % 1 == 0)]
    background = int(totals.most_common(1)[0][0]) if by_color and 0 not in totals else 0
    values = [value for value in values if value != background]
    names = {background: BACKGROUND_NAME}
    warnings = []
    if len(given) != len(values) and not by_color and _is_void(counts):
        if any(file.colors for file in files):
            values.remove(WHITE)
            names[WHITE] = IGNORE_NAME
            warnings.append("the value 255 appears to be a void border, so it is ignored; --labels can name it instead")
        else:
            warnings.append("the value 255 is a structure; if it marks void voxels, name it ignore in --labels")
    if keep_values and not (given or by_color) and max(values, default=0) <= MAX_UNNAMED_IMAGE_LABELS:
        values = list(range(1, max(values, default=0) + 1))
    definition = _define_by_value(names | _name_values(values, given, by_color), by_color)
    definition.warnings += warnings
    if not given and len(values) > MAX_UNNAMED_IMAGE_LABELS and any(file.colors for file in files):
        definition.errors.append(
            f"its masks have {len(values)} values, as smoothed or numbered objects do; save them with one value for "
            "each structure, or name them all with --labels"
        )
    return definition


def _get_common_structure(sources: Sequence[LabelSource]) -> str:
    """Return the name of the structure after which every label file is named, such as `segmentations/liver.nii`."""
    stems = {get_stem(file) for source in sources for file in source.files}
    image_stems = {get_stem(source.image) for source in sources if source.image}
    is_in_directory = all(source.files[0].parent.name.casefold().startswith("seg") for source in sources)
    return stems.pop() if len(stems) == 1 and is_in_directory and stems.isdisjoint(image_stems) else ""


def _find_unnamed_label_map(sources: Sequence[LabelSource]) -> Path | None:
    flags = _read_sources(lambda source: [source.has_grid and not source.segment_files], sources)
    return next((source.files[0] for source, flag in zip(sources, flags, strict=True) if any(flag)), None)


def _are_numbered_objects(sources: Sequence[LabelSource], names: Sequence[Sequence[str]]) -> bool:
    """Numbered mask files are structures only if every case has the same two or more. Otherwise they are objects."""
    structures = [name for source in sources for name in source.file_structures]
    is_numbered = bool(structures) and all(name.startswith("mask ") for name in structures)
    return is_numbered and (len({tuple(sorted(case_names)) for case_names in names}) > 1 or len(names[0]) < 2)


def survey_labels(
    sources: Sequence[LabelSource],
    names: Sequence[str] = (),
    declaration: LabelDeclaration | None = None,
    is_slide: bool = False,
) -> LabelDefinition:
    """Derive a data set's labels.

    Args:
        sources: the label of each case.
        names: the user's names. They select among named structures, or name the nonzero values in ascending order.
        declaration: what the data set's `dataset.json` states.
        is_slide: whether the sources label slides, whose predicted masks always store the label indices.

    Returns:
        The labels and their mapping. Files that do not fit it are rejected when they are read.
    """
    names_by_source = _read_sources(LabelSource.list_names, sources)
    if _are_numbered_objects(sources, names_by_source):
        names_by_source = [[] for _ in sources]
    found = deduplicate_names(name for case_names in names_by_source for name in case_names)
    if declaration and declaration.names and not names:
        definition = _define_by_declaration(declaration, found)
    elif found and not (names and are_placeholders(found) and len(names) < len(found) and not are_placeholders(names)):
        definition = _define_by_name(found, names)
        if not names and len(found) > 1 and (label_map := _find_unnamed_label_map(sources)):
            definition.errors.append(
                f"its labels name their structures, but {label_map} has only values; state the order of those with "
                f"--labels, such as {','.join(found)}"
            )
    else:
        names_by_source = [[] for _ in sources]
        counts = _read_sources(partial(count_label_values, is_slide=is_slide), sources)
        definition = _define_by_counts([file for files in counts for file in files], names, is_slide)
        if definition.labels[1:] == ["label 1"] and is_structure_name(structure := _get_common_structure(sources)):
            definition.labels[1] = structure
    pairs = zip(sources, names_by_source, strict=True)
    if merged := [source for source, case_names in pairs if len(source.files) > 1 and not case_names]:
        definition.warnings.append(
            f"{len(merged)} case(s) have up to {max(len(source.files) for source in merged)} mask files, which are "
            "merged; to keep them apart, name each file after its structure"
        )
    if len(definition.labels) - 1 > MAX_STRUCTURES and not definition.errors:
        definition.errors.append(f"has {len(definition.labels) - 1} structures, but the limit is {MAX_STRUCTURES}")
    return definition
