"""The commands that segment scans and report on the results."""

from typing import Any

from medseg_networks.bundle.registry import locate_bundle
from medseg_networks.cli.arguments import parse_flag, parse_integer, parse_number
from medseg_networks.errors import MedsegError
from medseg_networks.utils.files import expand_user_path


def predict(
    bundle: str,
    *inputs: str,
    output: str,
    format: str = "",
    structures: str = "",
    split_structures: str = "False",
    save_probabilities: str = "False",
    check_domain: str = "True",
    series: str = "",
    name_by: str = "",
    orientation: str = "",
    mpp: str = "",
    overwrite: str = "False",
    overlay: str = "",
    device: str = "",
    workers: str = "",
    scheduler: str = "",
) -> None:
    """Segment scans into OUTPUT/<case>_seg.nii.gz, and list them in cases.csv, volumes.csv and report.html.

    A slide gets <case>.geojson and <case>_seg.tif, with its counts in slides.csv.

    Args:
        bundle: A name from `medseg list`, or a bundle's directory.
        inputs: NIfTI, NRRD, MetaImage, DICOM, 2D image or slide files, zips of DICOM, or directories with them.
        output: The directory for the results. Several runs may share it, also at the same time.
        format: nifti (PNG for 2D images), or for DICOM input also dicom-seg or rtstruct.
        structures: The structures to keep, such as liver,spleen. By default all.
        split_structures: Also write each structure's binary mask, to OUTPUT/<case>_seg/<structure>.nii.gz.
        save_probabilities: Also write each structure's probabilities, to OUTPUT/<case>_seg/.
        check_domain: With --check-domain False, also segment scans that are unlike the training data.
        series: Segment only the DICOM series with these numbers or descriptions, separated by commas.
        name_by: For de-identified DICOM, name the cases by directory or by patient-id.
        orientation: For files whose header has none, the directions of their three axes, such as RAS or LPS.
        mpp: For slides and tiles, the µm per pixel. It overrides what their files state.
        overwrite: Segment finished cases again, and replace results that were edited or made by another model.
        overlay: A JSON or YAML file with options to merge into the bundle's inference.json.
        device: Such as cpu or cuda:1. By default CUDA if it is available.
        workers: The number of local worker processes. They are spread over the GPUs if there are several.
        scheduler: The address of a Dask scheduler whose workers segment the scans, such as tcp://head:8786.
    """
    from medseg_networks.bundle.prediction import predict_cohort

    if not inputs:
        raise MedsegError("no scans were given: medseg predict BUNDLE INPUT... --output DIR")
    options: dict[str, Any] = {
        "output_format": format,
        "structures": structures and structures.split(","),
        "split_structures": parse_flag("split-structures", split_structures),
        "save_probabilities": parse_flag("save-probabilities", save_probabilities),
        "series": series,
        "name_by": name_by,
        "orientation": orientation,
        "overwrite": parse_flag("overwrite", overwrite),
        "device": device,
        "scheduler": scheduler,
    }
    given = {name: value for name, value in options.items() if value}
    if not parse_flag("check-domain", check_domain):
        given["check_domain"] = False
    numbers: dict[str, Any] = {"mpp": parse_number("mpp", mpp), "workers": parse_integer("workers", workers)}
    predict_cohort(locate_bundle(bundle), inputs, output, overlay, **given, **numbers)


def report(directory: str) -> None:
    """Rebuild the tables and report.html of an output directory from its records. No scan is read.

    Args:
        directory: An output directory of `medseg predict`.
    """
    from medseg_networks.results.views import rebuild_views

    print(rebuild_views(expand_user_path(directory)))
