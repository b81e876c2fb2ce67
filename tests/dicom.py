"""Writing volumes as DICOM, the way scanners do."""

from copy import deepcopy

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.valuerep import format_number_as_ds

PATIENT = {"PatientName": "Größmann^Zelda", "PatientID": "MRN-4471902", "PatientBirthDate": "19470328"}
IDENTIFIERS = ("ssmann", "ßmann", "zelda", "4471902", "19470328", "1947-03-28")
CLASSES = {"CT": uid.CTImageStorage, "MR": uid.MRImageStorage, "US": uid.UltrasoundImageStorage}
STUDY = {"StudyInstanceUID": "1.2.826.0.1.3680043.8.498.1", "FrameOfReferenceUID": "1.2.826.0.1.3680043.8.498.2"}


def make_dataset(**values):
    result = Dataset()
    for keyword, value in values.items():
        setattr(result, keyword, value)
    return result


def make_image(pixels, modality, colours="MONOCHROME2", **values):
    """`pixels` is (rows, columns), after any frames and before any colours."""
    result = make_dataset(
        SpecificCharacterSet="ISO_IR 192", SOPClassUID=CLASSES[modality], Modality=modality, **PATIENT, **STUDY
    )
    result.update(
        make_dataset(StudyDate="20260101", StudyTime="120000", StudyID="7", SeriesInstanceUID=uid.generate_uid())
    )
    result.file_meta = FileMetaDataset(make_dataset(TransferSyntaxUID=uid.ExplicitVRLittleEndian))
    result.set_pixel_data(np.ascontiguousarray(pixels), colours, 8 * pixels.itemsize)
    result.update(make_dataset(**values))
    return result


def format_decimals(values):
    return [format_number_as_ds(float(value)) for value in values]


def make_slices(voxels, affine, modality="MR", **values):
    """Return a file for each slice of (columns, rows, slices), whose `affine` is to RAS."""
    lps = np.diag([-1, -1, 1, 1]) @ affine
    spacing = np.linalg.norm(lps[:3, :2], axis=0)
    values = {"SeriesInstanceUID": uid.generate_uid(), "SeriesNumber": 3, **values}
    geometry = {
        "ImageOrientationPatient": format_decimals((lps[:3, :2] / spacing).T.ravel()),
        "PixelSpacing": format_decimals(spacing[::-1]),
    }
    return [
        make_image(
            voxels[:, :, k].T,
            modality,
            ImagePositionPatient=format_decimals((lps @ [0, 0, k, 1])[:3]),
            **geometry,
            **values,
        )
        for k in range(voxels.shape[2])
    ]


def make_cine(voxels, affine, series_per_slice=False):
    """By phase and then by slice, the files of (columns, rows, slices, phases). Each slice has its own heart rate."""
    series = [uid.generate_uid() for _ in range(voxels.shape[2])]
    phases = [make_slices(voxels[..., phase], affine) for phase in range(voxels.shape[3])]
    for phase, files in enumerate(phases):
        for slice_index, file in enumerate(files):
            file.SeriesInstanceUID = series[slice_index * series_per_slice]
            file.TriggerTime = phase * (40 + 9 * slice_index)
    return [file for files in phases for file in files]


def make_enhanced_file(files):
    """Return single-frame files as one multi-frame file."""
    first = files[0]
    classes = {"MR": uid.EnhancedMRImageStorage, "CT": uid.EnhancedCTImageStorage}
    stored = np.stack([file.pixel_array for file in files])
    result = make_image(
        stored, first.Modality, SOPClassUID=classes[first.Modality], SeriesInstanceUID=first.SeriesInstanceUID
    )
    result.SharedFunctionalGroupsSequence = [
        make_dataset(
            PixelMeasuresSequence=[make_dataset(PixelSpacing=first.PixelSpacing)],
            PlaneOrientationSequence=[make_dataset(ImageOrientationPatient=first.ImageOrientationPatient)],
        )
    ]
    result.PerFrameFunctionalGroupsSequence = [
        make_dataset(
            PlanePositionSequence=[make_dataset(ImagePositionPatient=file.ImagePositionPatient)],
            CardiacSynchronizationSequence=[
                make_dataset(NominalCardiacTriggerDelayTime=float(file.get("TriggerTime", 0)))
            ],
            PixelValueTransformationSequence=[
                make_dataset(RescaleSlope=file.get("RescaleSlope", 1), RescaleIntercept=file.get("RescaleIntercept", 0))
            ],
        )
        for file in files
    ]
    return result


def copy_with_values(file, **values):
    (copy := deepcopy(file)).update(make_dataset(**values))
    return copy


def write_files(directory, files, seed=0, numbers=None):
    """Write files without suffixes, by default with names and instance numbers in a random order. Return the paths."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = []
    numbers = np.random.default_rng(seed).permutation(len(files)).tolist() if numbers is None else numbers
    for number, file in zip(numbers, files, strict=True):
        file.InstanceNumber = number + 1
        paths.append(directory / f"IM{seed}{number:04}")
        file.save_as(paths[-1], enforce_file_format=True)
    return paths


def make_stack(depths, modality="CT", first_value=0, **values):
    """Return an axial slice at each of the depths, in mm. The pixels of slice k are `first_value + k`."""
    values = {"SeriesInstanceUID": "1.2.3", **values}
    files = []
    for index, depth in enumerate(depths):
        affine = np.diag([-1.0, -1, 1, 1])
        affine[2, 3] = depth
        files += make_slices(np.full((6, 4, 1), first_value + index, np.int16), affine, modality, **values)
    return files
