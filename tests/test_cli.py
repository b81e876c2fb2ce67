import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from medseg_networks import __version__
from medseg_networks.bundle.configs.syntax import escape_text
from medseg_networks.bundle.registry import SHIPPED, get_shipped_directory
from tests.helpers import compute_mean_dice, read_voxels, run_cli, run_python


@pytest.fixture
def medseg(tmp_path):
    return partial(run_cli, cwd=tmp_path)


def test_list_names_the_directory_and_imports_neither_torch_nor_monai():
    result = run_python("-X", "importtime", "-m", "medseg_networks", "list")
    assert str(get_shipped_directory("rlunet_acdc")) in result.stdout
    assert "fire" in result.stderr
    assert not re.search(r"\| +(torch|monai)\b", result.stderr)


def test_predict_takes_any_file_name_as_it_is(medseg, trained, phantoms, tmp_path):
    names = ["$1", "@a #2 [é]", "%x,y"]
    for name in names:
        shutil.copy(phantoms / "phantom0.nii.gz", tmp_path / f"{name}.nii.gz")
    result = medseg("predict", trained, *(f"{name}.nii.gz" for name in names), "--output", "1.10")
    assert result.returncode == 0, result.stderr
    for name in names:
        assert (
            compute_mean_dice(
                read_voxels(tmp_path / f"1.10/{name}_seg.nii.gz"), read_voxels(phantoms / "phantom0_gt.nii.gz")
            )
            > 0.8
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict nonesuch a.nii --output out", "nonesuch: not a bundle"),
        ("predict rlunet_acdc --output out", "no scans were given"),
        ("predict rlunet_acdc a.nii --output out", "a.nii: no such file"),
        ("predict rlunet_acdc a.nii --output out --format stl", "format must be one of"),
        ("predict rlunet_acdc a.nii --output out --overlay b.yaml", "b.yaml: not an overlay"),
        ("predict rlunet_acdc a.nii --output out --device gpu", "gpu: this device cannot be used"),
        ("train rlunet_acdc --epochs many", "whole number"),
        ("train rlunet_acdc --data missing", "missing: no such file"),
    ],
)
def test_a_user_error_is_one_line_and_leaves_nothing_behind(medseg, tmp_path, arguments, message):
    result = medseg(*arguments.split())
    assert result.returncode == 1
    assert re.fullmatch(f"medseg: .*{message}.*\n", result.stderr)
    assert not list(tmp_path.iterdir())


def test_an_unknown_option_fails_before_any_work(medseg, trained, phantoms, tmp_path):
    result = medseg("predict", trained, phantoms, "--output", "out", "--devise", "cpu")
    assert result.returncode == 2
    assert "--devise" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_shipped_bundle_is_trained_in_a_copy(medseg, phantoms, tmp_path):
    shipped = get_shipped_directory("rlunet_acdc") / "models/model.pt"
    before = shipped.read_bytes()
    (tmp_path / "quick.yaml").write_text("steps_per_epoch: 2\nbatch_size: 2\n")
    arguments = ["train", "rlunet_acdc", "--data", phantoms, "--epochs", "1", "--overlay", "quick.yaml"]
    result = medseg(*arguments)
    assert result.returncode == 0, result.stderr
    assert shipped.read_bytes() == before != (tmp_path / "rlunet_acdc_trained/models/model.pt").read_bytes()
    assert "is a bundle already" in medseg(*arguments).stderr
    assert medseg("predict", "rlunet_acdc_trained", phantoms / "phantom0.nii.gz", "--output", "out").returncode == 0


def test_version_is_the_packages(medseg):
    assert medseg("--version").stdout == f"medseg {__version__}\n"


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_closed_pipe_prints_no_error(unbuffered):
    read_end, write_end = os.pipe()
    os.close(read_end)
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    with os.fdopen(write_end) as pipe:
        command = [sys.executable, "-m", "medseg_networks", "list"]
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, env=environment)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.parametrize("name", SHIPPED)
def test_info_shows_the_labels_input_scores_and_terms(medseg, name):
    spec = SHIPPED[name]
    text = medseg("info", name).stdout
    assert all(f"{value} {label}" in text for value, label in enumerate(spec.labels) if value)
    assert f"window: {' × '.join(map(str, spec.roi_size))}" in text
    assert all(str(score) in text for score in spec.metadata["eval_metrics"].values())
    assert (get_shipped_directory(name) / "docs/data_license.txt").read_text().splitlines()[0] in text


def test_info_gives_no_shipped_score_for_other_weights_and_evaluates_nothing(medseg, tmp_path):
    bundle = shutil.copytree(get_shipped_directory("rlunet_acdc"), tmp_path / "copy")
    (bundle / "models/model.pt").write_bytes(b"other weights")
    path = bundle / "configs/inference.json"
    labels = ["background", escape_text("@tumour #1"), "$open('evaluated', 'w')"]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"labels": labels}))
    text = medseg("info", bundle).stdout
    assert "scores: none recorded" in text
    assert "1 @tumour #1, 2 $open(" in text
    assert not (tmp_path / "evaluated").exists()


def test_info_reads_a_bundle_of_the_first_release(medseg):
    assert "input: MR volumes" in medseg("info", Path(__file__).parent / "stored/bundle_0.1.0").stdout


def test_phantoms_are_never_written_among_other_files(medseg, tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "is not empty" in medseg("phantoms", ".").stderr
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
