"""python -m tools.illustrations CT ULTRASOUND KIDNEY: rewrites the images of the README.

Use only data under CC BY, and keep the credits in the README in step. The report's screenshot requires Debian's
chromium and chromium-driver.
"""

import os
import shutil
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import fire
import nibabel as nib
import numpy as np
from PIL import Image, ImageDraw, ImageOps
from scipy.ndimage import uniform_filter
from selenium import webdriver
from skimage.segmentation import find_boundaries

from medseg_networks import predict, segment
from medseg_networks.io.raster import PALETTE
from medseg_networks.io.slides.opening import open_slide, resolve_mpp
from medseg_networks.io.slides.view import View

PANEL_SIZE = 400
GAP = 8
FILL_OPACITY = 0.3
CT_WINDOW = (-150, 250)
KIDNEY_MPP = 3.0
KIDNEY_CROP = 600
REPORT_WINDOW = (1216, 830)
WAIT_FOR_IMAGES = (
    "Promise.allSettled([...document.images].map(i => i.decode())).then(() => setTimeout(arguments[0], 1000))"
)
BROWSER_OPTIONS = (
    *("--headless", "--hide-scrollbars", "--disable-gpu", "--no-first-run"),
    *("--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"),
)


def render_panel(pixels: np.ndarray, mask: np.ndarray, title: str) -> Image.Image:
    """Draw a translucent, outlined mask over the central square of a greyscale or RGB image."""
    size = (PANEL_SIZE, PANEL_SIZE)
    image = np.asarray(ImageOps.fit(Image.fromarray(pixels).convert("RGB"), size), np.float32)
    values = np.unique(mask)
    indicators = [ImageOps.fit(Image.fromarray((mask == value).astype(np.float32)), size) for value in values]
    labels = values[np.argmax(indicators, axis=0)]
    opacity = np.where(find_boundaries(labels), 1, FILL_OPACITY) * (labels > 0)
    panel = Image.fromarray((image + opacity[..., None] * (PALETTE[labels] - image)).astype(np.uint8))
    ImageDraw.Draw(panel).text((10, 8), title, font_size=20, stroke_width=2, stroke_fill="black")
    return panel


def render_ct(path: Path) -> Image.Image:
    """Show the axial slice with the most structures, in radiological orientation. Pixels must be square."""
    scan = nib.as_closest_canonical(nib.load(path))
    mask = segment("rlunet_synapse", scan).mask
    areas = np.array([np.bincount(plane.ravel(), minlength=256)[1:] for plane in np.moveaxis(mask, 2, 0)])
    index = int(np.log1p(areas).sum(1).argmax())
    pixels = np.interp(scan.dataobj[:, :, index], CT_WINDOW, (0, 255)).astype(np.uint8)
    side = max(pixels.shape)
    padding = [((side - length) // 2, (side - length + 1) // 2) for length in pixels.shape]
    return render_panel(*(np.pad(plane, padding).T[::-1, ::-1] for plane in (pixels, mask[:, :, index])), "CT")


def render_ultrasound(path: Path) -> Image.Image:
    """Show a breast ultrasound image."""
    return render_panel(np.asarray(Image.open(path).convert("L")), segment("rlunet_busi", path).mask, "Ultrasound")


def render_kidney(path: Path, mpp: float | None) -> Image.Image:
    """Show the square of a slide or tile in which the most pixels are segmented."""
    view = View(resolve_mpp(open_slide(path), mpp), KIDNEY_MPP)
    pixels = view.read(*(slice(0, side) for side in view.shape))
    mask = segment("convwin_hubmap", pixels, mpp=KIDNEY_MPP).mask
    side = min(KIDNEY_CROP, *mask.shape)
    density = uniform_filter(mask.astype(np.float32), side, mode="constant")
    corner = np.subtract(np.unravel_index(density.argmax(), mask.shape), side // 2).clip(
        0, np.subtract(mask.shape, side)
    )
    box = tuple(slice(start, start + side) for start in corner)
    return render_panel(pixels[box], mask[box], "Kidney tissue")


def capture_report(ct: Path) -> Image.Image:
    """Return a screenshot of the report that `medseg predict` writes for the CT."""
    options = webdriver.ChromeOptions()
    for argument in (*BROWSER_OPTIONS, *(["--no-sandbox"] if os.geteuid() == 0 else [])):
        options.add_argument(argument)
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with TemporaryDirectory() as directory, webdriver.Chrome(options, service) as browser:
        predict("rlunet_synapse", ct, directory)
        browser.set_window_size(*REPORT_WINDOW)
        browser.get(Path(directory, "report.html").as_uri())
        browser.execute_async_script(WAIT_FOR_IMAGES)
        return Image.open(BytesIO(browser.get_screenshot_as_png())).convert("RGB")


def main(ct: str, ultrasound: str, kidney: str, mpp: float | None = None, output: str = "docs/images") -> None:
    """Write masks.jpg and report.jpg.

    Args:
        ct: An abdominal CT as NIfTI.
        ultrasound: A breast ultrasound image.
        kidney: A kidney slide or tile that fits in memory.
        mpp: Its µm per pixel, if the file does not state it.
        output: The output directory.
    """
    panels = [render_ct(Path(ct)), render_ultrasound(Path(ultrasound)), render_kidney(Path(kidney), mpp)]
    strip = Image.new("RGB", (len(panels) * (PANEL_SIZE + GAP) - GAP, PANEL_SIZE), "white")
    for index, panel in enumerate(panels):
        strip.paste(panel, (index * (PANEL_SIZE + GAP), 0))
    Path(output).mkdir(parents=True, exist_ok=True)
    for name, image in {"masks": strip, "report": capture_report(Path(ct))}.items():
        image.save(Path(output, f"{name}.jpg"), quality=85, optimize=True)


if __name__ == "__main__":
    fire.Fire(main)
