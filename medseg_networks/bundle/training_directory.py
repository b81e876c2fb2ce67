"""The copy of a bundle that `medseg train` works on."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from medseg_networks.bundle.registry import SHIPPED, is_bundle, locate_bundle
from medseg_networks.errors import MedsegError
from medseg_networks.training.paths import get_initial_path
from medseg_networks.utils.files import translate_disk_errors, write_file

IGNORE_RUN_FILES = shutil.ignore_patterns("runs", "eval", "previous", "resume", "folds", "initial")
WEIGHTS = Path("models", "model.pt")


def _check_destination(source: Path, destination: Path) -> None:
    if is_bundle(destination):
        raise MedsegError(
            f"{destination}: is a bundle already; add --resume, give this directory as BUNDLE, or give another --output"
        )
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise MedsegError(f"{destination}: exists and is not empty; give another --output")
    if destination.is_relative_to(source):
        raise MedsegError(f"{destination}: is inside the bundle; give another --output")


def _copy_bundle(source: Path, destination: Path) -> None:
    """The weights go to `initial/`, so that they cannot be taken for the result of a run that was killed.

    Permissions are not copied, as the source may be installed read-only.
    """
    weights = source / WEIGHTS
    copies = {weights: get_initial_path(destination / WEIGHTS)} if weights.is_file() else {}
    for directory, directory_names, file_names in source.walk(follow_symlinks=True):
        ignored = IGNORE_RUN_FILES(directory, directory_names)
        directory_names[:] = [name for name in directory_names if name not in ignored]
        for name in file_names:
            copies.setdefault(directory / name, destination / directory.relative_to(source) / name)
    # inference.json makes the directory a bundle, so it is written last.
    for path in sorted(copies, key=lambda path: path.name == "inference.json"):
        write_file(copies[path], path.read_bytes(), durable=False)


def _list_weights_files(bundle: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in bundle.rglob("*.pt")}


def _remove_copy(directory: Path, names: set[str], keeps_directory: bool) -> None:
    """Remove the entries that copying and training created. Other files, such as a job's log, stay."""
    for path in (directory / name for name in names | {"runs", "models"}):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    if not keeps_directory and not any(directory.iterdir()):
        directory.rmdir()


@contextmanager
def prepare_training_directory(bundle: str, output: Path | None, resume: bool = False) -> Iterator[Path]:
    """Yield the directory to train in. A new copy is removed again if the run fails before it saves any weights.

    Args:
        bundle: a directory, which is trained in place unless `output` is given, or a shipped name or a zip, which is
            copied.
        output: the directory of the copy. By default `<name>_trained`.
        resume: whether to use the copy that an earlier run made.
    """
    source = locate_bundle(bundle)
    if output is None and bundle not in SHIPPED and Path(bundle).is_dir():
        yield source
        return
    destination = (output or Path(f"{source.name}_trained")).resolve()
    if resume and is_bundle(destination):
        yield destination
        return
    _check_destination(source, destination)
    existed = destination.exists()
    try:
        with translate_disk_errors(destination):
            (destination / "configs").mkdir(parents=True)  # Of two concurrent commands, only one succeeds.
    except FileExistsError:
        raise MedsegError(f"{destination}: another training is creating it; give another --output") from None
    copied_weights = None
    try:
        _copy_bundle(source, destination)
        copied_weights = _list_weights_files(destination)
        yield destination
    except BaseException:
        is_shared = len(list(destination.glob("runs/*"))) > 1  # with a concurrent run of another fold
        if not is_shared and copied_weights in (None, _list_weights_files(destination)):
            _remove_copy(destination, {path.name for path in source.iterdir()}, keeps_directory=existed)
        raise
