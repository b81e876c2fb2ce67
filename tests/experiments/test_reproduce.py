"""`medseg reproduce`, and the rows of the papers' tables."""

import csv
import json
from pathlib import Path

import pytest
import torch
from monai.bundle import ConfigParser

from medseg_networks.bundle.registry import SHIPPED, get_shipped_directory
from medseg_networks.experiments.formats import RowResult, TableResult, format_latex, format_markdown
from medseg_networks.experiments.runs import merge_paper_config
from medseg_networks.experiments.scales import create_scale
from medseg_networks.experiments.tables import TABLES
from tests.helpers import run_cli

PAGE = Path(__file__).parents[2] / "docs/papers.md"
TINY = {"epochs": 1, "steps_per_epoch": 2, "batch_size": 2, "roi_size": [32, 32], "network_def#width": 8}


def parse_row(table, row, *overrides):
    parser = ConfigParser()
    parser.read_config(get_shipped_directory(table.bundle) / "configs/train.json")
    parser.update(merge_paper_config(table.bundle, *overrides, row.options) | {"device": "cpu"})
    return parser


def count_parameters(parser):
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in parser.get_parsed_content("network_def").parameters())


def test_builds_tables_5_and_6_at_the_papers_size():
    rows = [parse_row(table, row) for table in (TABLES["rlunet-table5"], TABLES["rlunet-table6"]) for row in table.rows]
    recipes = [(getattr(row.get_parsed_content("loss"), "ce", "L2"), row["learning_rate"]) for row in rows]
    assert recipes == [*[(0.4, 0.05)] * 4, ("L2", 0.05), (0.3, 0.05), ("L2", 0.01), ("L2", 0.05), ("L2", 0.1)]
    sizes = [count_parameters(row) for row in rows[:6]]
    assert sizes[0] < sizes[1] < sizes[2] < sizes[3] == sizes[4] == sizes[5]
    assert (round(sizes[0] / 1e6), round(sizes[3] / 1e6)) == (27, 56)


@pytest.mark.slow
@pytest.mark.parametrize("table", [table for table in TABLES.values() if len(table.rows) > 1], ids=lambda t: t.name)
def test_each_row_takes_a_distinct_training_step(table):
    outcomes = set()
    for row in table.rows:
        parser = parse_row(table, row, create_scale("compact", table).options, TINY)
        torch.manual_seed(0)
        channel_count = 3 if table.bundle == "convwin_hubmap" else 1
        batch = {"image": torch.rand(2, channel_count, 46, 46), "label": torch.randint(2, (2, 1, 46, 46)).byte()}
        batch = parser.get_parsed_content("augmentation")(batch)
        network = parser.get_parsed_content("network")
        parser.get_parsed_content("loss")(network(batch["image"]), batch["label"]).backward()
        assert all(parameter.grad is not None for parameter in network.parameters())  # DDP requires this.
        parser.get_parsed_content("optimizer").step()
        outcomes.add(sum(parameter.double().sum().item() for parameter in network.parameters()))
    assert len(outcomes) == len(table.rows)


def test_rows_that_share_a_directory_have_equal_options():
    options_by_directory = {}
    for table in TABLES.values():
        structures = SHIPPED[table.bundle].regions or SHIPPED[table.bundle].labels
        assert all(column.structure in ("", *structures) for column in table.columns)
        for row in table.rows:
            assert options_by_directory.setdefault((table.bundle, row.name), row.options) == row.options
            assert len(row.published) in (0, len(table.columns))


def test_docs_have_every_table_and_published_score():
    lines = PAGE.read_text("utf-8").splitlines()
    for table in TABLES.values():
        assert any(f"`{table.name}`" in line for line in lines)
        for row in table.rows:
            assert any(all(f"{score:.2f}" in line for score in row.published) for line in lines), row


def test_formats_group_means_seeds_and_special_characters():
    def make_metrics(benign, malignant):
        groups = {"benign": benign, "malignant": malignant}
        return {"groups": {name: {"mean": {"dice": {"mean": dice}}} for name, dice in groups.items()}}

    table = TABLES["rlunet-table4"]
    row = RowResult(table.rows[0], {0: make_metrics(0.8, 0.6), 1: make_metrics(0.9, 0.6)})
    result = TableResult(table, [row], "paper", ['{"a_b": "5%"}'])
    cells = [cell.strip() for cell in format_markdown(result).splitlines()[4].strip("|").split("|")]
    assert cells == ["RL-Unet", "2", "85.00 ± 7.07", "74.92", "60.00 ± 0.00", "66.09", "72.50 ± 3.54", "70.51"]
    assert r"RL-Unet & 2 & 85.00 $\pm$ 7.07 & 74.92" in format_latex(result)
    assert r'\{"a\_b": "5\%"\}' in format_latex(result)


def test_lists_the_tables():
    assert all(name in run_cli("reproduce").stdout for name in TABLES)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("table7", "TABLE must be one of rlunet-table1"),
        ("rlunet-table5 --rows dusm,7", "--rows of rlunet-table5 must be one of 'baseline'"),
        ("rlunet-table5 --seeds 1-3", "--seeds must be non-negative integers"),
        ("rlunet-table5 --scale small", "--scale must be one of"),
        ("rlunet-table3", "has none of the test patients of rlunet_acdc"),
    ],
)
def test_rejects_invalid_arguments_before_writing(phantoms, tmp_path, arguments, message):
    result = run_cli("reproduce", *arguments.split(), "--data", phantoms, "--output", tmp_path / "out")
    assert result.returncode == 1
    assert message in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_runs_resumes_and_writes_the_table(download, tmp_path):
    def reproduce_rows(*arguments, **options):
        (tmp_path / "overlay.json").write_text(json.dumps(TINY | options))
        common = ("--data", download("btcv"), "--output", "out", "--scale", "compact", "--overlay", "overlay.json")
        return run_cli("reproduce", "rlunet-table5", *common, *arguments, cwd=tmp_path)

    assert "Estimated training time" in reproduce_rows("--rows", "baseline", "--estimate").stdout
    assert not (tmp_path / "out").exists()
    assert reproduce_rows("--rows", "baseline").returncode == 0
    run_directory = tmp_path / "out/runs/compact/rlunet_synapse/baseline/seed0"
    weights_time = (run_directory / "model.pt").stat().st_mtime_ns
    metrics = json.loads((run_directory / "metrics.json").read_bytes())
    assert (metrics["protocol"], metrics["about"]["subset"]) == ("transunet", "test")

    (run_directory / "metrics.json").unlink()  # as if interrupted between training and scoring
    (run_directory / "metrics.csv").unlink()
    result = reproduce_rows("--rows", "1", "--seeds", "0,1")
    assert result.returncode == 0
    assert (run_directory / "model.pt").stat().st_mtime_ns == weights_time
    assert (run_directory / "model.pt").read_bytes() != (run_directory.parent / "seed1/model.pt").read_bytes()
    assert "1 of 1 runs have finished" in reproduce_rows("--rows", "baseline").stdout

    rows = list(csv.DictReader((tmp_path / "out/rlunet-table5-compact.csv").read_text("utf-8").splitlines()))
    assert float(rows[0]["mean"]) == pytest.approx(100 * metrics["summary"]["mean"]["dice"]["mean"])
    assert [(row["row"], row["seeds"], row["published"]) for row in rows[:3:2]] == [
        ("baseline", "1", "77.28"),
        ("resmlp", "0", "78.36"),
    ]
    for suffix in ("md", "tex"):
        text = (tmp_path / f"out/rlunet-table5-compact.{suffix}").read_text("utf-8")
        assert "Compact scale" in text
        assert "not run" in text
    assert "another value of epochs" in reproduce_rows("--rows", "baseline", epochs=2).stderr
