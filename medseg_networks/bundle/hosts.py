"""Starting the apps for MONAI Label and MONAI Deploy, each of which runs in a separate environment."""

import json
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import Distribution, PackageNotFoundError, distribution
from pathlib import Path
from typing import Any, NoReturn

from medseg_networks.bundle.configs.syntax import escape_values
from medseg_networks.bundle.registry import get_resource_directory, locate_bundle
from medseg_networks.bundle.training_directory import IGNORE_RUN_FILES
from medseg_networks.errors import MedsegError
from medseg_networks.io.slides.names import SLIDE_SUFFIXES

STUDY_SUFFIXES = (".nii.gz", ".nii", ".nrrd", ".mha", *SLIDE_SUFFIXES, ".xml")
WORKSPACE_MARKER = ".medseg_label"


def _require_distribution(package: str, host: str) -> Distribution:
    try:
        return distribution(package)
    except PackageNotFoundError:
        raise MedsegError(
            f"{package} is not installed in this environment; `make install-{host}` creates one that has it, from the "
            f"requirements in {get_resource_directory('apps') / host}"
        ) from None


def _exec_python(arguments: Sequence[object], **variables: str) -> NoReturn:
    sys.stdout.flush()
    os.execve(sys.executable, [sys.executable, *map(str, arguments)], os.environ | variables)


def _extend_search_path(variable: str, directory: object) -> str:
    """Return the value of the environment variable with `directory` prepended."""
    return os.pathsep.join(filter(None, [str(directory), os.environ.get(variable)]))


def _prepare_workspace(workspace: Path) -> None:
    if workspace.exists() and any(workspace.iterdir()) and not (workspace / WORKSPACE_MARKER).exists():
        raise MedsegError(f"{workspace}: exists and was not created by `medseg label`; give another --workspace")
    workspace.mkdir(mode=0o700, parents=True, exist_ok=True)
    (workspace / WORKSPACE_MARKER).touch()
    shutil.copytree(get_resource_directory("apps") / "label", workspace, dirs_exist_ok=True)


def _prepare_served_bundle(bundle: str, workspace: Path) -> Path:
    """Return the directory to serve. Label trains a bundle in place, so a shipped or zipped one is copied, once."""
    directory = locate_bundle(bundle)
    if not (directory / "models/model.pt").is_file():
        raise MedsegError(f"{bundle}: has no weights yet; train it first")
    if Path(bundle).resolve() == directory:
        return directory
    copy = workspace / "model" / directory.name
    if not copy.exists():
        temporary_copy = copy.with_name(f".{copy.name}")
        shutil.copytree(directory, temporary_copy, ignore=IGNORE_RUN_FILES, dirs_exist_ok=True)
        temporary_copy.rename(copy)
    return copy


def serve_label(
    bundles: Sequence[str], studies: Path, workspace: Path, port: int, options: Mapping[str, Any]
) -> NoReturn:
    """Replace this process with MONAI Label's server, listening on the loopback interface.

    Args:
        bundles: Shipped names, directories or zips.
        studies: The directory of scans.
        workspace: The directory for the app, its logs and the copies of bundles.
        port: The TCP port.
        options: Config overrides for the bundles that have these options. None keeps a bundle's value.
    """
    _require_distribution("monailabel", "label")
    if not studies.is_dir():
        raise MedsegError(f"{studies}: no such directory; check the path")
    if len({locate_bundle(bundle).name for bundle in bundles}) < len(bundles):
        raise MedsegError("two bundles have the same directory name, which Label uses as the model's name; rename one")
    workspace = workspace.resolve()
    _prepare_workspace(workspace)
    directories = [_prepare_served_bundle(bundle, workspace) for bundle in bundles]
    for directory in directories:
        print(f"{directory.name} is served from, and fine-tuned in, {directory}")
    settings = {
        "bundles": {directory.name: str(directory) for directory in directories},
        "options": {name: escape_values(value) for name, value in options.items() if value is not None},
    }
    _exec_python(
        [
            *("-m", "monailabel.main", "start_server", "--app", workspace, "--studies", studies.resolve()),
            *("--host", "127.0.0.1", "--port", port, "--uvicorn_app", "lib.server:app"),
            *("--conf", "medseg", json.dumps(settings)),
        ],
        PYTHONPATH=_extend_search_path("PYTHONPATH", workspace),
        MONAI_LABEL_DATASTORE_FILE_EXT=json.dumps([f"*{suffix}" for suffix in sorted(STUDY_SUFFIXES, key=len)]),
        MONAI_LABEL_SESSION_PATH=str(workspace / "sessions"),
        MONAI_LABEL_TRACKING_ENABLED="false",
    )


def run_deploy(bundle: str, study: Path, output: Path, options: Mapping[str, Any]) -> NoReturn:
    """Replace this process with the MONAI Deploy app.

    Args:
        bundle: A shipped name, a directory or a zip.
        study: A directory or zip of DICOM files.
        output: The directory for the DICOM SEG files.
        options: Overrides of the bundle's `inference.json`.
    """
    # Holoscan links to the CUDA runtime even on a CPU, and pip installs that outside the loader's search path.
    cuda_libraries = _require_distribution("monai-deploy-app-sdk", "deploy").locate_file("nvidia/cu13/lib")
    if not study.exists():
        raise MedsegError(f"{study}: no such file or directory; check the path")
    paths = ("--input", study.resolve(), "--output", output.resolve(), "--model", locate_bundle(bundle))
    _exec_python(
        [get_resource_directory("apps") / "deploy", *paths],
        LD_LIBRARY_PATH=_extend_search_path("LD_LIBRARY_PATH", cuda_libraries),
        MEDSEG_OPTIONS=json.dumps(options),
        HOLOSCAN_LOG_LEVEL="WARN",
    )
