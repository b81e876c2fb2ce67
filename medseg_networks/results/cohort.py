"""The current content of a result store, and the rows of its tables."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from statistics import fmean

from medseg_networks.io.formats import get_natural_sort_key
from medseg_networks.io.volume import format_dimensions
from medseg_networks.results import tables
from medseg_networks.results.cardiac import find_hearts
from medseg_networks.results.earlier_releases import is_earlier_record
from medseg_networks.results.measurements import mark_not_found
from medseg_networks.results.records import SEGMENTED, Record, Row, is_slide_record
from medseg_networks.results.store import ResultStore, read_json

EDITED_FLAG = "the mask was edited after it was measured"


def _select_current_records(store: ResultStore) -> list[Record]:
    """Return the complete records. Release 0.5.0 could list one input under two names; the newer one is taken."""
    ids = store.read_names()
    records = [record for record in store.iter_records() if store.is_complete(record)]
    current = [record for record in records if not is_earlier_record(record)]
    earlier = [record for record in records if is_earlier_record(record)]
    earlier.sort(key=lambda record: store.get_record_path(record["case"]).stat().st_mtime_ns)
    by_input = {tuple(record["input"].get("files") or [record["case"]]): record for record in earlier + current}
    earlier = [record for record in by_input.values() if is_earlier_record(record)]
    for record in earlier:
        if not is_slide_record(record):
            record["sizes"] = [row if row["voxels"] else mark_not_found(row) for row in record["sizes"]]
    return [
        {"status": SEGMENTED, "flags": [], **record, "id": ids.get(record["case"], record.get("id", record["case"]))}
        for record in current + earlier
    ]


def compute_case_confidence(record: Record) -> float | None:
    """Return the mean confidence of the structures that were found in a case, if it has any."""
    values = [row["confidence"] for row in record.get("sizes", ()) if row.get("confidence") is not None]
    return round(fmean(values), 3) if values else None


def _build_case_row(record: Record) -> Row:
    source = record["input"]
    return {
        **{key: record.get(key) for key in ("case", "status", "reason", "bundle", "bundle_version", "id", "frames")},
        "domain_distance": record.get("domain_distance"),
        "flags": "; ".join(record.get("flags", ())),
        "confidence": compute_case_confidence(record),
        "input": "; ".join(source.get("files", ())) or source.get("name"),
        "mask": next(iter(record.get("outputs", ())), None),
        "modality": source.get("modality") or record.get("modality"),
        "shape": "x".join(map(str, record.get("shape", ()))),
        "spacing_mm": format_dimensions(record.get("spacing_mm") or ()).replace("×", "x"),
        "study_uid": source.get("study_instance_uid"),
        "series_uid": "; ".join(source.get("series_instance_uids", ())),
        "series_number": "; ".join(source.get("series_numbers", ())),
        "repairs": "; ".join(record.get("repairs", ())),
    }


class Cohort:
    """A snapshot of every record in a store.

    Attributes:
        segmented: the records of the segmented cases, with the flags that depend on other records or on files.
        records: those and the records of skipped and rejected inputs, sorted by name.
        hearts: the rows of cardiac.csv.
    """

    def __init__(self, store: ResultStore) -> None:
        self.store = store
        self.segmented = sorted(_select_current_records(store), key=self._get_sort_key)
        ids = {record["id"] for record in self.segmented}
        unsegmented = [record for record in store.iter_unsegmented_records() if record["id"] not in ids]
        self.records = sorted(self.segmented + unsegmented, key=self._get_sort_key)
        self.hearts = list(self._compute_cardiac_rows())
        for record in self.segmented:
            if store.find_edited_files(record, trust_timestamps=True):
                record["flags"].append(EDITED_FLAG)

    @staticmethod
    def _get_sort_key(record: Record) -> list[str | int]:
        return get_natural_sort_key(record["case"])

    def _compute_cardiac_rows(self) -> Iterator[Row]:
        for heart in find_hearts([record for record in self.segmented if not is_slide_record(record)]):
            if not heart.fault:
                yield heart.compute_function()
                continue
            for record in {phase.record["case"]: phase.record for phase in heart.phases}.values():
                record["flags"].append(f"no cardiac function is given, as {heart.fault}")

    @cached_property
    def table_rows(self) -> dict[tables.Table, list[Row]]:
        """The rows of each table that has any."""
        rows: dict[tables.Table, list[Row]] = defaultdict(list)
        rows[tables.CASES] += map(_build_case_row, self.records)
        for record in self.segmented:
            name = record["case"]
            sizes = [{"case": name, "bundle": record["bundle"], **row} for row in record["sizes"]]
            rows[tables.SLIDES if is_slide_record(record) else tables.VOLUMES] += sizes
            if is_slide_record(record) and (part := read_json(self.store.get_part_path(name))):
                rows[tables.OBJECTS] += [{"case": name, **row} for row in part["objects"]]
                if part["rle"] is not None:
                    rows[tables.RLE].append({"id": name, "predicted": part["rle"]})
        if self.hearts:
            rows[tables.CARDIAC] = self.hearts
        return dict(rows)
