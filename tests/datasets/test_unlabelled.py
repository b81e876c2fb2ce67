import numpy as np

from medseg_networks import find_images, select_unlabelled_cases
from medseg_networks.datasets.fingerprints import compute_fingerprint
from tests import dicom
from tests.helpers import save_nifti


def test_dicom_series_of_a_held_out_patient_is_recognised_by_directory_by_id_and_by_content(tmp_path):
    volumes = dict(
        zip(("P01", "P02"), np.random.default_rng(0).integers(0, 900, (2, 12, 10, 6), np.int16), strict=True)
    )
    for patient, voxels in volumes.items():
        dicom.write_files(
            tmp_path / "cohort" / patient / "DICOM",
            dicom.make_slices(voxels, np.diag([1.5, 1.5, 8, 1]), PatientID=f"id-{patient}"),
        )
    discovery = find_images(tmp_path / "cohort")
    assert len(discovery.cases) == 2
    (selected,) = select_unlabelled_cases(discovery, "beside", [{"patient": "p01"}])
    assert [case.name for case in select_unlabelled_cases(discovery, "beside", [], ["id-P01"])] == [selected.name]
    converted = save_nifti(tmp_path / "converted.nii.gz", volumes["P02"])
    assert compute_fingerprint(selected["image"]) == compute_fingerprint(converted)
