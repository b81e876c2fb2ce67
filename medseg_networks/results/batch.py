"""One run's access to the result store: which cases it may segment, and what it records about them."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from filelock import BaseFileLock

from medseg_networks.datasets.case import Case, FailedInput
from medseg_networks.datasets.discovery import Discovery
from medseg_networks.errors import MedsegError, check_flags
from medseg_networks.io.dicom.series import Series
from medseg_networks.io.formats import FilePath, compute_content_digest
from medseg_networks.io.masks import find_generated_masks
from medseg_networks.results.earlier_releases import is_earlier_record
from medseg_networks.results.identity import (
    Input,
    compute_case_ids,
    compute_input_id,
    describe_input,
    get_source,
    hash_text,
    locate_source,
    resolve_directory,
)
from medseg_networks.results.naming import assign_names
from medseg_networks.results.records import REJECTED, SEGMENTED, SKIPPED, Record, Row, format_model, list_output_files
from medseg_networks.results.report import write_preview
from medseg_networks.results.settings import RunSettings
from medseg_networks.results.store import ResultStore, write_json
from medseg_networks.results.tables import Table
from medseg_networks.results.views import SLIDE_TABLES, VOLUME_TABLES, check_views_replaceable, write_views
from medseg_networks.utils.files import expand_user_path

logger = logging.getLogger(__name__)

OUTDATED_FLAG = "the input has changed since it was segmented"
OVERWRITE_HINT = "pass --overwrite to replace it, or use another output directory"


@dataclass(frozen=True)
class CaseDescription:
    """What a kind of pipeline stores about a segmented case.

    Attributes:
        entries: its entries in the record.
        preview: its views and legend for the report.
        part: the table cells that are too large for the record.
    """

    entries: Row
    preview: Row
    part: Row


def describe_quality(data: Mapping[str, Any]) -> Row:
    """Return a record's entries from quality control, given the output of the postprocessing."""
    quality = data.get("quality")
    distance = quality and quality.domain_distance
    return {"flags": list(quality.flags) if quality else [], "domain_distance": distance and round(float(distance), 3)}


@dataclass
class _Claim:
    """The exclusive right to write one case. `previous` is the record that the store held for it."""

    lock: BaseFileLock
    previous: Record | None = None
    input_digest: bytes = b""


class Batch(ABC):
    """Implements the `Results` protocol of `CaseEvaluator` on a `ResultStore`.

    Args:
        output_dir: the output directory. Other processes may write to it at the same time.
        bundle_root: the bundle's directory.
        weights: the path of its weights.
        labels: the name of each label.
        config: the running config. Without one, results cannot be compared, and are always replaced.
        overwrite: whether to segment every case again, and replace results that were edited or made otherwise.

    Attributes:
        finished: the records of this run's cases that are segmented, now or earlier, by id.
    """

    tables: ClassVar[Sequence[Table]]

    def __init__(
        self,
        output_dir: FilePath,
        bundle_root: FilePath,
        weights: FilePath,
        labels: Sequence[str],
        config: Mapping[str, Any] | None = None,
        overwrite: bool = False,
    ) -> None:
        check_flags(overwrite=overwrite)
        self.store = ResultStore(expand_user_path(output_dir))
        self.settings = RunSettings(expand_user_path(bundle_root), expand_user_path(weights), config or {})
        self.labels = labels
        self.overwrite = overwrite or not config
        self.finished: dict[str, Record] = {}
        self._ids: list[str] = []
        inputs = (config or {}).get("dataset_dir") or []
        entries = inputs if isinstance(inputs, list) else [inputs]
        self._roots = sorted({resolve_directory(expand_user_path(entry).absolute()) for entry in entries})
        self._scope = hash_text([str(root) for root in self._roots])
        self._claims: dict[str, _Claim] = {}

    @property
    def records(self) -> list[Record]:
        """The values of `finished`, in the order of discovery."""
        return [self.finished[case_id] for case_id in self._ids if case_id in self.finished]

    @abstractmethod
    def describe_geometry(self, case: Case, image: Any) -> Row:
        """Return a record's "shape" and "spacing_mm" where they are known. `image` is the preprocessed scan or None."""

    @abstractmethod
    def describe_case(self, case: Case, data: Mapping[str, Any]) -> CaseDescription:
        """Measure and render a case, given the output of the postprocessing."""

    def register_inputs(self, discovery: Discovery) -> list[Case]:
        """Record the inputs that are not to be segmented, and name those that are.

        Returns:
            Each case of `discovery`, with its name in the store and with its id as `identity`.
        """
        self._check_directory()
        self.finished = {}
        self._ids = ids = compute_case_ids(discovery.cases)
        cases = dict(zip(ids, discovery.cases, strict=True))
        with self.store.create_lock():
            names = assign_names(self.store, cases, self.settings)
            self._remove_stale_records(keep=set(ids))
            stored_names = {case_id: name for name, case_id in self.store.read_names().items()}
        for skipped in discovery.skipped:
            self._write_unsegmented(skipped, compute_input_id(skipped, self._scope), SKIPPED, skipped.reason)
        for failed in discovery.failed:
            self._add_discovery_failure(failed, stored_names)
        return [replace(cases[case_id], name=names[case_id], identity=case_id) for case_id in ids]

    def _check_directory(self) -> None:
        check_views_replaceable(self.store.directory, self.tables)
        other_table = next(kind[0] for kind in (VOLUME_TABLES, SLIDE_TABLES) if kind != self.tables)
        if self.store.parts_directory.exists() and (self.store.directory / other_table.name).exists():
            raise MedsegError(
                f"the output directory holds {other_table.name}, and cannot hold the results of both slides and "
                "volumes; use another output directory"
            )

    def _remove_stale_records(self, keep: set[str]) -> None:
        """Delete the skips and failures of earlier runs under this run's paths. Those that persist are added again."""
        searched = {self._scope, *map(hash_text, self._roots)}
        for record in list(self.store.iter_unsegmented_records()):
            if record["id"] not in keep and not searched.isdisjoint(record["locations"]):
                self.store.get_unsegmented_path(record["id"]).unlink(missing_ok=True)

    def _write_unsegmented(self, item: Input, case_id: str, status: str, reason: str, **geometry: Any) -> None:
        source = get_source(item)
        location = locate_source(source) if source else Path(os.path.commonpath(self._roots or [Path()]))
        record = {
            "case": Path(item.name).name if Path(item.name).is_absolute() else item.name,
            "id": case_id,
            "status": status,
            "reason": reason,
            **self.settings.bundle,
            "input": describe_input(item),
            **geometry,
            "locations": [self._scope, *map(hash_text, (location, *location.parents))],
        }
        write_json(self.store.get_unsegmented_path(case_id), record)

    def _add_discovery_failure(self, failed: FailedInput, stored_names: Mapping[str, str]) -> None:
        case_id = compute_input_id(failed, self._scope)
        self._write_unsegmented(failed, case_id, REJECTED, failed.reason)
        if case_id in stored_names:
            with self.store.create_lock(case_id):
                previous = self.store.read_record(stored_names[case_id])
                if previous and not (
                    failed.source and self._has_input(previous, compute_content_digest(failed.source))
                ):
                    self._invalidate_record(previous)

    def _has_input(self, record: Record, input_digest: bytes) -> bool:
        """Return whether a record was made from the input with this digest, or counts as such."""
        if is_earlier_record(record):  # Its key cannot distinguish a changed input from other options.
            return not self.overwrite or self.settings.matches_earlier_record(record, input_digest)
        return record["input_sha256"] == input_digest.hex()

    def _invalidate_record(self, record: Record) -> None:
        """Remove the result of an input that has changed, or flag it if it may not be removed unasked."""
        if self.overwrite or not self._find_conflict(record):
            self.store.remove_case(record)
        elif OUTDATED_FLAG not in (flags := record.get("flags", [])):
            self.store.write_record({**record, "flags": [*flags, OUTDATED_FLAG]})

    def _find_conflict(self, record: Record) -> str:
        """Return why a stored result may not be replaced without `overwrite`, or "" if it may."""
        if not any((self.store.directory / name).exists() for name in list_output_files(record)):
            return ""
        if record["weights_sha256"] != self.settings.model["weights_sha256"]:
            return f"its result was made by other weights, those of {format_model(record)}"
        if is_earlier_record(record):
            return f"its result was made by release {record['medseg_networks']}, from other files or with other options"
        if record["settings_sha256"] != self.settings.digest:
            return "its result was made with other options"
        if edited := self.store.find_edited_files(record):
            return f"{edited[0]} has been edited since it was written"
        return ""

    def claim_case(self, case: Case) -> bool:
        """Lock a case until `release_case`, and return whether it is to be segmented.

        Raises:
            MedsegError: if that would replace an edited result, or one of other weights or options.
        """
        assert case.image is not None
        claim = _Claim(self.store.create_lock(case.identity))
        claim.lock.acquire()
        self._claims[case.identity] = claim
        claim.input_digest = compute_content_digest(case.image)
        claim.previous = self.store.read_record(case.name)
        record_path = self.store.get_record_path(case.name)
        if claim.previous is None and record_path.exists() and record_path.stat().st_size:
            raise MedsegError(
                f"{record_path.name}: exists and is not a record; move it, or use another output directory"
            )
        if self.overwrite or self.store.get_marker_path(case.identity).exists():
            return True
        if claim.previous is None:
            if masks := find_generated_masks(self.store.directory, case.name):
                raise MedsegError(f"{case.name}: {masks[0].name} exists without a record; {OVERWRITE_HINT}")
            return True
        if self._is_finished(claim.previous, claim.input_digest):
            self.finished[case.identity] = self._update_record(claim.previous, case)
            return False
        if conflict := self._find_conflict(claim.previous):
            raise MedsegError(f"{case.name}: {conflict}; {OVERWRITE_HINT}")
        return True

    def _is_finished(self, record: Record, input_digest: bytes) -> bool:
        if not self.store.is_complete(record):
            return False
        if is_earlier_record(record):
            return self.settings.matches_earlier_record(record, input_digest)
        return record["key"] == self.settings.compute_key(input_digest)

    def _update_record(self, record: Record, case: Case) -> Record:
        """Return a finished case's record, updated if its input was moved or has been restored."""
        if is_earlier_record(record):
            if record["weights_sha256"] != self.settings.model["weights_sha256"]:
                logger.warning("%s: the result of %s is kept; --overwrite replaces it", case.name, format_model(record))
            # Earlier releases took some dynamic series for cardiac cycles.
            updated = {**record, "heartbeat": case.image.heartbeat} if isinstance(case.image, Series) else record
        else:
            flags = [flag for flag in record["flags"] if flag != OUTDATED_FLAG]
            updated = {**record, "id": case.identity, "input": describe_input(case), "flags": flags}
        if updated != record:
            self.store.write_record(updated)
        return updated

    def mark_incomplete(self, case: Case) -> None:
        """Mark a claimed case as incomplete, so that the run after a kill writes it again."""
        marker = self.store.get_marker_path(case.identity)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()

    def add_result(self, case: Case, data: Mapping[str, Any], seconds: Mapping[str, float]) -> None:
        """Record a claimed case, given the output of the postprocessing and the duration of each step."""
        claim = self._claims[case.identity]
        description = self.describe_case(case, data)
        outputs = [Path(file).relative_to(self.store.directory).as_posix() for file in data["saved"]]
        record = {
            "case": case.name,
            "id": case.identity,
            "status": SEGMENTED,
            **self.settings.model,
            "input": describe_input(case),
            "labels": list(self.labels),
            **description.entries,
            "outputs": outputs,
            "files": self._prune_previous_files(claim, outputs)
            | {name: self.store.describe_file(name) for name in outputs},
            "seconds": {step: round(duration, 3) for step, duration in seconds.items()},
            "input_sha256": claim.input_digest.hex(),
            "settings_sha256": self.settings.digest,
            "key": self.settings.compute_key(claim.input_digest),
        }
        write_preview(self.store, case.name, description.preview)
        write_json(self.store.get_part_path(case.name), description.part)
        self.store.write_record(record)
        self.store.get_unsegmented_path(case.identity).unlink(missing_ok=True)
        self.store.get_marker_path(case.identity).unlink(missing_ok=True)
        self.finished[case.identity] = record

    def _prune_previous_files(self, claim: _Claim, outputs: Sequence[str]) -> Row:
        """Return the previous record's "files" that still hold, such as a mask in another format. Delete the others."""
        previous = claim.previous
        if previous is None:
            return {}
        if previous.get("settings_sha256") == self.settings.digest and self._has_input(previous, claim.input_digest):
            return dict(previous["files"])
        for name in list_output_files(previous):
            if name not in outputs:
                self.store.remove_output(name)
        return {}

    def add_failure(self, case: Case, reason: str, image: Any = None) -> str:
        """Record why a case was not segmented. A previous result stays only if its input is unchanged.

        Args:
            case: the case.
            reason: the error message.
            image: the preprocessed scan, if it was read.

        Returns:
            `reason` without the path of the output directory, which may name a patient.
        """
        reason = reason.replace(f"{self.store.directory}{os.sep}", "")
        claim = self._claims.get(case.identity)
        if claim and claim.previous:
            self.store.get_marker_path(case.identity).unlink(missing_ok=True)
            if not self._has_input(claim.previous, claim.input_digest):
                self._invalidate_record(claim.previous)
        geometry = self.describe_geometry(case, image)
        self._write_unsegmented(case, case.identity, REJECTED, reason.removeprefix(f"{case.name}: "), **geometry)
        return reason

    def release_case(self, case: Case) -> None:
        """Unlock a case, if it is claimed."""
        if claim := self._claims.pop(case.identity, None):
            claim.lock.release()

    def write_views(self) -> None:
        """Rebuild the tables and the report from the records of all runs."""
        write_views(self.store)
