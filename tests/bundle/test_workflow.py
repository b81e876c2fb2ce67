from pathlib import Path

import pytest

from medseg_networks import check_options, running_config
from medseg_networks.bundle.registry import get_shipped_directory
from medseg_networks.bundle.workflow import build_workflow
from medseg_networks.datasets.kinds import IMAGE_KIND, SLIDE_KIND, VOLUME_KIND, select_pipeline_kind
from tests.helpers import assert_user_error

FIRST_RELEASE = Path(__file__).parents[1] / "stored/bundle_0.1.0"


def load_with_overlay(path, text, encoding="utf-8", **options):
    path.write_text(text, encoding=encoding)
    return build_workflow(get_shipped_directory("rlunet_acdc"), "train", path, logs=False, **options).parser


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"learning_rate": 1e-2, "optimizer#eps": 1e-8, "cache_dir": "größe"}'),
        ("a.json", '{"learning_rate": "1e-2", "optimizer#eps": 1e-8, "cache_dir": "größe"}'),
        ("a.yaml", "learning_rate: 1e-2\noptimizer#eps: 1E-8\ncache_dir: größe\n"),
    ],
)
def test_an_overlay_is_read_as_editors_save_it(tmp_path, name, text, encoding):
    parser = load_with_overlay(tmp_path / name, text, encoding)
    assert (parser["learning_rate"], parser["optimizer#eps"], parser["cache_dir"]) == (0.01, 1e-8, "größe")


def test_options_override_the_overlay_and_lists_can_be_extended(tmp_path):
    parser = load_with_overlay(tmp_path / "a.yaml", "epochs: 3\n+imports: [$import json]\n", epochs=4)
    assert parser["epochs"] == 4
    assert parser["imports"][-2:] == ["$import medseg_networks", "$import json"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rate: 0,001", "learning_rate must be a number.*got '0,001'"),
        ("minutes: 1,5", "minutes must be a number"),
        ("roi_size: 96,96", "roi_size must be a list of numbers"),
        ("- epochs", "not an overlay for train.json"),
        ("nonesuch#a: 1", "not an overlay for train.json"),
    ],
)
def test_a_malformed_value_is_rejected_by_name(tmp_path, text, message):
    with assert_user_error(message):
        load_with_overlay(tmp_path / "a.yaml", text)


@pytest.mark.parametrize("config", ["inference", "train"])
def test_the_migration_adds_the_options_that_the_first_release_lacks(config):
    workflow = build_workflow(FIRST_RELEASE, config, logs=False)
    assert [workflow.parser[name] for name in ("layout", "modality", "regions")] == ["beside", "MR", None]
    assert not {"layout", "modality", "regions", "_migrated_"} & running_config(workflow).keys()


@pytest.mark.parametrize(
    ("name", "kind"), [("rlunet_synapse", VOLUME_KIND), ("rlunet_busi", IMAGE_KIND), ("convwin_hubmap", SLIDE_KIND)]
)
def test_the_registry_names_the_components_of_each_kind(name, kind):
    parser = build_workflow(get_shipped_directory(name), "inference", logs=False).parser
    assert select_pipeline_kind(parser["layout"], parser["modality"]) is kind
    entries = ("preprocessing#transforms#0", "inferer", "results")
    targets = [parser[entry]["_target_"].removeprefix("medseg_networks.") for entry in entries]
    assert targets == [kind.reader, kind.inferer, kind.results]


def test_the_options_of_quality_control_reach_the_inferer_of_the_first_release():
    workflow = build_workflow(FIRST_RELEASE, "inference", logs=False, check_domain=False, save_probabilities=True)
    check_options(workflow)
    inferer = workflow.parser.get_parsed_content("inferer")
    assert (inferer.check_domain, inferer.save_probabilities) == (False, True)
