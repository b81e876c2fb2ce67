"""The images of a case in the report."""

from base64 import b64decode
from io import BytesIO
from itertools import combinations

import numpy as np
import pytest
from PIL import Image
from skimage.color import deltaE_ciede2000, rgb2lab

from medseg_networks.io.raster import PALETTE
from medseg_networks.rendering.overlay import render_layers, render_overlay
from medseg_networks.results.segmented import Segmented
from tests.helpers import ORIENTATIONS
from tests.results.test_measurements import LABELS, to_tensor


def decode_image(url):
    return np.asarray(Image.open(BytesIO(b64decode(url.partition(",")[2]))))


@pytest.mark.parametrize("plane", ["axial", "coronal", "sagittal"])
def test_views_follow_radiological_convention(plane):
    """A marker at the patient's right, front and head is at the top left of each view."""
    mask = np.zeros((20, 30, 10), np.uint8)
    mask[-4:, -6:, -2:] = 1
    for orientation in ORIENTATIONS[::7]:
        tensor = to_tensor(mask, np.diag([1.0, 1, 4, 1]), orientation)
        views = Segmented({"image": tensor, "pred": tensor}, LABELS, None, plane).render_preview()["views"]
        assert views[0]["name"] == plane
        assert {view["name"]: view["aspect"] for view in views} == {"axial": 0.6667, "coronal": 0.5, "sagittal": 0.75}
        for view in views:
            layers = view["slices"][view["start"]]
            overlay = decode_image(layers["overlay"])
            assert (overlay[0, 0], overlay.mean()) == (1, 0.04)
            assert np.array_equal(decode_image(layers["scan"]) > 127, overlay)


def test_ultrasound_is_blurred_except_near_the_lesion():
    scan = np.indices((384, 384)).sum(0) // 3 % 2 * 255
    mask = np.zeros((384, 384), np.uint8)
    mask[200:250, 200:250] = 1
    assert np.asarray(render_overlay(scan, {"": mask * 0 + 1}, screen=True).convert("L"))[:30].std() < 5
    merged = np.asarray(render_overlay(scan, {"": mask}, screen=True).convert("L"))
    for image in (merged, decode_image(render_layers(scan, mask, (0, 255), screen=True)["scan"])):
        assert image[:60].std() < 5 < 40 < image[200:250, 200:250].std()


def test_eight_labels_have_distinct_colours():
    colours = rgb2lab(PALETTE[1:9])
    assert min(deltaE_ciede2000(first, second) for first, second in combinations(colours, 2)) > 24
