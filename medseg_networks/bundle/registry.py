"""The shipped bundles, and the resolution of a bundle argument to a directory."""

from pathlib import Path

from medseg_networks.bundle.archives import unpack_archive
from medseg_networks.bundle.presets.acdc import RLUNET_ACDC
from medseg_networks.bundle.presets.brats import RLUNET_BRATS
from medseg_networks.bundle.presets.busi import RLUNET_BUSI
from medseg_networks.bundle.presets.hubmap import CONVWIN_HUBMAP
from medseg_networks.bundle.presets.synapse import CONVWIN_SYNAPSE, RLUNET_SYNAPSE
from medseg_networks.errors import MedsegError

SHIPPED = {
    spec.name: spec
    for spec in (RLUNET_SYNAPSE, RLUNET_BRATS, CONVWIN_HUBMAP, RLUNET_ACDC, RLUNET_BUSI, CONVWIN_SYNAPSE)
}


def get_resource_directory(kind: str) -> Path:
    """Return the "bundles" or "apps" directory, which is inside the package in a wheel and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return (package if (package / kind).is_dir() else package.parent) / kind


def get_shipped_directory(name: str) -> Path:
    """Return the directory of the shipped bundle `name`."""
    return get_resource_directory("bundles") / name


def is_bundle(directory: Path) -> bool:
    """Return whether `directory` has an inference config."""
    return (directory / "configs" / "inference.json").is_file()


def locate_bundle(bundle: str) -> Path:
    """Resolve a bundle argument.

    Args:
        bundle: A shipped bundle's name, a directory, or a zip, which is unpacked into the user's cache. A bare shipped
            name always means the shipped bundle; `./name` means a directory.

    Returns:
        The bundle's absolute directory.
    """
    if bundle in SHIPPED:
        return get_shipped_directory(bundle)
    if bundle.lower().endswith(".zip") and Path(bundle).is_file():
        return unpack_archive(Path(bundle))
    if not is_bundle(Path(bundle)):
        raise MedsegError(
            f"{bundle}: not a bundle; give a directory with configs/inference.json, or one of {', '.join(SHIPPED)}"
        )
    return Path(bundle).resolve()
