"""Replacing a table without losing a user's edits."""

import csv

import pytest

from medseg_networks.results.tables import VOLUMES, write_table
from tests.results.helpers import make_size, read_rows

ROWS = [{"case": case, **make_size("liver", volume)} for case, volume in (("=a", 1500.5), ("b", 1200.0))]
NEW_ROW = {"case": "0", **make_size("liver", 900.0)}


def save_with_notes(path, encoding="utf-8", delimiter=",", **changes):
    rows = [{"note": f"geprüft {row['case']}", **row, **changes} for row in reversed(read_rows(path))]
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    return path.read_bytes()


@pytest.mark.parametrize(("encoding", "delimiter"), [("utf-8", ","), ("utf-8-sig", ";"), ("utf-16", "\t")])
def test_added_column_stays_with_its_rows(tmp_path, encoding, delimiter):
    digest = write_table(tmp_path, VOLUMES, ROWS, None)
    save_with_notes(tmp_path / "volumes.csv", encoding, delimiter)
    for _ in range(2):
        digest = write_table(tmp_path, VOLUMES, [NEW_ROW, *ROWS], digest)
    assert [row["note"] for row in read_rows(tmp_path / "volumes.csv")] == ["", "geprüft '=a", "geprüft b"]
    assert [path.name for path in tmp_path.iterdir()] == ["volumes.csv"]


@pytest.mark.parametrize(("changes", "rows"), [({"volume_ml": "7"}, ROWS), ({}, ROWS[:1])])
def test_edit_that_cannot_be_merged_is_backed_up(tmp_path, changes, rows):
    digest = write_table(tmp_path, VOLUMES, ROWS, None)
    edited = save_with_notes(tmp_path / "volumes.csv", **changes)
    write_table(tmp_path, VOLUMES, rows, digest)
    assert (tmp_path / "volumes.backup-1.csv").read_bytes() == edited
    assert read_rows(tmp_path / "volumes.csv")[0]["volume_ml"] == "1500.5"
