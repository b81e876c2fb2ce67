"""The `series` option, which selects DICOM series by number, description or UID."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from medseg_networks.errors import MedsegError
from medseg_networks.io.dicom.frames import Frame

SeriesSelection = int | str | Sequence[int | str] | None


def parse_selection(series: SeriesSelection) -> list[str]:
    """Return the terms of the `series` option. Text is split at commas. None gives no terms, which selects all."""
    if series is None:
        return []
    if isinstance(series, str):
        series = [term.strip() for term in series.split(",")]
    terms = list(series) if isinstance(series, list | tuple) else [series]
    if not terms or any(
        isinstance(term, bool) or not isinstance(term, int | float | str) or term == "" for term in terms
    ):
        raise MedsegError(f"series must be a series number, description or UID, or a list of them, got {series!r}")
    return [str(term) for term in terms]


def is_selected(frames: Sequence[Frame], terms: Sequence[str]) -> bool:
    """Return whether any of the `terms` matches the series of any of the `frames`.

    An integer matches the series number. Other text matches the UID, or any part of the description in any letter
    case, and may contain the wildcards * and ?.
    """
    for number, description, uid in {(frame.series_number, frame.description, frame.series) for frame in frames}:
        for term in terms:
            pattern = f"*{term.casefold().replace('[', '[[]')}*"
            if term.isdecimal():
                if str(int(term)) == number:
                    return True
            elif term == uid or fnmatchcase(description.casefold(), pattern):
                return True
    return not terms
