import numpy as np
import pytest
import tifffile
from PIL import Image

from medseg_networks import LoadImageSlided, find_slides
from medseg_networks.io.slides import tiff, view
from medseg_networks.io.slides.dicom import WHOLE_SLIDE_CLASS
from medseg_networks.io.slides.kaggle import SHAPES
from medseg_networks.io.slides.opening import check_mpp, open_slide, resolve_mpp
from medseg_networks.io.slides.slide import Level, Slide, from_pixels
from medseg_networks.io.slides.tissue import is_tissue, iter_bands
from medseg_networks.io.slides.view import View
from tests import dicom
from tests.helpers import assert_user_error
from tests.slides import make_kidney, write_slide

PIXELS = np.random.default_rng(0).integers(0, 256, (150, 203, 3), np.uint8)
FIRST = PIXELS.transpose(2, 0, 1)
ARRAYS = {
    "H×W×3": (PIXELS, {}),
    "3×H×W": (FIRST, {"photometric": "rgb", "planarconfig": "separate"}),
    "1×1×3×H×W": (FIRST[None, None], {"photometric": "rgb", "planarconfig": "separate"}),
    "a page a colour": (FIRST[None, None], {"photometric": "minisblack", "metadata": {"axes": "TZCYX"}, "ome": True}),
    "RGBA": (np.dstack([PIXELS, np.full(PIXELS.shape[:2], 255, np.uint8)]), {}),
    "16 bits, big-endian": (PIXELS.astype(np.uint16) * 257, {"byteorder": ">", "bigtiff": True}),
}
STORAGE = {
    "one strip": {},
    "strips": {"rowsperstrip": 7},
    "LZW strips": {"rowsperstrip": 7, "compression": "lzw", "predictor": True},
    "tiles": {"tile": (32, 48)},
    "deflated tiles": {"tile": (64, 16), "compression": "zlib"},
}


def iter_regions(shape, count=12):
    random = np.random.default_rng(1)
    yield tuple(slice(0, side) for side in shape)
    for _ in range(count):
        yield tuple(slice(*sorted(random.choice(side + 1, 2, replace=False).tolist())) for side in shape)


def read_whole(source):
    return source.read(*next(iter_regions(source.shape)))


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("array", ARRAYS)
def test_every_layout_gives_the_same_regions(tmp_path, array, storage):
    tifffile.imwrite(tmp_path / "a.tif", ARRAYS[array][0], **ARRAYS[array][1], **STORAGE[storage])
    (level,) = open_slide(tmp_path / "a.tif").levels
    for region in iter_regions(PIXELS.shape[:2]):
        np.testing.assert_array_equal(level.read(*region), PIXELS[region])


def test_a_region_decodes_only_its_tiles_and_the_next_reuses_them(tmp_path, monkeypatch):
    decoded = []
    decode = tiff._RegionReader._decode_segment
    monkeypatch.setattr(
        tiff._RegionReader, "_decode_segment", lambda *given: decoded.append(given[1]) or decode(*given)
    )
    (level,) = open_slide(write_slide(tmp_path / "a.tif", PIXELS, tile=(32, 32))).levels
    level.read(slice(40, 50), slice(60, 70))
    level.read(slice(50, 60), slice(60, 70))
    assert sorted(decoded) == [(0, 8), (0, 9)]


def test_a_real_aperio_slide_reads_as_tifffile_decodes_it(real_data):
    slide = resolve_mpp(open_slide(path := real_data / "slides/cmu-1-small-region.svs"))
    assert (slide.shape, slide.mpp) == ((2967, 2220), (0.499, 0.499))
    region = np.s_[900:1400, 700:1500]
    assert np.abs(slide.levels[0].read(*region).astype(int) - tifffile.imread(path)[region]).max() <= 1


def test_pyramids_in_pages_in_subifds_and_through_openslide(tmp_path):
    pixels = make_kidney(0, (640, 768))[0]
    write_slide(tmp_path / "a.tif", pixels, 0.5, (1, 4), tile=(64, 64), compression="jpeg")
    write_slide(tmp_path / "a.svs", pixels, None, (1, 4), tile=(64, 64), description="Aperio Image Library\n|MPP = 0.5")
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
        sizes = {"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.5}
        file.write(pixels, tile=(64, 64), subifds=1, metadata=sizes, resolution=(72, 72))
        file.write(np.asarray(Image.fromarray(pixels).reduce(4)), tile=(64, 64), subfiletype=1)
        file.write(PIXELS, metadata={"Name": "label"})
    for name in ("a.tif", "a.svs", "a.ome.tif"):
        coarse = View(resolve_mpp(open_slide(tmp_path / name)), 3.0)
        assert (coarse.level.downsample, coarse.slide.notes) == (4, ())
        assert (
            np.abs(read_whole(coarse).astype(int) - read_whole(View(from_pixels(pixels, "", (0.5, 0.5)), 3.0))).mean()
            < 2
        )


@pytest.mark.parametrize("mpp", [(0.25, 0.25), (0.65, 0.5), (1.0, 1.0), (2.6, 2.6), (3.0, 3.0), (7.0, 7.0)])
def test_resampling_shifts_nothing_and_has_no_seams(mpp, monkeypatch):
    y, x = np.indices((601, 703)) + 0.5
    ramps = np.dstack([y * 255 / 601, x * 255 / 703, 0 * x]).round().astype(np.uint8)
    smooth, noisy = (View(from_pixels(pixels, "", mpp), 3.0) for pixels in (ramps, np.tile(PIXELS, (4, 3, 1))))
    expected = (np.indices(smooth.shape) + 0.5).transpose(1, 2, 0) * 255 / smooth.shape
    error = (read_whole(smooth)[..., :2] - expected)[2:-2, 2:-2]
    assert np.abs(error.mean((0, 1))).max() < 0.3  # grey levels, of which rounding makes a quarter
    in_one = read_whole(noisy).astype(int)
    monkeypatch.setattr(view, "PIXELS_PER_READ", 20_000)
    for region in iter_regions(noisy.shape):
        assert np.abs(noisy.read(*region) - in_one[region]).max() <= 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"resolution": (20000, 40000), "resolutionunit": "CENTIMETER"}, (0.25, 0.5)),
        ({"resolution": (50800, 50800), "resolutionunit": "INCH"}, (0.5, 0.5)),
        ({"resolution": (4, 4), "imagej": True, "metadata": {"unit": "um"}}, (0.25, 0.25)),
        ({"ome": True, "metadata": {"PhysicalSizeX": 0.65, "PhysicalSizeY": 0.6}}, (0.6, 0.65)),
        ({"resolution": (72, 72), "resolutionunit": "INCH"}, "states an implausible 352.8 µm per pixel; .* --mpp"),
        ({}, "states no resolution; .* --mpp"),
        ({"ome": True}, "states no resolution"),
    ],
)
def test_the_resolution_is_read_or_asked_for(tmp_path, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, **options)
    slide = open_slide(tmp_path / "a.tif")
    if isinstance(expected, str):
        with assert_user_error(expected):
            resolve_mpp(slide)
    else:
        assert resolve_mpp(slide).mpp == pytest.approx(expected)
    given = resolve_mpp(slide, {"b*": 1, "a*": 2})
    assert (given.mpp, len(given.notes)) == ((2, 2), not isinstance(expected, str))


def test_kaggles_slides_are_known_by_name_and_size_together():
    def make_slide(name, shape):
        return Slide(f"{name}.tiff", [Level(shape, None)], (352.8, 352.8))

    assert resolve_mpp(make_slide("e79de561c", (16180, 27020))).mpp == (0.5, 0.5)
    assert resolve_mpp(make_slide("aaa6a05cc", SHAPES["aaa6a05cc"])).mpp == (0.65, 0.65)
    with assert_user_error("--mpp"):
        resolve_mpp(make_slide("aaa6a05cc", (4621, 3253)))
    for wrong in (0, 500, "0,5", True, {"a": -1}):
        with assert_user_error("mpp must be from"):
            check_mpp(wrong)


def test_a_photo_is_read_as_shown_and_transparency_is_background(tmp_path):
    (exif := Image.Exif())[274] = 6
    Image.fromarray(np.dstack([PIXELS, 255 * (PIXELS[..., 0] > 9).astype(np.uint8)])).save(
        tmp_path / "a.png", exif=exif
    )
    expected = np.where(PIXELS[..., :1] > 9, PIXELS, 255)
    np.testing.assert_array_equal(read_whole(open_slide(tmp_path / "a.png").levels[0]), np.rot90(expected, -1))


@pytest.mark.parametrize("kind", ["a.tif", "a.ome.tif", "a.svs", "strips.tif", "a.png"])
def test_a_file_that_is_cut_anywhere_is_rejected_as_it_is_opened(tmp_path, kind):
    path = tmp_path / kind
    pixels = np.tile(PIXELS, (2, 2, 1))
    if kind == "a.png":
        Image.fromarray(pixels).save(path)
    elif kind == "a.ome.tif":
        with tifffile.TiffWriter(path) as file:
            file.write(pixels, tile=(64, 64), subifds=1)
            file.write(pixels[::2, ::2], tile=(64, 64), subfiletype=1)
    else:
        tiles = {} if kind == "strips.tif" else {"tile": (64, 64), "levels": (1, 2), "compression": "jpeg"}
        write_slide(path, pixels, description="Aperio Image Library\n|MPP = 0.5" * (kind == "a.svs"), **tiles)
    content = path.read_bytes()
    for length in [0, 5, 100, *np.linspace(200, len(content) - 40, 40).astype(int)]:
        path.write_bytes(content[:length])
        with assert_user_error(f"{kind}: (is truncated|cannot be read)"):
            open_slide(path)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ([PIXELS[..., 0]], {}, "has 1 channel.*brightfield"),
        ([np.stack([PIXELS] * 3)], {"photometric": "rgb"}, "has 9 channel"),
        ([FIRST], {"photometric": "minisblack", "metadata": {"axes": "ZYX"}}, "is a stack"),
        ([PIXELS, PIXELS[:140]], {}, "holds 2 scenes"),
    ],
)
def test_what_is_no_single_colour_image_is_rejected(tmp_path, arrays, options, message):
    for array in arrays:
        tifffile.imwrite(tmp_path / "a.tif", array, append=True, **options)
    with assert_user_error(message):
        open_slide(tmp_path / "a.tif")


def test_the_limits_are_checked_before_any_pixel_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(tiff, "MAX_SEGMENT_BYTES", 50_000)
    with assert_user_error("compressed strip or tile"):
        open_slide(write_slide(tmp_path / "a.tif", PIXELS, compression="zlib", rowsperstrip=150))
    with assert_user_error("a side's limit"):
        Slide("a.tif", [Level((10, 10**6), None)])


def test_a_background_of_any_shade_is_no_tissue_and_a_pyramid_saves_reading_it(tmp_path):
    backgrounds = [(255,) * 3, (0,) * 3, (225, 221, 227), (240, 235, 220)]
    stains = [(235, 205, 225), (100, 180, 150)]
    assert is_tissue(np.array(backgrounds + stains, np.uint8)).tolist() == [False] * 4 + [True] * 2
    pixels = np.full((1024, 1024, 3), 225, np.uint8)
    pixels[600:700, 500:600] = stains[0]
    slide = resolve_mpp(open_slide(write_slide(tmp_path / "a.tif", pixels, 3.0, (1, 4), tile=(64, 64))))
    read = np.concatenate([band.pixels for band in iter_bands(View(slide, 3.0), margin=64)])
    np.testing.assert_array_equal(read[536:764, 436:664], pixels[536:764, 436:664])
    assert (read == 255).mean() > 0.8


def test_the_levels_of_a_dicom_slide_are_one_case_that_names_nobody(tmp_path):
    for index, size in enumerate([16, 64]):
        attributes = {"SOPClassUID": WHOLE_SLIDE_CLASS, "Modality": "SM", "SeriesInstanceUID": "1.2", "SeriesNumber": 4}
        level = dicom.copy_with_values(dicom.make_image(PIXELS[:size, :size], "US", "RGB"), **attributes)
        (path,) = dicom.write_files(tmp_path / "Zelly", [level], seed=index)
    for inputs in (tmp_path, sorted(path.parent.iterdir())):
        discovery = find_slides(inputs)
        assert [(case.name[:4], case.image, case.private) for case in discovery] == [("SM4_", str(path), True)]
        assert not discovery.failed
    with assert_user_error(r"^file_\w{8}: is truncated, damaged or in an unsupported format"):
        LoadImageSlided("image")(discovery[0])
    assert find_slides(tmp_path, name_by="directory")[0].name.startswith("Zelly_")
