"""`medseg evaluate`, from two directories to the three files."""

import csv
import json
import re
import shutil

import numpy as np
import pytest

from medseg_networks.bundle.evaluate import evaluate_directories
from medseg_networks.datasets.case import Case
from medseg_networks.evaluation.pairs import Pair, ScoredCase
from medseg_networks.evaluation.statistics import summarize_scores
from medseg_networks.evaluation.volume_scores import Score
from tests.downloads import make_abdomen, make_tumour
from tests.evaluation.conftest import make_bar
from tests.helpers import assert_user_error, run_python, save_nifti


def list_case_dice(metrics):
    return [(case["case"], round(case["mean_dice"], 2)) for case in metrics["cases"]]


def test_writes_the_worst_case_first_and_escapes_names(evaluate_bars, tmp_path):
    names = {"good é": 10, "=1+1": 0, "<img src=x onerror=alert(1)>": 5}
    metrics = evaluate_bars({f"{name}_seg": n for name, n in names.items()}, dict.fromkeys(names, 10))
    assert list_case_dice(metrics) == [("=1+1", 0), ("<img src=x onerror=alert(1)>", 0.67), ("good é", 1)]
    assert metrics["summary"]["mean"]["missed"] == 1
    assert json.loads((tmp_path / "out/metrics.json").read_bytes()) == metrics
    rows = list(csv.DictReader((tmp_path / "out/metrics.csv").read_text("utf-8").splitlines()))
    assert [(row["case"], row["status"]) for row in rows[::2]] == [("'=1+1", "missed"), ("good é", "found")]
    assert float(rows[1]["hd95"]) == metrics["cases"][1]["structures"]["label 1"]["hd95"] == 7.5
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert page.index("=1+1") < page.index("&lt;img src=x") < page.index("good é")
    assert [source[:15] for source in re.findall(r'<img src="?([^ ]*)', page)] == ["data:image/jpeg"] * 3


def test_lists_unpaired_cases(evaluate_bars, tmp_path, capsys):
    metrics = evaluate_bars({"a_seg": 5, "b_seg": 5}, {"a": 1, "a_gt": 5, "c": 1, "c_gt": 5})
    assert list_case_dice(metrics) == [("a", 1)]
    assert (metrics["labels_without_prediction"], metrics["predictions_without_label"]) == (["c"], ["b"])
    for text in (capsys.readouterr().out, (tmp_path / "out/report.html").read_text("utf-8")):
        assert "1 labels have no prediction" in text


def test_pairs_equal_names_by_directory(evaluate_bars):
    metrics = evaluate_bars({"a/image_seg": 4, "ba/image_seg": 8}, {"a/image_gt": 4, "ba/image_gt": 8})
    assert list_case_dice(metrics) == [("a/image", 1), ("ba/image", 1)]


@pytest.mark.parametrize(
    ("predictions", "labels", "options", "message"),
    [
        ({"a": 5}, {"b": 5}, {}, "none of its masks"),
        ({"run1/a": 5, "run2/a": 5}, {"a": 5}, {}, "more than one prediction"),
        ({"a": 0}, {"a": 0}, {}, "nothing to score"),
        ({"a": 5}, {"a": 5}, {"protocol": "old"}, "protocol must be one of"),
        ({"a": 5}, {"a": 5}, {"bundle": "nonesuch"}, "not a bundle"),
    ],
)
def test_rejects_invalid_input(evaluate_bars, tmp_path, predictions, labels, options, message):
    with assert_user_error(message):
        evaluate_bars(predictions, labels, **options)
    assert not (tmp_path / "out").exists()


def test_rejects_all_cases_if_one_is_unreadable(evaluate_bars, tmp_path, caplog):
    save_nifti(tmp_path / "masks/b.nii.gz", make_bar(5)).write_bytes(b"cut")
    with assert_user_error("1 of 2 cases were rejected"):
        evaluate_bars({"a": 5}, {"a": 5, "b": 5})
    assert not (tmp_path / "out").exists()


def test_renumbers_btcv_labels_but_not_predictions(download, tmp_path):
    save_nifti(tmp_path / "masks/label0005.nii.gz", make_abdomen(5)[2], np.diag([-2, 2, 5, 1]))
    labels = download("btcv") / "Abdomen/RawData/Training/label"
    metrics = evaluate_directories(tmp_path / "masks", labels, tmp_path / "out")
    assert list_case_dice(metrics) == [("img0005", 1)]
    assert metrics["summary"]["mean"]["found"] == 8


def test_accepts_both_brats_numberings(download, tmp_path):
    for number, name, enhancing in (
        (0, "BraTS2021_00000_seg", 3),
        (2, "BraTS2021_00002", 4),
        (1, "BraTS-GLI-00001-000_seg", 4),
    ):
        mask = np.array([0, 1, 2, enhancing], np.uint8)[make_tumour(number)[1]]
        path = save_nifti(tmp_path / f"{number}/{name}.nii.gz", mask, np.diag([-1.5, -1.5, 1.5, 1]))
        metrics = evaluate_directories(path.parent, download("brats"), tmp_path / f"out{number}")
        assert (metrics["protocol"], metrics["summary"]["mean"]["dice"]["mean"]) == ("brats", 1)


def test_scores_busi_groups_separately(download, tmp_path):
    (tmp_path / "masks").mkdir()
    for name in ("benign (1)", "benign (4)", "malignant (1)", "normal (1)"):
        shutil.copy(next(download("busi").rglob(f"{name}_mask.png")), tmp_path / f"masks/{name}.png")
    groups = evaluate_directories(tmp_path / "masks", download("busi"), tmp_path / "out")["groups"]
    means = {name: group["mean"]["dice"]["mean"] for name, group in groups.items()}
    assert means == {"benign": pytest.approx((1 + 2 / 3) / 2), "malignant": 1, "normal": None}


def make_results(dice, patients):
    return [
        ScoredCase(Pair(Case(patient=str(patient)), ""), {"organ": Score("found", value, 0, 0)}, "mm")
        for value, patient in zip(dice, patients, strict=True)
    ]


def test_intervals_cover_the_true_mean_and_count_patients_rather_than_scans():
    random = np.random.default_rng(0)
    samples = random.normal(0.8, 0.05, (200, 30))
    intervals = np.array(
        [summarize_scores(make_results(dice, range(30)))["mean"]["dice"]["interval"] for dice in samples]
    )
    assert 0.89 < ((intervals[:, 0] < 0.8) & (intervals[:, 1] > 0.8)).mean() < 0.98
    repeated = summarize_scores(make_results(np.tile(samples[0], 4), [*range(30)] * 4))
    assert repeated["mean"]["dice"]["interval"] == pytest.approx(intervals[0])
    assert summarize_scores(make_results([0.5, 0.7], "aa"))["mean"]["dice"] == {"mean": 0.6, "interval": None}


@pytest.mark.slow
def test_scores_two_files_without_importing_torch_or_monai(tmp_path):
    files = save_nifti(tmp_path / "mask.nii", make_bar(5)), save_nifti(tmp_path / "label.nii.gz", make_bar(10))
    program = "from medseg_networks.cli import main; main()"
    result = run_python(
        "-X", "importtime", "-c", program, "evaluate", *files, "--output", tmp_path, "--tolerance", "7.5"
    )
    assert re.search(r"label 1 +66.67 +7.50 +100.00", result.stdout)
    assert "scipy" in result.stderr
    assert not re.search(r"\| +(torch|monai)\b", result.stderr)
