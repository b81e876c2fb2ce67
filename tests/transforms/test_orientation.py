import nibabel as nib
import numpy as np
import pytest
import torch
from monai.data import MetaTensor

from medseg_networks import SlicesFirstd
from tests.helpers import ORIENTATIONS, make_oblique_affine, make_volume

RANDOM = np.random.default_rng(0)
AFFINES = [
    make_oblique_affine(),
    make_oblique_affine(degrees=(45, 0)),
    make_oblique_affine(degrees=(45, 45)),
    make_oblique_affine((1, 1, 1), (0, 45)),
    np.eye(4),
]
AFFINES += [make_oblique_affine(RANDOM.uniform(0.5, 5, 3), RANDOM.uniform(0, 360, 2)) for _ in range(8)]


@pytest.mark.parametrize("plane", ["acquired", "axial"])
@pytest.mark.parametrize("affine", AFFINES)
def test_all_48_storage_orders_give_the_same_slices_and_invert_exactly(affine, plane):
    image = nib.Nifti1Image(np.arange(336, dtype=np.int16).reshape(8, 7, 6), affine)
    transform = SlicesFirstd("image", plane)
    results = []
    for orientation in ORIENTATIONS:
        stored = image.as_reoriented(orientation)
        before = MetaTensor(torch.tensor(np.array(stored.dataobj))[None], affine=torch.tensor(stored.affine))
        results.append(after := transform({"image": before})["image"])
        assert torch.equal(after, results[0])
        torch.testing.assert_close(after.affine, results[0].affine)
        restored = transform.inverse({"image": after.clone()})["image"]
        assert torch.equal(restored, before)
        torch.testing.assert_close(restored.affine, before.affine)


def test_a_double_oblique_stack_is_sliced_as_acquired():
    scan = MetaTensor(torch.zeros(1, 30, 31, 32), affine=torch.tensor(make_oblique_affine()))
    assert SlicesFirstd("image", "acquired")({"image": scan})["image"].shape[1] == 32


@pytest.mark.parametrize(
    ("plane", "shape", "spacing", "slices"),
    [
        ("sagittal", (20, 21, 22), (1, 1, 5), 20),
        ("coronal", (20, 21, 22), (1, 1, 5), 21),
        ("axial", (20, 21, 22), (5, 1, 1), 22),
        ("acquired", (20, 21, 22), (1, 5, 1), 21),
        ("acquired", (9, 21, 22), (1, 1, 1), 9),
        ("acquired", (20, 1, 22), (2, 1, 1), 1),
        ("acquired", (20, 21, 22), (1, 1, 1), 22),
    ],
)
def test_the_slicing_axis(plane, shape, spacing, slices):
    assert (
        SlicesFirstd("image", plane)({"image": make_volume(torch.zeros(1, *shape), spacing)})["image"].shape[1]
        == slices
    )
