import csv
import json
import shutil

import numpy as np
import pytest
import shapely
import tifffile
import torch
from monai.inferers import sliding_window_inference
from PIL import Image
from scipy import ndimage

from medseg_networks import SlideInferer, predict, save_weights, segment
from medseg_networks.bundle.evaluate import evaluate_directories
from medseg_networks.bundle.registry import get_shipped_directory
from medseg_networks.bundle.workflow import run_workflow
from medseg_networks.datasets.splits import Split
from medseg_networks.io.runs import to_label_map
from medseg_networks.io.slides.slide import from_pixels
from tests.helpers import assert_user_error, parse_configs
from tests.slides import (
    BACKGROUND,
    GLOMERULUS,
    TISSUE,
    encode_kaggle_rle,
    make_kidney,
    make_square,
    segment_by_darkness,
    write_slide,
)


class Discs(torch.nn.Module):
    def forward(self, windows):
        return segment_by_darkness(windows)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """The shipped configs around a network whose masks are known."""
    directory = shutil.copytree(get_shipped_directory("convwin_hubmap"), tmp_path_factory.mktemp("slides") / "bundle")
    for file in (directory / "configs/inference.json", directory / "configs/train.json"):
        changed = {"network_def": {"_target_": f"{__name__}.Discs"}, "spacing": 3.0, "min_area": 2000.0}
        file.write_text(json.dumps(json.loads(file.read_text()) | changed))
    save_weights(Discs(), directory / "models/model.pt")
    return directory


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize(("mpp", "expected"), [(6, []), (7, ["too coarse: 7 µm per pixel, where the model has 3"])])
def test_a_coarse_image_is_flagged(bundle, mpp, expected):
    assert segment(bundle, np.full((40, 40, 3), TISSUE, np.uint8), mpp=mpp).flags == expected


@pytest.mark.parametrize("seed", range(8))
def test_streaming_equals_monais_sliding_window_inference(seed):
    random = np.random.default_rng(seed)
    classes = 2 + seed % 2
    shape = random.integers(20, 60 if seed < 2 else 300, 2)
    overlap = (0.25, 0.5, 0)[seed % 3]
    pixels = (TISSUE + ndimage.gaussian_filter(random.normal(0, 90, (*shape, 3)), (2, 2, 0))).astype(np.uint8)
    weights = torch.randn(classes, 3, 5, 5)
    ramp = torch.randn(classes, 1, 1) * torch.linspace(-0.05, 0.05, 64)

    def network(windows):  # Its scores depend on the position in the window, so the weighting matters.
        return torch.conv2d(windows - 1 + torch.tensor(TISSUE)[:, None, None] / 255, weights, padding=2) + ramp

    inferer = SlideInferer(3.0, (48, 64), classes, overlap, precision="fp32", batch_size=3)
    prediction = inferer(from_pixels(pixels, "a", (3.0, 3.0)), network)
    image = torch.from_numpy(255 - pixels).permute(2, 0, 1)[None] / 255
    scores = sliding_window_inference(image, (48, 64), 5, network, overlap, "gaussian")[0]
    first, second = scores.topk(2, dim=0).values
    clear = (first - second > 0.01).numpy()  # Contours are rounded to a hundredth of a pixel.
    assert clear.mean() > 0.9
    assert len(np.unique(scores.argmax(0))) > 1
    np.testing.assert_array_equal(
        to_label_map(prediction.mask, pixels.shape[:2])[clear], scores.argmax(0).numpy()[clear]
    )
    assert all(shapely.is_valid(polygons).all() for polygons in prediction.contours)


def test_two_workers_find_the_same_and_torch_gets_its_threads_back(request):
    slide = from_pixels(make_kidney(0)[0], "a", (3.0, 3.0))
    inferer = SlideInferer(3.0, (64, 64), 2)
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    found = []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        found.append(inferer(slide, segment_by_darkness).contours)
        with assert_user_error("not finite"):
            inferer(slide, lambda windows: segment_by_darkness(windows) / 0)
        assert torch.get_num_threads() == threads
    assert found[0] == found[1] != [[]]


def test_the_background_is_skipped_and_objects_across_windows_are_whole():
    y, x = np.indices((700, 1500))
    distance = np.hypot(y - 350, x - 1100)
    ring = (distance < 250) & (distance > 100)
    small_object = np.hypot(y - 50, x - 900) < 5
    cut = np.hypot(y, x - 1400) < 5
    pixels = np.array([BACKGROUND, TISSUE, GLOMERULUS], np.uint8)[(x > 800).astype(int) + (ring | small_object | cut)]
    seen = []
    inferer = SlideInferer(3.0, (64, 64), 2, min_area=500)
    prediction = inferer(from_pixels(pixels, "a", (1.0, 1.0)), lambda w: seen.append(len(w)) or segment_by_darkness(w))
    assert sum(seen) == 5 * 6  # of 5 × 11
    ((at_border, found),) = prediction.contours
    assert (len(found.interiors), found.area) == (1, pytest.approx(ring.sum(), rel=0.005))
    assert found.centroid.coords[0] == pytest.approx((1100.5, 350.5), abs=0.2)
    assert at_border.bounds[1] == 0
    assert prediction.tissue_mm2 == pytest.approx(0.49, rel=0.05)


def test_all_outputs_agree(bundle, tmp_path):
    pixels, truth = make_kidney(0, (700, 900), radius=26)
    write_slide(tmp_path / "in/=a.ome.tif", pixels, 1.5, tile=(128, 128))
    (record,) = predict(bundle, tmp_path / "in", out := tmp_path / "in/out")
    mask = tifffile.imread(out / "=a_seg.tif")
    count = ndimage.label(truth)[1]
    assert (mask != truth).sum() < 0.02 * truth.sum()
    assert read_rows(out / "rle.csv") == [{"id": "'=a", "predicted": encode_kaggle_rle(mask)}]
    features = json.loads((out / "=a.geojson").read_text())["features"]
    polygons = [shapely.geometry.shape(feature["geometry"]) for feature in features]
    y, x = np.indices(mask.shape) + 0.5
    assert (shapely.contains_xy(shapely.MultiPolygon(polygons), x, y) != mask).sum() < 0.001 * truth.sum()
    assert {feature["properties"]["classification"]["name"] for feature in features} == {"glomerulus"}
    areas = [float(row["area_um2"]) for row in read_rows(out / "objects.csv")]
    assert areas == pytest.approx([np.pi * 39**2] * count, rel=0.02)
    (row,) = read_rows(out / "slides.csv")
    assert float(row["count_per_mm2"]) == pytest.approx(count / (700 * 809 * 1.5**2 / 1e6), rel=0.03)
    assert (out / "report.html").read_text().count("data:image/jpeg") == 13
    assert (
        predict(bundle, tmp_path / "in", out)[0]["seconds"] == record["seconds"]
    )  # It is finished, and its mask is no slide.


def test_a_photo_an_array_and_a_hosts_region(bundle, tmp_path):
    pixels, truth = make_kidney(1)
    Image.fromarray(pixels).save(path := tmp_path / "a.png", dpi=(72, 72))
    with assert_user_error("1 of 1 scans were rejected"):
        predict(bundle, path, tmp_path / "out")
    predict(bundle, path, tmp_path / "out", mpp=3)
    np.testing.assert_array_equal(Image.open(tmp_path / "out/a_seg.png"), truth)
    np.testing.assert_array_equal(segment(bundle, pixels, mpp=3).mask, truth)
    part = parse_configs(bundle, "inference", mpp=3).get_parsed_content
    data = part("preprocessing")({"image": str(path), "location": [100, 20], "size": [300, 900]})
    np.testing.assert_array_equal(part("inferer")(data["image"][None], segment_by_darkness)[0, 0], truth[20:, 100:400])


def test_truncated_damaged_and_blank_slides_leave_nothing(bundle, tmp_path, caplog):
    content = write_slide(tmp_path / "in/cut.tif", make_kidney(0)[0], tile=(64, 64), compression="zlib").read_bytes()
    (tmp_path / "in/cut.tif").write_bytes(content[: len(content) // 2])
    (tmp_path / "in/damaged.tif").write_bytes(content[:-9000] + bytes(9000))
    dusty = np.full((900, 900, 3), BACKGROUND, np.uint8)
    dusty[40:56, 40:56] = TISSUE
    write_slide(tmp_path / "in/blank.tif", dusty)
    with assert_user_error("3 of 3 scans were rejected"):
        predict(bundle, tmp_path / "in", tmp_path / "out")
    for message in (
        "cut.tif: is truncated",
        "damaged.tif: is truncated, damaged",
        "blank.tif: shows no stained tissue",
    ):
        assert message in caplog.text
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["cases.csv", "report.html", "report_parts"]


def test_a_users_outlines_are_never_replaced(bundle, tmp_path, caplog):
    write_slide(tmp_path / "a.tif", make_kidney(0)[0])
    (tmp_path / "a.geojson").write_text(mine := json.dumps([make_square("glomerulus", 1, 1, 9)]))
    with assert_user_error("1 of 1 scans"):
        predict(bundle, tmp_path, tmp_path)
    assert "a.geojson: exists and is not a generated mask" in caplog.text
    assert ((tmp_path / "a.geojson").read_text(), len(list(tmp_path.glob("a*")))) == (mine, 2)


def test_a_donor_stays_on_one_side(download):
    split = Split(download("hubmap"), "slides", validation_patients=["1"], test_patients=["2f6ecfcdf"])
    names = {subset: [case["case"] for case in split.cases(subset)] for subset in ("validation", "test")}
    assert names == {"validation": ["0486052bb"], "test": ["2f6ecfcdf", "b2dc8411c"]}
    assert {case["label"] for case in split.cases("all")} == {str(download("hubmap") / "train.csv")}


@pytest.mark.parametrize(("images", "masks"), [("train/{}.png", "masks/{}.png"), ("{}.jpg", "{}_mask.tif")])
def test_tiles_train_without_an_edge_in_sight(tmp_path, images, masks):
    for seed, name in enumerate(["a_1", "a_2", "b_1"]):
        for pattern, array in zip((images, masks), make_kidney(seed), strict=True):
            (path := tmp_path / "data" / pattern.format(name)).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(array[:100, 110:210]).save(path)
    options = {"dataset_dir": str(tmp_path / "data"), "mpp": 3, "validation_patients": ["b"], "steps_per_epoch": 1}
    part = parse_configs(get_shipped_directory("convwin_hubmap"), "train", **options).get_parsed_content
    assert [case["case"] for case in part("train#dataset").data] == ["a_1", "a_2"]
    (batch,) = part("train#dataloader")
    turned = part("train#augmentation").transforms[0](batch)
    assert turned["image"].mean(1).min() > 0.2
    assert ((segment_by_darkness(turned["image"])[:, 1:] > 0) == turned["label"]).float().mean() > 0.98
    stained = part("train#augmentation").transforms[1](turned)["image"]
    assert 0.02 < (stained - turned["image"]).mean((2, 3)).std() < 0.2


def test_objects_are_scored_from_any_kind_of_file(tmp_path, caplog):
    annotations = [
        make_square("glomerulus", *position) for position in ((10, 10, 20), (50, 10, 20), (90, 10, 20), (10, 60, 10))
    ]
    predicted = np.zeros((100, 130), bool)
    predicted[10:30, 10:30] = predicted[10:30, 56:76] = predicted[10:30, 97:117] = predicted[80:85, 80:85] = True
    predicted[90:95, 80:85] = True
    for name in ("labels", "tiff", "runs"):
        (tmp_path / name).mkdir()
    (tmp_path / "labels/a.geojson").write_text(json.dumps(annotations))
    write_slide(tmp_path / "labels/a.tif", make_kidney(0)[0][:100, :130])
    tifffile.imwrite(tmp_path / "tiff/a.tif", predicted)
    (tmp_path / "runs/submission.csv").write_text(f"id,predicted\na,{encode_kaggle_rle(predicted)}\nb,\n")
    for name in ("tiff", "runs"):
        (case,) = evaluate_directories(
            tmp_path / name, tmp_path / "labels", tmp_path / f"{name}_out", "convwin_hubmap"
        )["cases"]
        score = case["structures"]["glomerulus"]  # The shifted squares share 14/26 and 13/27 of their unions.
        assert (score["dice"], score["precision"], score["recall"]) == (2 * 940 / 2550, 2 / 5, 2 / 4)
    with assert_user_error("1 of 1 cases"):
        evaluate_directories(tmp_path / "runs", tmp_path / "labels/a.geojson", tmp_path / "out", "convwin_hubmap")
    assert "the runs of a need its size" in caplog.text


def test_the_evaluation_workflow_scores_a_blank_tile_too(bundle, tmp_path):
    for name, (pixels, mask) in {"a": make_kidney(0), "b": (part[:, :80] for part in make_kidney(1))}.items():
        write_slide(tmp_path / f"data/{name}.tif", pixels)
        tifffile.imwrite(tmp_path / f"data/{name}_mask.tif", mask)
    options = {"dataset_dir": tmp_path / "data", "output_dir": tmp_path / "out", "subset": "all"}
    run_workflow(bundle, "train", bundle / "configs/evaluate.json", **options)
    assert {row["case"]: row["status"] for row in read_rows(tmp_path / "out/metrics.csv")} == {
        "a": "found",
        "b": "absent",
    }
    assert (
        evaluate_directories(tmp_path / "out/masks", tmp_path / "data", tmp_path / "again")["summary"]["mean"]["dice"][
            "mean"
        ]
        == 1
    )
