import json
from dataclasses import replace

import numpy as np
import pytest
from monai.bundle import ConfigParser

import medseg_networks
from medseg_networks.bundle.configs.generate import render_config_files, write_configs
from medseg_networks.bundle.configs.syntax import escape_text, to_json
from medseg_networks.bundle.registry import SHIPPED, get_shipped_directory
from medseg_networks.bundle.workflow import run_workflow
from tests.helpers import TINY, assert_user_error, parse_configs


@pytest.mark.parametrize("name", SHIPPED)
def test_the_committed_configs_are_current(name):
    committed = {file.name: file.read_text() for file in (get_shipped_directory(name) / "configs").iterdir()}
    assert committed == render_config_files(SHIPPED[name]), "run `make configs`"


def test_every_public_name_exists():
    assert all(callable(getattr(medseg_networks, name)) for name in medseg_networks.__all__)


def test_any_text_stays_text_in_a_config():
    random = np.random.default_rng(0)
    signs = [*"$@%#:'\"\\é [a", "::", "import os", "\n"]
    texts = ["".join(random.choice(signs, random.integers(1, 7))) for _ in range(300)]
    parser = ConfigParser(json.loads(to_json({"texts": [escape_text(text) for text in texts]})))
    assert parser.get_parsed_content("texts") == texts


@pytest.mark.slow
def test_another_task_trains_from_the_same_template(tmp_path, phantoms):
    labels = ("background", "$1/0", "@wall", "pool #3")
    task = replace(TINY, labels=labels, network="ConvWinUNet", network_options={"width": 8, "outputs": 2})
    write_configs(task, tmp_path)
    run_workflow(tmp_path, "train", dataset_dir=phantoms)
    run_workflow(tmp_path, "inference", dataset_dir=phantoms)
    assert parse_configs(tmp_path, "inference").get_parsed_content("labels") == list(labels)
    assert len(list((tmp_path / "eval").glob("*_seg.nii.gz"))) == 5


def test_a_misspelt_option_is_rejected_before_any_work(untrained, phantoms):
    with assert_user_error("epohcs: this bundle has no such option; did you mean epochs"):
        run_workflow(untrained, "train", dataset_dir=phantoms, epohcs=5)
    assert [path.name for path in untrained.iterdir()] == ["configs"]
