"""Rebuilding the tables and the report of an output directory from its records."""

import logging
from collections.abc import Sequence
from pathlib import Path

from medseg_networks.errors import MedsegError
from medseg_networks.results import tables
from medseg_networks.results.cohort import Cohort
from medseg_networks.results.records import Row
from medseg_networks.results.report import get_report_path, render_report
from medseg_networks.results.store import PARTS_DIRECTORY, ResultStore, read_json, write_json
from medseg_networks.utils.files import write_file

logger = logging.getLogger(__name__)

VOLUME_TABLES: Sequence[tables.Table] = (tables.VOLUMES, tables.CARDIAC)
SLIDE_TABLES: Sequence[tables.Table] = (tables.SLIDES, tables.OBJECTS, tables.RLE)


def check_views_replaceable(directory: Path, result_tables: Sequence[tables.Table]) -> None:
    """Raise `MedsegError` if the report, cases.csv or one of `result_tables` would replace an unrelated file."""
    get_report_path(directory)
    for table in (tables.CASES, *result_tables):
        tables.read_cells(directory, table)


def write_views(store: ResultStore) -> None:
    """Rebuild the tables and the report under the store's lock, so that they cover every process's records."""
    digests_path = store.state_directory / "tables.json"
    with store.create_lock():
        cohort = Cohort(store)
        digests = read_json(digests_path) or {}
        # A table that has lost its last row is emptied.
        known_tables = (*VOLUME_TABLES, *SLIDE_TABLES)
        rows: dict[tables.Table, list[Row]] = {table: [] for table in known_tables if table.name in digests}
        rows |= cohort.table_rows
        if tables.VOLUMES in rows and (store.directory / tables.CARDIAC.name).exists():
            rows.setdefault(tables.CARDIAC, [])
        report_path = get_report_path(store.directory)
        for table, table_rows in rows.items():
            digests[table.name] = tables.write_table(store.directory, table, table_rows, digests.get(table.name))
            write_json(digests_path, digests)
        write_file(report_path, render_report(cohort).encode(errors="replace"))
    logger.info("wrote %s", ", ".join([*sorted(table.name for table in rows), report_path.name]))


def rebuild_views(directory: Path) -> Path:
    """Rebuild the tables and the report of an existing output directory.

    Args:
        directory: an output directory of `predict`, of any release since 0.2.0.

    Returns:
        The path of the report.
    """
    if not (directory / PARTS_DIRECTORY).is_dir():
        raise MedsegError(f"{directory}: has no {PARTS_DIRECTORY}/; give an output directory of medseg predict")
    write_views(ResultStore(directory))
    return get_report_path(directory)
