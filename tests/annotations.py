"""Small scans, and their labels in the formats that annotation tools write."""

import json

import nibabel as nib
import numpy as np
import pydicom
from PIL import Image

from medseg_networks.io.volume import LPS_TO_RAS
from tests import dicom
from tests.helpers import save_nifti

SHAPE = (32, 30, 12)
AFFINE = nib.affines.from_matvec(np.diag([-4.0, -4, 5]), [60, 50, 0])
IMAGE_SHAPE = (48, 64)


def make_box(*ranges, shape=SHAPE):
    mask = np.zeros(shape, bool)
    mask[tuple(slice(*bounds) for bounds in ranges)] = True
    return mask


LIVER = make_box((6, 16), (10, 20), (2, 10))  # 800 voxels
SPLEEN = make_box((20, 26), (12, 18), (4, 8))  # 144 voxels
TUMOUR = make_box((8, 12), (12, 16), (4, 7))  # 48 voxels inside the liver
ORGANS = (LIVER + 2 * SPLEEN).astype(np.uint8)
LESION = make_box((10, 30), (8, 28), shape=IMAGE_SHAPE)  # 400 pixels
CYST = make_box((34, 44), (36, 56), shape=IMAGE_SHAPE)  # 200 pixels


def make_ct(seed):
    noise = np.random.default_rng(seed).integers(0, 40, SHAPE)
    return (np.where(ORGANS, 80, -1000) + noise).astype(np.int16)


def save_ct(path, seed):
    return save_nifti(path, make_ct(seed), AFFINE)


def save_mask(path, mask, dtype=np.uint8):
    return save_nifti(path, mask.astype(dtype), AFFINE)


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def save_photo(path, seed):
    return save_image(path, (100 * LESION + np.random.default_rng(seed).integers(0, 99, IMAGE_SHAPE)).astype(np.uint8))


def make_palette_image(indices, colors):
    image = Image.fromarray(indices.astype(np.uint8))
    palette = np.zeros((256, 3), np.uint8)
    palette[list(colors)] = list(colors.values())
    image.putpalette(palette.tobytes())
    return image


def save_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def save_slicer_file(path, segments, affine=AFFINE, crop=False):
    """Write a `.seg.nrrd` as Slicer's documentation describes it. A segment is (name, mask, layer, value)."""
    layers = np.zeros((1 + max(segment[2] for segment in segments), *segments[0][1].shape), np.uint8)
    fields = []
    for index, (name, mask, layer, value) in enumerate(segments):
        layers[layer][mask] = value
        fields += [
            f"Segment{index}_{key}:={text}" for key, text in {"Name": name, "Layer": layer, "LabelValue": value}.items()
        ]
    corner = np.zeros(3)
    if crop:
        voxels = np.argwhere(layers.any(0))
        corner = voxels.min(0)
        layers = layers[(slice(None), *map(slice, corner, voxels.max(0) + 1))]
    lps = LPS_TO_RAS @ affine @ nib.affines.from_matvec(np.eye(3), corner)
    *directions, origin = (f"({','.join(map(repr, column.tolist()))})" for column in lps[:3].T)
    has_layers = len(layers) > 1
    header = [
        "NRRD0004",
        "type: uint8",
        f"dimension: {3 + has_layers}",
        "space: left-posterior-superior",
        f"sizes: {' '.join(map(str, layers.shape[not has_layers :]))}",
        f"space directions: {'none ' * has_layers}{' '.join(directions)}",
        f"kinds: {'list ' * has_layers}domain domain domain",
        "encoding: raw",
        f"space origin: {origin}",
        *fields,
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("\n".join([*header, "", ""]).encode() + layers.tobytes("F"))
    return path


def make_box_contours(x_range, y_range, z_indices):
    """Return a rectangle in voxel indices on each slice. Its edges are halfway between voxel centres."""
    left, right = np.subtract(x_range, 0.5)
    top, bottom = np.subtract(y_range, 0.5)
    return [[(left, top, z), (right, top, z), (right, bottom, z), (left, bottom, z)] for z in z_indices]


def save_rtstruct(path, contours_by_name, affine=AFFINE, series_uid=None):
    """Write contours that are given in voxel indices. A contour of one point is a POINT."""
    references = [dicom.make_dataset(SeriesInstanceUID=series_uid)] if series_uid else []
    structure_set = dicom.make_dataset(
        SOPClassUID=pydicom.uid.RTStructureSetStorage,
        SOPInstanceUID=pydicom.uid.generate_uid(),
        SeriesInstanceUID=pydicom.uid.generate_uid(),
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[
            dicom.make_dataset(RTReferencedStudySequence=[dicom.make_dataset(RTReferencedSeriesSequence=references)])
        ],
        StructureSetROISequence=[],
        ROIContourSequence=[],
    )
    for number, (name, contours) in enumerate(contours_by_name.items(), 7):
        items = [
            dicom.make_dataset(
                ContourGeometricType="CLOSED_PLANAR" if len(points) > 1 else "POINT",
                ContourData=nib.affines.apply_affine(LPS_TO_RAS @ affine, points).round(4).ravel().tolist(),
            )
            for points in contours
        ]
        structure_set.StructureSetROISequence.append(dicom.make_dataset(ROINumber=number, ROIName=name))
        structure_set.ROIContourSequence.insert(
            0, dicom.make_dataset(ReferencedROINumber=number, ContourSequence=items)
        )
    structure_set.save_as(path, implicit_vr=True, little_endian=True, enforce_file_format=True)
    return path


def save_rt_study(directory, seed, **tags):
    """Write a CT series with an RTSTRUCT of the liver and the spleen."""
    slices = dicom.make_slices(make_ct(seed), AFFINE, "CT", RescaleSlope=1, RescaleIntercept=0, **tags)
    dicom.write_files(directory, slices)
    contours = {
        "liver": make_box_contours((6, 16), (10, 20), range(2, 10)),
        "spleen": make_box_contours((20, 26), (12, 18), range(4, 8)),
    }
    return save_rtstruct(directory / "RS.dcm", contours, series_uid=slices[0].SeriesInstanceUID)


def make_labelme_file(shapes):
    """Return the content of a LabelMe file. A shape is (label, shape type, points)."""
    items = [{"label": label, "shape_type": shape_type, "points": points} for label, shape_type, points in shapes]
    return {"shapes": items, "imagePath": "a.png", "imageHeight": IMAGE_SHAPE[0], "imageWidth": IMAGE_SHAPE[1]}


def make_coco_file(file_names, segmentations):
    """Return the content of a COCO file in which each image has the `segmentations`, by category."""
    images = [
        {"id": index, "file_name": name, "height": IMAGE_SHAPE[0], "width": IMAGE_SHAPE[1]}
        for index, name in enumerate(file_names)
    ]
    annotations = [
        {"image_id": image["id"], "category_id": 10 - index, "segmentation": segmentation}
        for image in images
        for index, segmentation in enumerate(segmentations.values())
    ]
    categories = [{"id": 10 - index, "name": name} for index, name in enumerate(segmentations)]
    return {"images": images, "annotations": annotations, "categories": categories}
