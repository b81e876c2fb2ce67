"""The cohort report, in a real browser at the size of a laptop's screen."""

import os
import shutil

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

from medseg_networks import predict
from medseg_networks.rendering import GENERATOR_TAG
from medseg_networks.rendering.overlay import render_layers
from medseg_networks.results import report
from medseg_networks.results.store import ResultStore
from medseg_networks.results.views import rebuild_views
from tests import dicom
from tests.helpers import assert_user_error, run_cli, save_nifti
from tests.results.helpers import ORGANS, SCAN, VOXELS, make_size, save_phantom, write_record

BROWSER_OPTIONS = [
    *("--headless", "--disable-gpu", "--window-size=1366,768", "--no-first-run"),
    *("--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"),
]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    driver = shutil.which("chromedriver")
    if not program or not driver:
        pytest.skip("chromium and chromedriver are not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for option in (*BROWSER_OPTIONS, *["--no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(option)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        yield session


def find_element(browser, selector):
    return browser.find_element("css selector", selector)


def get_texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def list_case_names(browser):
    return get_texts(browser, "#cases tbody td:first-child")


@pytest.mark.slow
@pytest.mark.parametrize("is_embedded", [True, False])
def test_case_has_three_views_and_names_stay_text(browser, trained, tmp_path, monkeypatch, is_embedded):
    monkeypatch.setattr(report, "MAX_EMBEDDED_BYTES", 10**6 * is_embedded)
    name = "<img src=x onerror=document.title=1> #1%"
    voxels = VOXELS.astype(np.float32)
    voxels[0, 0, 0] = np.nan
    save_nifti(tmp_path / f"in/{name}.nii", voxels, SCAN.affine)
    (tmp_path / "in/<!--<script>cut.nii").touch()
    dicom.write_files(tmp_path / "export", dicom.make_slices(VOXELS, SCAN.affine, "CT"))
    with assert_user_error("1 of 2 scans"):
        predict(trained, [tmp_path / "in", tmp_path / "export"], tmp_path / "out", name_by="directory")
    if is_embedded:
        shutil.rmtree(tmp_path / "out/report_parts")
    assert str(tmp_path) not in (tmp_path / "out/report.html").read_text("utf-8")
    browser.get((tmp_path / "out/report.html").as_uri())
    assert "rejected: <!--<script>cut.nii: cannot be read" in get_texts(browser, "#cases td.rejected")[0]
    assert "it is CT" in get_texts(browser, "#cases td.skipped")[0]
    browser.find_elements("css selector", "#cases tbody tr")[list_case_names(browser).index(name)].click()
    WebDriverWait(browser, 10).until(lambda _: get_texts(browser, "#views figcaption"))
    assert [text.split(",")[0] for text in get_texts(browser, "#views figcaption")] == ["axial", "coronal", "sagittal"]

    def capture_view():
        return find_element(browser, "#views figcaption").text, find_element(browser, ".layers").screenshot_as_png

    find_element(browser, "#views input").send_keys(Keys.HOME, Keys.RIGHT)
    second = capture_view()
    origin = ScrollOrigin.from_element(find_element(browser, ".layers"))
    ActionChains(browser).scroll_from_origin(origin, 0, 100).perform()
    third = capture_view()
    find_element(browser, "#overlay").click()
    assert (second[0], third[0]) == ("axial, slice 2 of 8", "axial, slice 3 of 8")
    assert len({second[1], third[1], capture_view()[1]}) == 3
    assert not find_element(browser, "img.overlay").is_displayed()
    find_element(browser, "figure:last-child .layers").click()
    assert capture_view()[0].startswith("sagittal")
    assert (browser.title, find_element(browser, "#case-name").text) == ("Segmentation results", name)
    assert "1 NaN" in find_element(browser, ".repair").text
    assert find_element(browser, ".swatch").value_of_css_property("background-color") == "rgba(0, 114, 178, 1)"
    assert browser.get_log("browser") == []


@pytest.mark.slow
@pytest.mark.parametrize("view_count", [1, 2])
def test_image_fills_its_view(browser, tmp_path, view_count):
    write_record(tmp_path, "a", [make_size("lesion", 1.0)])
    layers = render_layers(np.ones((20, 40)), np.ones((20, 40)), (0, 1))
    view = {"name": "image", "start": 0, "slices": [layers]}
    report.write_preview(ResultStore(tmp_path), "a", {"views": [view] * view_count, "legend": {}})
    browser.get(rebuild_views(tmp_path).as_uri())
    width = find_element(browser, ".layers").size["width"]
    for selector in ("img.scan", "img.overlay"):
        assert find_element(browser, selector).size == pytest.approx({"width": width, "height": width / 2}, abs=1)


@pytest.mark.slow
def test_cohort_of_2000_cases_is_sorted_filtered_and_plotted(browser, tmp_path):
    for number in range(2000):
        sizes = [make_size(organ, 100.0 + number % 50, confidence=0.9 - 0.2 * (number == 9)) for organ in ORGANS]
        if number in (5, 6):
            sizes[4] |= {"volume_ml": 900.0} if number == 5 else {"volume_ml": 3.0, "status": "truncated"}
        write_record(tmp_path, f"case{number}", sizes, flags=["unusual"] * (number == 1999))
    browser.get(rebuild_views(tmp_path).as_uri())
    assert list_case_names(browser)[:4] == ["case1999", "case5", "case9", "case0"]
    assert len(list_case_names(browser)) == 100
    for selector in ("html", "#cases .scroller"):
        element = find_element(browser, selector)
        assert element.get_property("scrollWidth") <= element.get_property("clientWidth")
    ActionChains(browser).send_keys(Keys.DOWN).perform()
    assert find_element(browser, "#case-name").text == "case5"

    liver_header = find_element(browser, "#cases th:nth-child(8)")
    for expected in ("case6", "case5"):
        liver_header.click()
        assert list_case_names(browser)[0] == expected
    find_element(browser, "#search").send_keys("CASE199")
    assert (len(list_case_names(browser)), find_element(browser, "#match-count").text) == (11, "11 of 2,000")
    Select(find_element(browser, "#group")).select_by_value("flagged")
    assert list_case_names(browser) == ["case1999"]

    find_element(browser, "[aria-controls=distributions]").click()
    assert get_texts(browser, "#distributions b") == list(ORGANS)
    assert get_texts(browser, "circle.outlier title") == ["case5: 900 mL"]
    assert get_texts(browser, "circle.truncated title") == ["case6: 3.0 mL"]
    assert len(get_texts(browser, "circle")) == 8 * 2000
    assert browser.get_log("browser") == []


def test_outliers_include_small_volumes_of_a_widely_spread_organ():
    volumes = [4.0, *np.geomspace(80, 400, 20), 3000.0]
    assert np.flatnonzero(report.find_outliers(volumes)).tolist() == [0, 21]
    assert not report.find_outliers(volumes[:9]).any()


def test_evaluation_report_in_the_same_directory_is_kept(trained, tmp_path):
    page = f"{GENERATOR_TAG}<title>Segmentation scores</title>"
    (tmp_path / "report.html").write_text(page)
    predict(trained, save_phantom(tmp_path / "in/a.nii"), tmp_path)
    assert (tmp_path / "report.html").read_text() == page
    assert run_cli("report", tmp_path).stdout == f"{tmp_path / 'segmentation.html'}\n"


def test_report_command_rejects_another_directory(tmp_path):
    result = run_cli("report", tmp_path)
    assert (result.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "give an output directory of medseg predict" in result.stderr
