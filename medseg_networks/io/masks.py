"""The names and formats of the files that a scan's mask is written to."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from medseg_networks.errors import MedsegError, check_choice
from medseg_networks.io import nifti, raster, transunet
from medseg_networks.io.dicom.results import Result, is_generated_dicom
from medseg_networks.io.dicom.series import Series
from medseg_networks.io.formats import ITK, NIFTI, RASTER, TIFF_STACK, get_format, read_geometry
from medseg_networks.io.runs import to_label_map
from medseg_networks.io.slides import geojson
from medseg_networks.io.slides import masks as slide_masks
from medseg_networks.io.slides.names import PHOTO_SUFFIXES, has_suffix
from medseg_networks.io.slides.tracing import SlidePrediction
from medseg_networks.utils.files import write_atomically

MASK_SUFFIX = "_seg"
SIGNATURE = "medseg-networks mask"  # Stored in each file's header, it marks the file as generated.
NATIVE = "nifti"  # A 2D image gets a PNG file in this format.
DICOM_SUFFIXES = {"dicom-seg": f"{MASK_SUFFIX}.dcm", "rtstruct": "_rtstruct.dcm"}
PROBABILITY_SCALE = 255

Source = Path | Series


def check_format(output_format: str, source: Source | None = None) -> None:
    """Raise `MedsegError` if `output_format` is unknown, or cannot be written for `source`."""
    check_choice("the output format", output_format, (NATIVE, *DICOM_SUFFIXES))
    if isinstance(source, Path) and output_format != NATIVE:
        raise MedsegError(f"{source}: {output_format} refers to the scan's DICOM images; give those, or write {NATIVE}")
    if isinstance(source, Series) and output_format == "rtstruct" and source.first.modality == "US":
        raise MedsegError(f"{source}: ultrasound has no position in the patient, which rtstruct needs; write dicom-seg")


def _get_native_suffix(source: Source) -> str:
    if isinstance(source, Series):
        is_2d_image = source.first.modality == "US" and len(source.phases) == 1
    else:
        is_2d_image = get_format(source) == RASTER
    return ".png" if is_2d_image else ".nii.gz"


def get_mask_path(output_dir: Path, case: str, source: Source) -> Path:
    """Return the path of a case's label map."""
    return output_dir / f"{case}{MASK_SUFFIX}{_get_native_suffix(source)}"


def get_structure_path(output_dir: Path, case: str, source: Source, stem: str) -> Path:
    """Return the path of one structure's mask or probabilities, in the directory `<case>_seg`."""
    return output_dir / f"{case}{MASK_SUFFIX}" / f"{stem}{_get_native_suffix(source)}"


def get_contours_path(output_dir: Path, case: str) -> Path:
    """Return the path of a slide's GeoJSON file."""
    return output_dir / f"{case}.geojson"


def is_generated_mask(path: Path) -> bool:
    """Return whether this package wrote an existing file, according to its header."""
    if path.suffix == ".dcm":
        return is_generated_dicom(path)
    if path.suffix == ".geojson":
        return geojson.is_generated_geojson(path)
    reader = slide_masks if path.suffix == ".tif" else {RASTER: raster, NIFTI: nifti}.get(get_format(path) or "")
    return reader is not None and reader.read_signature(path) == SIGNATURE


def find_generated_masks(output_dir: Path, case: str) -> list[Path]:
    """Return the masks and contours of a case's name that this package wrote, in any format."""
    endings = [*(MASK_SUFFIX + suffix for suffix in (".nii.gz", ".png", ".tif")), *DICOM_SUFFIXES.values(), ".geojson"]
    paths = (output_dir / f"{case}{ending}" for ending in endings)
    return [path for path in paths if path.is_file() and is_generated_mask(path)]


def _check_replaceable(path: Path) -> None:
    """Protect a file of the same name that this package did not write: BraTS names its labels `<case>_seg`."""
    if path.exists() and not is_generated_mask(path):
        raise MedsegError(f"{path}: exists and is not a generated mask; move it, or use another output directory")


def _check_on_grid(mask: np.ndarray, shape: Sequence[int], source: Source) -> None:
    if mask.shape[:3] != tuple(shape):
        raise MedsegError(f"{source}: a mask of shape {mask.shape} is not on its grid; undo every spatial transform")


def _build_header(mask: np.ndarray, source: Source) -> nifti.Header:
    if isinstance(source, Series):
        _check_on_grid(mask, source.shape, source)
        return nifti.create_header(mask.shape, source.affine)
    if get_format(source) in (ITK, TIFF_STACK):
        shape, affine = read_geometry(source)
        _check_on_grid(mask, shape, source)
        return nifti.create_header(mask.shape, affine)
    if get_format(source) == NIFTI:
        header = nifti.copy_header(mask.shape, source)
        _check_on_grid(mask, (*header.get_data_shape(), 1, 1)[:3], source)
        return header
    return nifti.create_header(mask.shape, transunet.AFFINE)


def write_mask(path: Path, mask: np.ndarray, source: Source) -> None:
    """Write a label map with the geometry of its scan. Only a generated file is replaced.

    Args:
        path: a `.nii.gz` or `.png` file.
        mask: the labels, (X, Y, Z) or (X, Y, Z, frames).
        source: the scan's series or first file.
    """
    _check_replaceable(path)
    with write_atomically(path) as temporary_path:
        if path.suffix == ".png":
            raster.write_raster_mask(temporary_path, mask, SIGNATURE)
        else:
            nifti.write_nifti_mask(temporary_path, mask, _build_header(mask, source), SIGNATURE)


def write_probabilities(path: Path, probabilities: np.ndarray, source: Source) -> None:
    """Write one structure's probabilities with the geometry of its scan. Only a generated file is replaced.

    Args:
        path: a `.nii.gz` file, whose header scales the values to 0…1, or a greyscale `.png` file.
        probabilities: uint8 (X, Y, Z) or (X, Y, Z, frames), in which `PROBABILITY_SCALE` stands for 1.
        source: the scan's series or first file.
    """
    _check_replaceable(path)
    with write_atomically(path) as temporary_path:
        if path.suffix == ".png":
            metadata = PngInfo()
            metadata.add_text("Software", SIGNATURE)
            Image.fromarray(probabilities[:, :, 0].T).save(temporary_path, pnginfo=metadata)
        else:
            header = _build_header(probabilities, source)
            nifti.write_nifti_mask(temporary_path, probabilities, header, SIGNATURE, slope=1 / PROBABILITY_SCALE)


def write_dicom(
    output_dir: Path, case: str, mask: np.ndarray, series: Series, output_format: str, labels: Sequence[str], model: str
) -> list[Path]:
    """Write a DICOM SEG or an RT structure set for each phase of a series.

    Args:
        output_dir: the output directory.
        case: the case's name.
        mask: the labels, (X, Y, Z) or (X, Y, Z, phases).
        series: the scan.
        output_format: "dicom-seg" or "rtstruct".
        labels: the name of each label.
        model: the name of the algorithm.

    Returns:
        The paths of the files.
    """
    if output_format == "dicom-seg":
        from medseg_networks.io.dicom.seg import write_seg as write  # MONAI Label's environment cannot import it.
    else:
        from medseg_networks.io.dicom.rtstruct import write_rtstruct as write
    _check_on_grid(mask, series.shape, series)
    is_cine = len(series.phases) > 1
    paths = []
    for phase in range(len(series.phases)):
        stem = f"{case}_phase{phase + 1:03}" if is_cine else case
        path = output_dir / f"{stem}{DICOM_SUFFIXES[output_format]}"
        _check_replaceable(path)
        with write_atomically(path) as temporary_path:
            write(temporary_path, mask[..., phase] if is_cine else mask, Result(series, phase, labels, model))
        paths.append(path)
    return paths


def write_slide_prediction(
    output_dir: Path, case: str, prediction: SlidePrediction, labels: Sequence[str]
) -> list[Path]:
    """Write a slide's contours and its mask, or neither. The mask is a pyramidal TIFF, or a PNG for a PNG or JPEG.

    Args:
        output_dir: the output directory.
        case: the case's name.
        prediction: the slide's contours.
        labels: the name of each label.

    Returns:
        The paths of the contours and of the mask.
    """
    slide = prediction.slide
    assert slide.mpp
    is_photo = has_suffix(Path(slide.source), PHOTO_SUFFIXES)
    paths = [get_contours_path(output_dir, case), output_dir / f"{case}{MASK_SUFFIX}{'.png' if is_photo else '.tif'}"]
    for path in paths:
        _check_replaceable(path)
    with write_atomically(paths[0]) as contours_path, write_atomically(paths[1]) as mask_path:
        contours_path.write_bytes(geojson.serialize_geojson(prediction.contours, labels, slide).encode())
        if is_photo:
            raster.write_raster_mask(mask_path, to_label_map(prediction.mask, slide.shape).T[..., None], SIGNATURE)
        else:
            slide_masks.write_pyramid(mask_path, prediction.mask, slide.mpp, SIGNATURE)
    return paths
