"""Keeping patients' identities out of case names and messages.

Exports name their directories and files after the patient, in spellings that cannot be matched against the headers.
So no path in an export is shown, and no free text from a header or from a library's message is quoted.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from medseg_networks.errors import MedsegError
from medseg_networks.io.diagnostics import capture_log_messages, suppress_thread_warnings

PYDICOM_LOGGERS = ("pydicom", "pydicom.pixels.decoders.base", "pydicom.pixels.utils")
SAFE_SUFFIX = re.compile(
    r"\.(nii(\.gz)?|(seg\.)?nrrd|nhdr|mh[ad]|dcm|zip|png|jpe?g|(ome\.)?tiff?|svs|gif|json|csv)$", re.IGNORECASE
)
PATH_END = re.compile(r"[:;,] |$", re.MULTILINE)


@contextmanager
def suppress_pydicom_messages() -> Iterator[None]:
    """Drop pydicom's warnings and log records in the calling thread: they quote header values and paths."""
    with suppress_thread_warnings(), capture_log_messages(*PYDICOM_LOGGERS):
        yield


def compute_digest(*values: object) -> str:
    """Return the hexadecimal SHA-256 digest of the values' text."""
    return hashlib.sha256(os.fsencode(" ".join(map(str, values)))).hexdigest()


def make_pseudonym(path: Path) -> str:
    """Return a stable substitute for `path` that contains only a digest and a known file suffix."""
    suffix = SAFE_SUFFIX.search(path.name)
    kind = "directory" if os.path.isdir(path) else "file"
    return f"{kind}_{compute_digest(os.path.abspath(path))[:8]}{suffix[0].lower() if suffix else ''}"


class PrivatePaths:
    """The paths that may identify a patient.

    Args:
        roots: files, and directories with everything under them.
    """

    def __init__(self, roots: Iterable[Path] = ()) -> None:
        roots = list(roots)
        self._roots = {Path(os.path.abspath(root)) for root in roots}
        spellings = {str(root) for root in (*roots, *self._roots) if root.name}
        self._pattern = re.compile(rf"(?<![\w/])({'|'.join(map(re.escape, sorted(spellings, key=len))) or '(?!)'})")

    def is_private(self, path: str | Path) -> bool:
        """Return whether `path` is one of the roots or lies under one."""
        absolute = Path(os.path.abspath(path))
        return not self._roots.isdisjoint((absolute, *absolute.parents))

    def describe(self, path: str | Path) -> str:
        """Return `path` as a message may show it: unchanged or, if it is private, as a pseudonym."""
        return make_pseudonym(Path(path)) if self.is_private(path) else str(path)

    def redact(self, message: str) -> str:
        """Return `message` with each private path replaced by its pseudonym."""
        parts = []
        while match := self._pattern.search(message):
            end = _find_path_end(message, match.start(), match.end())
            parts += [message[: match.start()], self.describe(message[match.start() : end])]
            message = message[end:]
        return "".join(parts) + message

    @contextmanager
    def redact_errors(self) -> Iterator[None]:
        """Redact the message of a `MedsegError` that is raised in the context, and drop its causes."""
        try:
            yield
        except MedsegError as error:
            if (message := self.redact(str(error))) != str(error):
                raise type(error)(message) from None
            raise


def _find_path_end(message: str, start: int, root_end: int) -> int:
    """Return the end of the longest existing path at `start`, extended to the end of the clause if the path goes on."""
    ends = range(len(message), root_end, -1)
    end = next((end for end in ends if os.path.lexists(message[start:end])), root_end)
    is_incomplete = message[end - 1] == os.sep or message[end : end + 1].isalnum()
    if is_incomplete and (clause_end := PATH_END.search(message, end)):
        return clause_end.start()
    return end
