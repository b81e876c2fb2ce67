"""`medseg compare`."""

import csv
import json

import numpy as np
import pytest
from scipy import stats

from medseg_networks.evaluation.comparison import Evaluation, compare_evaluations
from medseg_networks.evaluation.comparison_report import compare_directories, derive_model_names
from tests.evaluation.conftest import make_bar
from tests.helpers import assert_user_error, run_cli


def make_evaluation(name, dice, patients=None):
    """Build an evaluation from Dice scores of shape (cases, structures)."""
    structures = [f"organ {index}" for index in range(dice.shape[1])]
    cases = {
        f"case{index:03}": {
            "patient": str(index if patients is None else patients[index]),
            "structures": {key: {"status": "found", "dice": value} for key, value in zip(structures, row, strict=True)},
        }
        for index, row in enumerate(dice.tolist())
    }
    return Evaluation(name, {"protocol": "standard", "summary": {"structures": structures}}, cases)


def test_matches_scipy_and_detects_a_small_paired_shift():
    random = np.random.default_rng(0)
    reference = random.uniform(0.5, 0.9, (30, 2))
    shift = random.normal((0.01, 0), 0.005, (30, 2))
    differences = compare_evaluations([make_evaluation("a", reference), make_evaluation("b", reference + shift)])
    samples = [shift[:, 0], shift[:, 1], shift.mean(1)]
    p_values = [stats.wilcoxon(sample).pvalue for sample in samples]
    assert [each.structure for each in differences] == ["organ 0", "organ 1", "mean"]
    assert [each.difference for each in differences] == pytest.approx([sample.mean() for sample in samples])
    assert [each.p_value for each in differences] == pytest.approx(p_values)
    assert [each.adjusted_p_value for each in differences] == pytest.approx(stats.false_discovery_control(p_values))
    assert [each.is_significant for each in differences] == [True, False, True]
    expected = stats.bootstrap([samples[0]], np.mean, method="percentile", rng=0).confidence_interval
    assert differences[0].interval == pytest.approx(expected, abs=2e-4)


def test_counts_patients_instead_of_scans():
    reference = np.full((5, 1), 0.5)
    improved = reference + np.linspace(0.01, 0.05, 5)[:, None]
    (once,) = compare_evaluations([make_evaluation("a", reference), make_evaluation("b", improved)])
    (repeated,) = compare_evaluations(
        [
            make_evaluation("a", np.tile(reference, (4, 1))),
            make_evaluation("b", np.tile(improved, (4, 1)), [*range(5)] * 4),
        ]
    )
    assert repeated.p_value == once.p_value == 2 / 2**5
    assert repeated.interval == pytest.approx(once.interval)


def test_writes_the_table_and_a_page_with_names_as_text(evaluate_bars, tmp_path):
    labels = {"a": 10, "<b>": 10, "c": 10}
    evaluate_bars({"a": 10, "<b>": 10, "c": 10}, labels, "masks1", "runs/=old/eval")
    evaluate_bars({"a": 9, "<b>": 5, "c": 10}, labels, "masks2", "runs/<i>new/eval")
    result = run_cli("compare", "runs/=old/eval", "runs/<i>new/eval", "--output", "out", cwd=tmp_path)
    assert result.returncode == 0
    assert "With 3 patient(s), no difference can reach" in result.stdout
    rows = list(csv.DictReader((tmp_path / "out/comparison.csv").read_text("utf-8").splitlines()))
    assert [(row["reference"], row["model"], row["metric"]) for row in rows] == [
        ("'=old", "<i>new", metric) for metric in ("dice", "hd95", "surface_dice")
    ]
    assert float(rows[0]["difference"]) == pytest.approx((18 / 19 + 2 / 3 + 1) / 3 - 1)
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert "<i>" not in page
    assert page.index(">&lt;b&gt;</th>") < page.index(">a</th>")
    assert ">c</th>" not in page


def test_counts_a_false_positive_against_a_model_where_the_other_is_unscored(evaluate_bars, tmp_path):
    with_false_positive = make_bar(5)
    with_false_positive[9, 0] = 2
    evaluate_bars({"a": 5, "b": 5}, {"a": 5, "b": 5}, "masks1", "first")
    evaluate_bars({"a": with_false_positive, "b": 5}, {}, "masks2", "second")
    differences = compare_directories([tmp_path / "first", tmp_path / "second"], tmp_path / "out")
    dice = {each.structure: each.difference for each in differences if each.metric == "dice"}
    assert dice == {"label 1": 0, "label 2": -1, "mean": -0.5}
    assert {each.p_value for each in differences} == {1}


@pytest.mark.parametrize(
    ("predictions", "labels", "options", "message"),
    [
        ({"a": 5}, {}, {}, "different cases: 1 are in only one, such as b"),
        ({"a": 5, "b": 5}, {}, {"protocol": "brats"}, "differ in protocol, standard and brats"),
        ({"a": 5, "b": 5}, {}, {"tolerance": 1.0}, "differ in tolerance"),
        ({"a": 5, "b": 5}, {"b": 7}, {}, "different labels: label 1 of b has 60 and 42 voxels"),
    ],
)
def test_rejects_incomparable_evaluations(evaluate_bars, tmp_path, predictions, labels, options, message):
    evaluate_bars({"a": 5, "b": 5}, {"a": 10, "b": 10}, "masks1", "first")
    evaluate_bars(predictions, labels, "masks2", "second", **options)
    with assert_user_error(message):
        compare_directories([tmp_path / "first", tmp_path / "second"], tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["first"], "at least 2 evaluation directories, got 1"),
        (["first", "first"], "2 distinct directories"),
        (["first", "masks"], "masks: has no metrics.json"),
        (["first", "other.json"], "other.json: is not a result of medseg evaluate"),
        (["first", "masks", "--names", "a"], "2 distinct directories and --names, got a"),
    ],
)
def test_rejects_invalid_arguments(evaluate_bars, tmp_path, arguments, message):
    evaluate_bars({"a": 5}, {"a": 10}, output="first")
    (tmp_path / "other.json").write_text(json.dumps({"cases": 3}))
    result = run_cli("compare", *arguments, "--output", "out", cwd=tmp_path)
    assert result.returncode == 1
    assert message in result.stderr


def test_keeps_an_evaluations_report_and_another_comparison(evaluate_bars, tmp_path):
    for size in (5, 6, 7):
        evaluate_bars({"a": size}, {"a": 10}, f"masks{size}", f"model{size}")
    output = tmp_path / "model5"
    report = (output / "report.html").read_bytes()
    for _ in range(2):
        compare_directories([output, tmp_path / "model6"], output)
    assert (output / "report.html").read_bytes() == report
    assert "model6 against model5" in (output / "comparison.html").read_text("utf-8")
    with assert_user_error("comparison.csv: exists"):
        compare_directories([output, tmp_path / "model7"], output)


@pytest.mark.parametrize(
    ("paths", "expected"),
    [("r/a/seed0 r/b/seed0", "a b"), ("a/x b/y", "a/x b/y"), ("a a/b", "a a/b"), ("a/e a/b/e", "e b/e")],
)
def test_derives_distinct_model_names(tmp_path, paths, expected):
    assert derive_model_names([tmp_path / path for path in paths.split()]) == expected.split()
