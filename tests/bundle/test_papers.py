"""paper.json with each of a bundle's workflows."""

import json
import shutil

import monai.bundle
import pytest
import torch

from medseg_networks.bundle.registry import SHIPPED, get_shipped_directory
from tests.downloads import OF_BUNDLE
from tests.helpers import assert_user_error, get_config_paths, parse_configs

MILLIONS = {"convwin_synapse": 41, "convwin_hubmap": 36}


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED)
def test_paper_json_fits_training_evaluation_and_inference(name, download, tmp_path):
    bundle = shutil.copytree(get_shipped_directory(name), tmp_path / name)
    assert not any("#" in key for key in json.loads((bundle / "configs/paper.json").read_text()))
    trainer = parse_configs(bundle, "train paper", output_dir=str(tmp_path)).get_parsed_content("train#trainer")
    assert sum(p.numel() for p in trainer.network.parameters()) // 10**6 == MILLIONS.get(name, 56)
    slides = name == "convwin_hubmap"
    recipe = (torch.optim.Adam, 200) if slides else (torch.optim.SGD, 150)
    assert (type(trainer.optimizer), trainer.state.max_epochs) == recipe

    def run_configs(names, **options):
        options |= {"bundle_root": str(bundle), "dataset_dir": str(download(OF_BUNDLE[name])), "network_def#width": 8}
        options |= {"roi_size": [176, 176], "spacing": 3.0, "network_def#decoder_width": 8} if slides else {}
        monai.bundle.run(config_file=get_config_paths(bundle, names), **options)

    with assert_user_error("paper/model.pt: no such weights file"):
        run_configs("inference paper")
    run_configs(
        "train paper", epochs=1, start_from="$None", **({"steps_per_epoch": 1, "batch_size": 2} if slides else {})
    )
    run_configs("train evaluate paper")
    run_configs("inference paper")
    assert (bundle / "models/model.pt").read_bytes() == (get_shipped_directory(name) / "models/model.pt").read_bytes()
    assert json.loads((bundle / "eval/metrics.json").read_text())["about"]["weights"].endswith("paper/model.pt")
    for mask in (bundle / "eval/masks").iterdir():
        assert mask.read_bytes() == (bundle / "eval" / mask.name).read_bytes()
