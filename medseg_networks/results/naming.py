"""Assigning each input the name under which its files are stored. An assigned name never changes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from medseg_networks.datasets.case import Case
from medseg_networks.io.dicom.series import Series
from medseg_networks.io.formats import compute_content_digest
from medseg_networks.results.earlier_releases import get_earlier_model, is_earlier_record
from medseg_networks.results.identity import describe_input, hash_text, locate_source, resolve_directory
from medseg_networks.results.records import Record, Row
from medseg_networks.results.settings import RunSettings
from medseg_networks.results.store import ResultStore

MAX_NAME_DEPTH = 4  # The number of an input's parent directories that a name may include.


def _get_signature(description: Row) -> tuple[str, ...]:
    """Return what an input keeps when it is moved: its file names, or its series UIDs."""
    names = (Path(file).name for file in description.get("files", ()))
    return (*names, *description.get("series_instance_uids", ()))


def _resolve_files(description: Row) -> tuple[Path, ...]:
    return tuple(resolve_directory(Path(file)) for file in description.get("files", ()))


def _is_in_directories(series: Series, directories: list[str]) -> bool:
    """Return whether a series is in one of an earlier record's "folders", where a path part may read "[hidden]"."""
    location = locate_source(series)
    for directory in map(Path, directories):
        pairs = zip(directory.parts, location.parts, strict=False)
        if all(recorded in (actual, "[hidden]") for recorded, actual in pairs):
            return True
    return False


class RecordMatcher:
    """Finds the record of an input whose id is new: the input was moved, or an earlier release segmented it.

    Args:
        records: the records that no input of this run has by its id.
        settings: the run's settings, by which an earlier release's key is verified.
    """

    def __init__(self, records: list[Record], settings: RunSettings) -> None:
        self._settings = settings
        self._by_files: dict[tuple[Path, ...], Record] = {}
        self._by_signature: dict[tuple[str, ...], list[Record]] = defaultdict(list)
        self._by_digest: dict[str, list[Record]] = defaultdict(list)
        self._earlier_models: dict[tuple[str, ...], set[tuple[str, ...]]] = defaultdict(set)
        for record in records:
            signature = _get_signature(record["input"])
            self._by_signature[signature].append(record)
            self._by_digest[record.get("input_sha256") or record.get("key", "")].append(record)
            if is_earlier_record(record):
                self._by_files[_resolve_files(record["input"])] = record
                self._earlier_models[signature].add(get_earlier_model(record))

    def iter_matches(self, case: Case) -> Iterator[Record]:
        """Yield the records that can be those of a case, the most certain first."""
        assert case.image is not None
        description = describe_input(Case(case.name, case.image))
        files = _resolve_files(description)
        if files and files in self._by_files:
            yield self._by_files[files]
        signature = _get_signature(description)
        if signature in self._by_signature or (case.private and () in self._by_signature):
            yield from (record for record in self._match_content(case, signature) if self._is_moved(record, files))
        if isinstance(case.image, Series) and all(signature):
            for record in filter(is_earlier_record, self._by_signature.get(signature, ())):
                has_same_digest = case.image.uid_digest in record["case"]
                if has_same_digest and _is_in_directories(case.image, record["input"]["folders"]):
                    yield record

    def _match_content(self, case: Case, signature: tuple[str, ...]) -> list[Record]:
        assert case.image is not None
        digest = compute_content_digest(case.image)
        keys = [digest.hex()]
        for model in self._earlier_models.get(signature, ()):
            keys += self._settings.compute_earlier_keys(model, digest)
        return [record for key in keys for record in self._by_digest.get(key, ())]

    @staticmethod
    def _is_moved(record: Record, files: tuple[Path, ...]) -> bool:
        """Return False for a copy that exists beside the original under another directory name: it is a new input."""
        recorded = _resolve_files(record["input"])
        return not recorded or not files or not recorded[0].exists() or recorded[0].parent.name == files[0].parent.name


def _iter_candidate_names(case: Case, case_id: str) -> Iterator[str]:
    """Yield the names that a case may take, in order of preference."""
    yield case.name
    if case.image is not None and not isinstance(case.image, Series):
        location = locate_source(case.image)
        directory = location if location.is_dir() else location.parent
        stem = PurePosixPath(case.name).name
        directory_names = () if case.private else directory.parts[1:]
        for depth in range(len(PurePosixPath(case.name).parts), min(MAX_NAME_DEPTH, len(directory_names)) + 1):
            yield "/".join([*directory_names[-depth:], stem])
        yield f"{hash_text(directory)[:8]}/{stem}"
    yield f"{case.name}_{case_id[:8]}"
    yield f"{case.name}_{case_id}"


def _is_other_record(store: ResultStore, name: str, case_id: str) -> bool:
    record = store.read_record(name)
    return record is not None and record.get("id") != case_id


def assign_names(store: ResultStore, cases: Mapping[str, Case], settings: RunSettings) -> dict[str, str]:
    """Give each case the name that it has in the store, or else the first of its candidate names that is free.

    Args:
        store: the output directory. The caller holds its lock.
        cases: the cases of a run, by id.
        settings: the settings of the run.

    Returns:
        The name of each case, by id.
    """
    stored_ids = store.read_names()
    names = {case_id: name for name, case_id in stored_ids.items()}
    if cases.keys() <= names.keys():
        return {case_id: names[case_id] for case_id in cases}

    records = {record["case"]: record for record in store.iter_records()}
    ids = {name: record["id"] for name, record in records.items() if "id" in record} | stored_ids
    names = {case_id: name for name, case_id in ids.items()}
    # Where release 0.5.0 listed one input under two names, the views show the newer record, so it is matched first.
    by_age = sorted(records.values(), key=lambda record: store.get_record_path(record["case"]).stat().st_mtime_ns)
    matcher = RecordMatcher([record for record in by_age if ids.get(record["case"]) not in cases], settings)
    taken = {name.casefold() for name in (*ids, *records)}  # Desktop file systems ignore letter case.
    for case_id, case in cases.items():
        if case_id in names:
            continue
        matches = (record["case"] for record in matcher.iter_matches(case) if ids.get(record["case"]) not in cases)
        free_names = (
            name
            for name in _iter_candidate_names(case, case_id)
            if name.casefold() not in taken and not _is_other_record(store, name, case_id)
        )
        name = next(matches, None) or next(free_names)
        names[case_id] = name
        ids[name] = case_id
        taken.add(name.casefold())
    store.write_names(ids)
    return {case_id: names[case_id] for case_id in cases}
