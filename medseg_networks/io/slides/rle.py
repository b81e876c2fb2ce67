"""Kaggle's run-length encoding: pairs of a first pixel and a length, counted down the columns from 1."""

from functools import lru_cache
from pathlib import Path

import numpy as np

from medseg_networks.errors import MedsegError
from medseg_networks.io.runs import Runs, merge_runs
from medseg_networks.io.slides.slide import Shape
from medseg_networks.io.tables import read_table

LABELLED = ("encoding", "rle")
PREDICTED = ("predicted",)
TRUNCATED_CELL_LENGTHS = range(32750, 32768)  # Excel truncates a cell to this many characters.


def encode_runs(runs: Runs) -> str:
    """Return `runs` as text. Runs that continue in the next column are joined."""
    first_indices = np.flatnonzero(runs.starts != np.concatenate([[-1], runs.stops[:-1]]))
    starts = runs.starts[first_indices]
    stops = runs.stops[np.roll(first_indices, -1) - 1]
    return " ".join(map(str, np.column_stack([starts + 1, stops - starts]).ravel().tolist()))


def decode_runs(text: str, shape: Shape, source: str) -> Runs:
    """Parse the `text` of a slide of `shape`. `source` is what an error calls it."""
    try:
        starts, lengths = np.array(text.split(), np.int64).reshape(-1, 2).T
    except (ValueError, OverflowError) as error:
        raise MedsegError(f"{source}: is not pairs of whole numbers; take the table as it was downloaded") from error
    if len(starts) and (starts.min() < 1 or lengths.min() < 0 or (starts + lengths).max() - 1 > shape[0] * shape[1]):
        raise MedsegError(
            f"{source}: has runs outside {shape[1]}×{shape[0]} pixels; give the slide that it was made for"
        )
    return merge_runs(shape, starts - 1, starts - 1 + lengths)


def read_encodings(table: Path, columns: tuple[str, ...] = LABELLED) -> dict[str, str]:
    """Return the runs by slide from a CSV file that has `id` and one of the `columns`. Any other file has none."""
    status = table.stat()
    return _read_encodings(table, columns, status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=2)
def _read_encodings(table: Path, columns: tuple[str, ...], *_version: int) -> dict[str, str]:
    encodings: dict[str, str] = {}
    rows = read_table(table, lambda header: "id" in header and not set(columns).isdisjoint(header))
    texts = [next(row[column] for column in columns if column in row) for row in rows]
    if sum(len(text) in TRUNCATED_CELL_LENGTHS for text in texts) > len(texts) / 2:
        raise MedsegError(f"{table}: a spreadsheet has truncated its long cells; take the table as it was downloaded")
    for row, text in zip(rows, texts, strict=True):
        encodings[row["id"]] = f"{encodings.get(row['id'], '')} {text}"
    return encodings
