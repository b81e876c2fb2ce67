"""An evaluation replaces nothing but an earlier run of itself, and keeps that."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from medseg_networks import MedsegError
from medseg_networks.bundle.workflow import run_workflow
from medseg_networks.rendering import GENERATOR_TAG
from tests.helpers import assert_user_error


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("page", ["<p>notes</p>", f"{GENERATOR_TAG}<title>Segmentation results</title>"])
def test_keeps_a_report_of_another_kind_and_writes_beside_it(evaluate_bars, tmp_path, page):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/report.html").write_text(page)
    for _ in range(2):
        evaluate_bars({"a": 5}, {"a": 10})
    assert (tmp_path / "out/report.html").read_text() == page
    assert "66.67" in (tmp_path / "out/evaluation.html").read_text("utf-8")
    assert not (tmp_path / "out/previous").exists()


@pytest.mark.parametrize(
    "files",
    [{"metrics.csv": "a,b"}, {"metrics.json": '{"loss": 1}'}, {"metrics.json": "[1"}, {"metrics.json": "[]"}],
)
def test_rejects_a_users_file_and_keeps_it_on_overwrite(evaluate_bars, tmp_path, files):
    ((name, text),) = files.items()
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text(text)
    with assert_user_error(f"{name}: exists and is not a result of medseg evaluate"):
        evaluate_bars({"a": 5}, {"a": 10})
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == [text]
    evaluate_bars({"a": 5}, {"a": 10}, overwrite=True)
    assert [path.read_text() for path in (tmp_path / "out/previous").glob("*/*")] == [text]


@pytest.mark.parametrize("change", [{"model": "other"}, {"protocol": "brats"}, {"tolerance": 1.0}])
def test_rejects_another_evaluation(evaluate_bars, tmp_path, change):
    evaluate_bars({"a": 5}, {"a": 10})
    before = read_files(tmp_path / "out")
    with assert_user_error("holds another evaluation"):
        evaluate_bars({"a": 6}, {"a": 10}, **change)
    assert read_files(tmp_path / "out") == before


def test_rejects_an_edited_table(evaluate_bars, tmp_path):
    evaluate_bars({"a": 5}, {"a": 10})
    with (tmp_path / "out/metrics.csv").open("a") as file:
        file.write("checked,\n")
    with assert_user_error("metrics.csv: exists and was edited"):
        evaluate_bars({"a": 5}, {"a": 10})


def test_keeps_the_earlier_run_when_the_masks_changed(evaluate_bars, tmp_path):
    first = evaluate_bars({"a": 5}, {"a": 10})
    second = evaluate_bars({"a": 10}, {"a": 10})
    (backup,) = (tmp_path / "out/previous").iterdir()
    assert sorted(path.name for path in backup.iterdir()) == ["metrics.csv", "metrics.json", "report.html"]
    assert json.loads((backup / "metrics.json").read_bytes()) == first != second
    assert json.loads((tmp_path / "out/metrics.json").read_bytes()) == second


def test_lets_one_of_two_concurrent_evaluations_write(evaluate_bars, tmp_path):
    evaluate_bars({"a": 5}, {"a": 10}, output="first")
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(evaluate_bars, {"a": size}, {}, model=f"model{size}") for size in (4, 8)]
    (rejected,) = [future.exception() for future in futures if future.exception()]
    (written,) = [future.result() for future in futures if not future.exception()]
    assert isinstance(rejected, MedsegError)
    assert json.loads((tmp_path / "out/metrics.json").read_bytes()) == written


@pytest.mark.slow
def test_evaluate_json_rejects_another_subset_before_writing_a_mask(trained, phantoms, tmp_path):
    options = {"dataset_dir": phantoms, "output_dir": tmp_path, "logs": False}
    run_workflow(trained, "train evaluate", **options)
    before = read_files(tmp_path)
    with assert_user_error("holds another evaluation"):
        run_workflow(trained, "train evaluate", **options, subset="validation")
    assert read_files(tmp_path) == before
    run_workflow(trained, "train evaluate", **options, subset="validation", overwrite=True)
    assert json.loads((tmp_path / "metrics.json").read_bytes())["about"]["subset"] == "validation"
