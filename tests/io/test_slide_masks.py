import json
from pathlib import Path

import numpy as np
import openslide
import pytest
import shapely
import tifffile
from PIL import Image
from scipy import ndimage

from medseg_networks.io.annotations.reader import LabelReader
from medseg_networks.io.runs import from_bands, merge_runs, rasterize_polygons, to_label_map
from medseg_networks.io.slides import rle
from medseg_networks.io.slides.kaggle import SHAPES
from medseg_networks.io.slides.masks import read_slide_label, write_pyramid
from tests.helpers import assert_user_error
from tests.slides import encode_kaggle_rle, make_blobs, make_square

LABELS = ["background", "glomerulus"]


def read_mask(path, name, shape, labels):
    return read_slide_label(path, Path(name), shape, LabelReader(labels)).structures


def encode_mask(mask):
    return from_bands(mask.shape, np.array_split(mask, 3)).get(1, merge_runs(mask.shape))


def decode_mask(runs):
    return to_label_map([runs], runs.shape)


def test_kaggles_runs_count_from_one_down_the_columns():
    mask = np.array([[0, 1, 1], [1, 0, 0]])
    assert rle.encode_runs(encode_mask(mask)) == "2 2 5 1"
    np.testing.assert_array_equal(decode_mask(rle.decode_runs("5 1 2 2", (2, 3), "")), mask)
    for text, message in {"1 2 3": "not pairs", "1.5 2": "not pairs", "0 2": "outside 3×2", "6 2": "outside"}.items():
        with assert_user_error(message):
            rle.decode_runs(text, (2, 3), "a.csv")


@pytest.mark.parametrize("seed", range(20))
def test_runs_agree_with_arrays(seed):
    random = np.random.default_rng(seed)
    shape, other = (tuple(random.integers(3, 60, 2).tolist()) for _ in range(2))
    mask = make_blobs(seed, shape, seed % 3) if seed > 1 else np.full(shape, bool(seed))
    runs = encode_mask(mask)
    assert rle.encode_runs(runs) == encode_kaggle_rle(mask)
    np.testing.assert_array_equal(decode_mask(rle.decode_runs(encode_kaggle_rle(mask), shape, "")), mask)
    assert (runs.area, runs.label_components()[0]) == (mask.sum(), ndimage.label(mask)[1])
    assert runs.find_overlaps(encode_mask(second := make_blobs(99, shape)))[2].sum() == (mask & second).sum()
    other = tuple(side | 1 for side in other)  # With odd sides, and the other's doubled, no centre lies on an edge.
    doubled = mask[: shape[0] - 1 + shape[0] % 2, : shape[1] - 1 + shape[1] % 2]
    centres = (((np.arange(new) + 0.5) * old / new).astype(int) for new, old in zip(other, doubled.shape, strict=True))
    np.testing.assert_array_equal(to_label_map([encode_mask(doubled)], other), doubled[np.ix_(*centres)])


@pytest.mark.parametrize("seed", range(10))
def test_polygons_are_filled_where_shapely_holds_the_pixels_centre(seed):
    points = shapely.points(np.random.default_rng(seed).uniform(-5, 55, (8, 2)))
    rings = shapely.buffer(points, 9).tolist()
    polygons = [ring.difference(point.buffer(3)) for ring, point in zip(rings, points, strict=True)]
    y, x = np.indices((40, 50)) + 0.5
    drawn = rasterize_polygons((40, 50), ([np.array(r.coords) for r in (p.exterior, *p.interiors)] for p in polygons))
    np.testing.assert_array_equal(decode_mask(drawn), shapely.contains_xy(shapely.union_all(polygons), x, y))


def test_kaggles_real_table_and_outlines(real_data):
    for name, count in {"2f6ecfcdf": 160, "8242609fa": 586}.items():
        (runs,) = read_mask(real_data / "hubmap/train.csv", name, SHAPES[name], LABELS)
        assert runs.label_components()[0] == pytest.approx(count, rel=0.03)
        assert rle.encode_runs(runs) == rle.read_encodings(real_data / "hubmap/train.csv")[name].strip()
    (runs,) = read_mask(path := real_data / "hubmap/aaa6a05cc.json", "", SHAPES["aaa6a05cc"], LABELS)
    shapes = [shapely.make_valid(shapely.geometry.shape(item["geometry"])) for item in json.loads(path.read_text())]
    assert runs.area == pytest.approx(shapely.union_all(shapes).area, rel=1e-3)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("id,encoding\r\nb,\r\na,2 2 5 1\r\n", "utf-8-sig"),
        ("Export\n\nID ; Encoding\n a ; 2 2 5 1\n;\n", "cp1252"),
        ('id\tencoding\n"a"\t"2 2"\na\t5 1', "utf-16"),
    ],
)
def test_a_table_as_spreadsheets_save_it(tmp_path, text, encoding):
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    assert decode_mask(read_mask(tmp_path / "a.csv", "a", (2, 3), LABELS)[0]).tolist() == [[0, 1, 1], [1, 0, 0]]


def test_a_table_that_a_spreadsheet_has_truncated_is_rejected(tmp_path):
    (tmp_path / "a.csv").write_text("id,encoding\na," + ("10 1 " * 9000)[:32767])
    with assert_user_error("a spreadsheet has truncated"):
        read_mask(tmp_path / "a.csv", "a", (20, 30), LABELS)


def test_polygons_are_read_by_class_or_rejected(tmp_path):
    def read(content, labels=LABELS):
        (tmp_path / "a.geojson").write_text(json.dumps(content), "utf-8-sig")
        return to_label_map(read_mask(tmp_path / "a.geojson", "a", (20, 30), labels), (20, 30))

    two = [make_square("Tubule", 20, 2, 4), make_square("glomerulus", 2, 10, 5)]
    mask = read({"type": "FeatureCollection", "features": two}, [*LABELS, "tubule"])
    assert ((mask[2:6, 20:24] == 2).all(), (mask[10:15, 2:7] == 1).all(), np.count_nonzero(mask)) == (True, True, 41)
    assert read(make_square("", 2, 2, 3)).sum() == read(make_square("Glomeruli", 2, 2, 3)["geometry"]).sum() == 9
    assert not read([]).any()
    for content, message in [
        (two, "polygons of the class Tubule"),
        (make_square("glomerulus", 200, 2, 3), "outside 30×20 pixels"),
        ({"type": "Point", "coordinates": [1, 2]}, "points and lines enclose nothing"),
        ({"shapes": []}, "is not GeoJSON"),
    ]:
        with assert_user_error(message):
            read(content)


def test_the_pyramid_reads_back_in_tifffile_and_openslide(tmp_path):
    mask = np.zeros((1100, 2100), np.uint8)
    mask[400:700, 900:1500] = make_blobs(0, (300, 600), 9) * (1 + make_blobs(1, (300, 600), 30))
    mask[-3:, -5:] = 1
    found = from_bands(mask.shape, [mask])
    write_pyramid(path := tmp_path / "a.tif", [found[1], found[2]], (0.5, 0.25), "us")
    np.testing.assert_array_equal(tifffile.imread(path), mask)
    np.testing.assert_array_equal(tifffile.imread(path, level=1), mask[1::2, 1::2])
    np.testing.assert_array_equal(to_label_map(read_mask(path, "", mask.shape, "abc"), mask.shape), mask)
    slide = openslide.OpenSlide(path)
    assert (slide.level_count, float(slide.properties["openslide.mpp-x"])) == (4, 0.25)
    np.testing.assert_array_equal(np.asarray(slide.read_region((0, 0), 0, (2100, 1100)))[..., :3].any(2), mask > 0)


def test_masks_as_pictures(tmp_path):
    mask = make_blobs(0, (20, 30))
    for name, mode in {"a.png": "1", "b.png": "RGB", "a.tif": "1", "b.tif": "L", "c.tif": "RGBA"}.items():
        Image.fromarray(mask).convert(mode).save(tmp_path / name)
        np.testing.assert_array_equal(decode_mask(read_mask(tmp_path / name, "", (20, 30), LABELS)[0]), mask)
    with assert_user_error("is for 30×20 pixels, not 20×30"):
        read_mask(tmp_path / "a.tif", "", (30, 20), LABELS)
    tifffile.imwrite(tmp_path / "a.tif", mask * np.uint8(7))
    with assert_user_error("has the label value 7"):
        read_mask(tmp_path / "a.tif", "", (20, 30), LABELS)
