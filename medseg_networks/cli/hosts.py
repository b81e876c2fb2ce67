"""The commands that start MONAI Label and MONAI Deploy."""

from pathlib import Path

from medseg_networks.cli.arguments import parse_flag, parse_integer, parse_names, parse_number
from medseg_networks.errors import MedsegError


def _parse_check_domain(value: str) -> dict[str, bool]:
    """Return the config override. By default there is none, so that the bundle's own value applies."""
    return {} if parse_flag("check-domain", value) else {"check_domain": False}


def label(
    *bundles: str,
    studies: str,
    workspace: str = "medseg_label",
    port: str = "8000",
    sequence_order: str = "",
    mpp: str = "",
    check_domain: str = "True",
) -> None:
    """Serve bundles in MONAI Label on 127.0.0.1, to 3D Slicer or QuPath. It requires `make install-label`.

    Args:
        bundles: Names from `medseg list`, bundle directories or zips.
        studies: The directory with the scans. Submitted labels go to its labels/final.
        workspace: The directory for the server's logs, and for the copies of shipped bundles that it fine-tunes.
        port: The port to listen on.
        sequence_order: For bundles with several channels, their order in the 4D files, such as t1,t1ce,t2,flair.
        mpp: For slides and tiles, the µm per pixel, overriding the value in their files.
        check_domain: With --check-domain False, also segment scans that are unlike the training data.
    """
    from medseg_networks.bundle.hosts import serve_label

    if not bundles:
        raise MedsegError("no bundle was given: medseg label BUNDLE... --studies DIR")
    options = {
        "sequence_order": parse_names(sequence_order) or None,
        "mpp": parse_number("mpp", mpp),
        **_parse_check_domain(check_domain),
    }
    serve_label(bundles, Path(studies), Path(workspace), parse_integer("port", port) or 8000, options)


def deploy(bundle: str, study: str, *, output: str, check_domain: str = "True") -> None:
    """Run a bundle in the MONAI Deploy app: a DICOM SEG for each series that fits. It requires `make install-deploy`.

    Args:
        bundle: A name from `medseg list`, a bundle directory or a zip.
        study: A directory or zip of DICOM files.
        output: The directory for the results.
        check_domain: With --check-domain False, also segment scans that are unlike the training data.
    """
    from medseg_networks.bundle.hosts import run_deploy

    run_deploy(bundle, Path(study), Path(output), _parse_check_domain(check_domain))
