"""The rules that `monai.bundle`, the model zoo, MONAI Label and MONAI Deploy set for a bundle.

Here the tests make the calls that the stock Label and Deploy apps make. `tests/hosts` starts this project's apps.
"""

import json
import shutil

import monai.bundle
import nibabel as nib
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from monai.transforms import SaveImaged

from medseg_networks.bundle.configs.common import get_channels
from medseg_networks.bundle.registry import SHIPPED, get_shipped_directory
from medseg_networks.bundle.workflow import run_workflow
from medseg_networks.demo.phantoms import make_phantom
from medseg_networks.models.checkpoint import verify_weights
from tests.helpers import ORIENTATIONS, assert_user_error, get_config_paths, parse_configs, read_voxels, run_python


@pytest.fixture(params=SHIPPED)
def shipped(request, tmp_path):
    return shutil.copytree(get_shipped_directory(request.param), tmp_path / request.param)


def test_the_required_files_exist(shipped):
    assert all((shipped / name).is_file() for name in ("LICENSE", "docs/README.md", "docs/data_license.txt"))
    assert (shipped / "models/model.pt").stat().st_size <= 10_000_000
    metadata = json.loads((shipped / "configs/metadata.json").read_text())
    assert metadata["version"] in metadata["changelog"]


def test_the_metadata_fits_the_schema(shipped, acdc, caplog):
    schema = acdc.parent / "meta_schema_20240725.json"
    if not schema.exists():
        pytest.skip(f"{schema} is missing")
    monai.bundle.verify_metadata(str(shipped / "configs/metadata.json"), str(schema))
    assert "metadata is verified with no error" in caplog.text


@pytest.mark.parametrize("names", ["train", "inference", "train evaluate", "train paper", "inference paper"])
def test_the_required_properties_exist_without_data(shipped, names):
    config = get_config_paths(shipped, names)
    kind = names.split()[0]
    workflow = monai.bundle.create_workflow(config_file=config, workflow_type=kind, bundle_root=str(shipped))
    assert workflow.check_properties() == []


@pytest.mark.slow
def test_load_verify_and_export(shipped):
    network = monai.bundle.load(shipped.name, bundle_dir=shipped.parent, device="cpu").eval()
    verify_weights(network)
    files = {
        "config_file": str(shipped / "configs/inference.json"),
        "meta_file": str(shipped / "configs/metadata.json"),
    }
    monai.bundle.verify_net_in_out("network_def", **files)
    monai.bundle.ckpt_export(bundle_root=str(shipped), **files)
    task = SHIPPED[shipped.name]
    window = torch.rand(2, len(get_channels(task)) * (1 + 2 * len(task.context)), *task.roi_size)
    torch.testing.assert_close(torch.jit.load(shipped / "models/model.ts")(window), network(window), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_monai_bundle_run_from_another_directory_with_a_yaml_overlay(untrained, phantoms, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "mine.yaml").write_text(
        "my_width: 8\nnetwork_def#width: '@my_width'\nepochs: 1\nlearning_rate: 1e-3\n"
    )
    for run_id, config in ((["training"], "train"), ([], "inference")):
        files = str([str(untrained / f"configs/{config}.json"), "mine.yaml"])
        options = ["--config_file", files, "--bundle_root", untrained, "--dataset_dir", phantoms]
        result = run_python("-m", "monai.bundle", "run", *run_id, *options, cwd=elsewhere)
        assert result.returncode == 0, result.stderr
    assert torch.load(untrained / "models/model.pt")["encoder.stages.0.project.bias"].shape == (8,)
    assert read_voxels(untrained / "eval/phantom0_seg.nii.gz").shape == read_voxels(phantoms / "phantom0.nii.gz").shape
    assert [path.name for path in elsewhere.iterdir()] == ["mine.yaml"]


@pytest.mark.parametrize(("config", "alias"), [("train", "training"), ("inference", "inference")])
def test_the_named_entry_point_equals_the_default_one(untrained, config, alias):
    parser = parse_configs(untrained, config)
    parser.resolve_macro_and_relative_ids()
    assert parser[alias] == parser["run"]


@pytest.mark.parametrize("host", ["label", "deploy"])
def test_the_four_entries_that_hosts_use_give_the_same_mask(trained, tmp_path, host):
    scan = make_phantom(100)[0].as_reoriented(ORIENTATIONS[29])
    scan.to_filename(path := tmp_path / "scan.nii.gz")
    run_workflow(trained, "inference", dataset_dir=path, output_dir=tmp_path)

    config = parse_configs(trained, "inference", device="cpu")
    network = config.get_parsed_content("network_def").eval()
    inferer = config.get_parsed_content("inferer")
    network.load_state_dict(torch.load(trained / "models/model.pt"), strict=False)
    before, after = (config.get_parsed_content(name).transforms for name in ("preprocessing", "postprocessing"))
    if host == "label":
        data = {"image": str(path)}
        after = [step for step in after if not isinstance(step, SaveImaged)]
    else:
        data = {"image": MetaTensor(np.array(scan.dataobj).astype(np.uint16), affine=scan.affine)}
        before = [step for step in before if "LoadImage" not in type(step).__name__]
        after = [step for step in after if "SaveImage" not in type(step).__name__]
    for step in before:
        data = step(data)
    batch = data["image"][None]
    data["pred"] = (inferer(batch, network) if host == "label" else inferer(inputs=batch, network=network.forward))[0]
    for step in after:
        data = step(data)

    np.testing.assert_array_equal(data["pred"].numpy(), read_voxels(tmp_path / "scan_seg.nii.gz")[None])
    np.testing.assert_allclose(data["pred"].affine, scan.affine, atol=1e-4)
    if host == "label":
        assert tuple(data["image"].meta["spatial_shape"]) == scan.shape
        np.testing.assert_allclose(data["image"].meta["original_affine"], nib.load(path).affine)


def run_label_training(bundle, phantoms):
    config = bundle / "configs/train.json"
    loader = {"load_path": str(bundle / "models/model.pt"), "load_dict": {"model": "$@network"}, "strict": False}
    overrides = {
        "train#trainer#max_epochs": 1,
        "train#dataset#data": [{"image": f"{phantoms}/phantom2.nii.gz", "label": f"{phantoms}/phantom2_gt.nii.gz"}],
        "validate#dataset#data": [],
        "train#handlers": [
            {"_target_": "CheckpointLoader", **loader},
            *json.loads(config.read_text())["train"]["handlers"],
        ],
    }
    monai.bundle.run("run", config_file=str(config), bundle_root=str(bundle), device="cpu", **overrides)


@pytest.mark.slow
def test_label_fine_tunes_on_one_case_and_the_old_weights_are_kept(trained, phantoms, tmp_path):
    bundle = shutil.copytree(trained, tmp_path / "bundle")
    run_label_training(bundle, phantoms)
    (kept,) = (bundle / "models/previous").iterdir()
    assert kept.read_bytes() == (trained / "models/model.pt").read_bytes()
    old, new = (torch.load(file)["head.classify.0.weight"].float() for file in (kept, bundle / "models/model.pt"))
    assert 0 < (new - old).norm() < 0.2 * old.norm()


def test_label_cannot_fine_tune_from_half_of_the_weights(trained, phantoms, tmp_path):
    bundle = shutil.copytree(trained, tmp_path / "bundle")
    state = torch.load(bundle / "models/model.pt")
    torch.save({name: value for name, value in state.items() if "decoder" not in name}, bundle / "models/model.pt")
    with assert_user_error("only in part"):
        run_label_training(bundle, phantoms)
